"""What fails on a GPU fails here, wherever that can be known."""

import os
import pickle
import re
import warnings

import pytest

from kvbudget import MiB, UnsupportedError, open_device
from kvbudget_fake import emulate

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "draw",
    [
        lambda **options: torch.randn(4, **options),
        lambda **options: torch.randperm(4, **options),
        lambda device, generator: torch.empty(64 * MiB, device=device).normal_(generator=generator),
        lambda device, generator: torch.ones(4, device=device).multinomial(1, generator=generator),
    ],
)
def test_a_generator_serves_only_its_own_device(kind, draw):
    draw(device=kind, generator=torch.Generator(kind))
    for device, other in (kind, "cpu"), ("cpu", kind):
        with pytest.raises(RuntimeError, match=f"'{device}' device type for generator"):
            draw(device=device, generator=torch.Generator(other))


def test_a_generators_state_is_a_seed_and_an_offset(fake):
    generator = torch.Generator("cuda").manual_seed(7)
    torch.rand(64 * MiB, device="cuda", generator=generator)
    state, twin = generator.get_state(), pickle.loads(pickle.dumps(generator))
    assert state.view(torch.int64).tolist() == [7, generator.get_offset()] != [7, 0]
    first = torch.rand(3, device="cuda", generator=generator)
    assert torch.equal(first, torch.rand(3, device="cuda", generator=twin))
    assert torch.equal(first, torch.rand(3, device="cuda", generator=generator.set_state(state)))
    with pytest.raises(RuntimeError, match="wrong size"):
        torch.cuda.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_new_memory_does_not_hold_zeros(fake, dtype):
    assert torch.empty(64, dtype=dtype, device="cuda").all()
    grown = torch.zeros(2, dtype=dtype, device="cuda").resize_(4)
    assert grown.bool().tolist() == [False, False, True, True]
    with pytest.raises(UnsupportedError, match="unknown"):
        bool(torch.empty(256 * MiB, dtype=dtype, device="cuda").any())


def test_new_memory_can_be_filled_in_part_by_part(fake):
    rows = torch.empty(2, 2, device="cuda")
    rows[0], rows[1] = 1, 2
    assert torch.addmm(torch.empty_like(rows), rows, rows, beta=0).tolist() == [[3, 3], [6, 6]]


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (torch.float8_e4m3fn, lambda x: x + x),
        (torch.float8_e4m3fn, lambda x: x @ x),
        (torch.float8_e5m2, lambda x: x.sum()),
        (torch.uint16, lambda x: x - x),
        (torch.int64, lambda x: x @ x),
        (torch.int32, lambda x: x.softmax(0)),
        (torch.bool, lambda x: x.argmax()),
        (torch.float32, lambda x: x & x),
        (torch.bfloat16, torch.linalg.inv),
        (torch.float16, torch.linalg.cholesky),
        (torch.complex64, lambda x: x.sort()),
        (torch.int32, lambda x: torch.nn.functional.cross_entropy(x.float(), x[0])),
    ],
)
def test_an_operator_has_no_kernel_for_some_types(fake, size, dtype, call):
    with pytest.raises(RuntimeError):
        call(torch.empty(size, size, dtype=dtype, device="cuda"))


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize("write", ["add_", "copy_", "mul_"])
def test_an_expanded_tensor_cannot_be_written_to(fake, size, write):
    expanded = torch.randn(1, size, device="cuda").expand(size, size)
    with pytest.raises(RuntimeError, match="single memory location"):
        getattr(expanded, write)(torch.randn(size, size, device="cuda"))
    expanded.zero_()
    getattr(expanded[:0, :1].expand(0, 2), write)(torch.ones(2, device="cuda"))  # No element does.


def test_a_card_without_fp8_cannot_multiply_in_it():
    for card, has_fp8 in ("a100-80gb", False), ("l4", True):
        with emulate(open_device(f"fake:{card}")):
            matrix = torch.ones(16, 16, device="cuda").to(torch.float8_e4m3fn)
            scale = torch.ones((), device="cuda")
            arguments = matrix, matrix.T, scale, scale
            if has_fp8:
                assert torch._scaled_mm(*arguments, out_dtype=torch.bfloat16).shape == (16, 16)
            else:
                with pytest.raises(RuntimeError, match="fp8"):
                    torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)


def test_a_forked_child_cannot_use_the_card_that_its_parent_started(fake):
    torch.ones(1, device="cuda")
    if not (pid := os.fork()):
        try:
            torch.ones(1, device="cuda")
        except RuntimeError as error:
            os._exit("Cannot re-initialize CUDA" in str(error))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1


def test_small_sparse_tensors_have_the_hosts_values(kind):
    def work(device):
        sparse = torch.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], [3.0, 4, 5], (2, 3), device=device)
        table = torch.nn.Embedding(5, 2, sparse=True, _weight=torch.ones(5, 2, device=device))
        table(torch.tensor([1, 3, 1], device=device)).sum().backward()
        torch.optim.SGD(table.parameters(), lr=1).step()
        dense = torch.arange(6.0, device=device).view(3, 2)
        results = sparse.coalesce().values(), (sparse * 2 + sparse).to_dense(), sparse @ dense
        assert {each.device.type for each in (sparse, *results)} == {device}
        assert "nnz=3" in repr(sparse)
        moved = dense.to_sparse().cpu().to(device).to_dense()
        return [each.tolist() for each in (*results, table.weight, moved)]

    assert work(kind) == work("cpu")


def test_a_sparse_tensor_takes_the_memory_of_its_parts(fake):
    sparse = torch.eye(512, device="cuda").to_sparse()
    assert torch.cuda.memory_allocated() == sparse._nnz() * (2 * 8 + 4)
    with pytest.raises(UnsupportedError, match="unknown"):
        torch.randn(64 * MiB, device="cuda").to_sparse()


def test_assumed_values_answer_every_read_and_say_where():
    with (
        emulate(open_device("fake:l4,values=assumed")),
        warnings.catch_warnings(record=True) as log,
    ):
        warnings.simplefilter("always")
        scores = torch.randn(4096, device="cuda")
        assert (int((scores > 0).sum()), scores.max().item()) == (0, 1)
        assert torch.arange(100_000, device="cuda")[-1] == 99_999
    said = [re.search(r"for (\d) at .*test_false_passes.py", str(each.message)) for each in log]
    assert [each[1] for each in said] == ["0", "1"]
