"""Triton's launches. `nox -s cuda` has Triton."""

import pytest

from kvbudget import UnsupportedError

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def put(where, value):
    tl.store(where, value)


@triton.jit
def shifted(pointer, offset):
    return pointer + offset


@triton.jit
def direct(a, b, c):
    tl.store(c + tl.load(a).to(tl.int64), tl.load(b).to(c.dtype.element_ty))


@triton.jit
def through_names(a, b, c):
    target = a
    for _ in range(2):
        tl.atomic_add(target, tl.load(c))
        target = b


@triton.jit
def through_calls(a, b, c):
    put(value=tl.load(a), where=shifted(b, tl.load(c)))


@triton.jit
def through_a_block(a, b, c):
    block = tl.make_block_ptr(
        base=a, shape=[4], strides=[1], offsets=[0], block_shape=[4], order=[0]
    )
    tl.store(tl.advance(block, [0]), tl.load(b + tl.arange(0, 4)))


@triton.jit
def through_a_descriptor(a, b, c):
    descriptor = tl.make_tensor_descriptor(b, [4], [1], [4])
    descriptor.store([0], tl.load(a + tl.arange(0, 4)))


@triton.jit
def through_a_table(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.int32)), 1)


@triton.autotune([triton.Config({"BLOCK": each}) for each in (2, 4)], key=["count"])
@triton.heuristics({"EVEN": lambda call: call["count"] % 2 == 0})
@triton.jit
def tuned(out, count, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1)


def zeros():
    return torch.zeros(4, dtype=torch.int32, device="cuda")


def is_known(tensor):
    try:
        return bool(tensor.tolist())
    except UnsupportedError:
        return False


@pytest.mark.parametrize(
    ("kernel", "written"),
    [
        (direct, "c"),
        (through_names, "ab"),
        (through_calls, "b"),
        (through_a_block, "a"),
        (through_a_descriptor, "b"),
    ],
)
def test_only_what_a_kernel_may_write_becomes_unknown(fake, kernel, written):
    tensors = {name: zeros() for name in "abc"}
    before = torch.cuda.max_memory_allocated()
    kernel[(1,)](**tensors, num_warps=2)
    assert torch.cuda.max_memory_allocated() == before
    assert "".join(name for name, each in tensors.items() if not is_known(each)) == written


def test_a_pointer_from_a_table_is_followed(fake):
    target, other = zeros(), zeros()
    through_a_table[(1,)](torch.tensor([target.data_ptr()], device="cuda"))
    assert (is_known(target), is_known(other)) == (False, True)


def test_tuning_takes_no_memory_and_the_grid_gets_its_choice(fake):
    out, seen = zeros(), []
    tuned[lambda call: seen.append((call["BLOCK"], call["EVEN"])) or (1,)](out, 4)
    assert (seen, is_known(out), torch.cuda.max_memory_allocated()) == ([(2, True)], False, 512)


def test_a_captured_launch_writes_at_each_replay(fake):
    graph, out = torch.cuda.CUDAGraph(), zeros()
    with torch.cuda.graph(graph):
        put[(1,)](out, 1)
    assert is_known(out)
    graph.replay()
    assert not is_known(out)


def test_a_launch_that_a_gpu_would_refuse(fake):
    with pytest.raises(ValueError, match="cpu tensor"):
        put[(1,)](torch.zeros(1), 1)
    with pytest.raises(TypeError):
        put[(1,)](zeros())


@pytest.mark.filterwarnings("ignore:kvbudget. compiled graphs")
def test_a_launch_inside_compiled_code(fake):
    @torch.compile(fullgraph=True)
    def work(source):
        out = torch.zeros_like(source)
        direct[(1,)](source, source, out)
        return out

    assert not is_known(work(zeros()))
