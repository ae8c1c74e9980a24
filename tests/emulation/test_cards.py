"""Several cards in one process."""

import copy
import io
import os
import threading

import pytest

import kvbudget
from kvbudget import GiB, InputError, MiB, open_device
from kvbudget.testing import MemoryGuardError, memory_guard
from kvbudget_fake import emulate

torch = pytest.importorskip("torch")


def test_each_card_has_its_own_allocator(kind):
    module = getattr(torch, kind)
    held = [torch.empty(10 * GiB, dtype=torch.uint8, device=f"{kind}:{each}") for each in (0, 1)]
    assert [each.device for each in held] == [torch.device(kind, each) for each in (0, 1)]
    with pytest.raises(torch.OutOfMemoryError, match="U 1 has a total"):
        torch.empty_like(held[1])
    del held[0]
    module.empty_cache()
    assert [module.memory_reserved(each) // GiB for each in range(module.device_count())] == [0, 10]
    with pytest.raises(RuntimeError, match="invalid device ordinal 2"):
        torch.ones(1, device=f"{kind}:2")


def test_the_current_card_belongs_to_a_thread(kind):
    module, seen = getattr(torch, kind), []
    with module.device(1):
        thread = threading.Thread(target=lambda: seen.append(torch.ones(1).to(kind).device.index))
        thread.start(), thread.join()
        seen += [torch.ones(1, device=kind).device.index, torch.accelerator.current_device_index()]
        seen += [getattr(torch.ones(1), kind)(index).device.index for index in (None, 0)]
        assert open_device() is open_device(f"{kind}:1") is not open_device("fake:0")
    assert (seen, module.current_device()) == ([0, 1, 1, 1, 0], 0)


def test_copies_and_gradients_cross_cards(kind):
    first = torch.tensor([1.0, 2.0], device=f"{kind}:0", requires_grad=True)
    second = torch.tensor([3.0, 4.0], device=f"{kind}:1", requires_grad=True)
    (first.to(second.device) * second).sum().backward()
    assert (first.grad.device, first.grad.tolist()) == (first.device, [3, 4])
    assert (second.grad.device, second.grad.tolist()) == (second.device, [1, 2])


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.mm,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: a[b.long()],
        lambda a, b: a + b.sum(),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: a.set_(b.untyped_storage()),
        lambda a, b: torch.nn.functional.rms_norm(a, [2], b[0]),
        lambda a, b: torch.nn.functional.scaled_dot_product_attention(a, b, b),
    ],
)
def test_tensors_of_two_cards_do_not_mix(kind, mix):
    with pytest.raises(RuntimeError, match=f"{kind}:[01]"):
        mix(*(torch.ones(2, 2, device=f"{kind}:{each}") for each in (0, 1)))


def test_saving_and_copying_keep_the_card(kind):
    tensor, file = torch.arange(3, device=f"{kind}:1"), io.BytesIO()
    torch.save(tensor, file)
    for place, expected in (None, 1), ({f"{kind}:1": f"{kind}:0"}, 0):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert (loaded.device.index, loaded.tolist()) == (expected, [0, 1, 2])
    assert copy.deepcopy(tensor).device == tensor.device


def test_data_parallel_gives_one_cards_gradients(cards):
    layer, batch = torch.nn.Linear(4, 3).cuda(), torch.randn(6, 4, device="cuda")
    (expected,) = torch.autograd.grad(layer(batch).square().sum(), layer.weight)
    torch.nn.DataParallel(layer)(batch).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, expected)
    assert torch.cuda.max_memory_allocated(1)


def test_streams_generators_and_graphs_belong_to_a_card(cards):
    stream = torch.cuda.Stream(1)
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream(1) == stream != torch.cuda.current_stream(0)
    torch.manual_seed(1)
    first = torch.rand(2, device=0).tolist()
    assert torch.rand(2, device=1).tolist() == first != torch.rand(2, device=0).tolist()
    graph, value = torch.cuda.CUDAGraph(), torch.zeros(1, device=1)
    with torch.cuda.device(1), torch.cuda.graph(graph, stream=stream):
        result = value + 1
    value.fill_(4), graph.replay()
    assert result.item() == 5


@pytest.mark.parametrize(
    ("options", "name", "text", "shown"),
    [
        ("", "CUDA_VISIBLE_DEVICES", "3,1", [3, 1]),
        ("", "CUDA_VISIBLE_DEVICES", " 2, 9,0", [2]),
        ("", "CUDA_VISIBLE_DEVICES", "1,1", []),
        ("", "CUDA_VISIBLE_DEVICES", "", []),
        ("", "CUDA_VISIBLE_DEVICES", "-1", []),
        ("", "ASCEND_RT_VISIBLE_DEVICES", "1", [0, 1, 2, 3]),
        (",allocator=ascend", "ASCEND_RT_VISIBLE_DEVICES", "1,3", [1, 3]),
        (",allocator=ascend", "ASCEND_RT_VISIBLE_DEVICES", "3,1", []),
    ],
)
def test_the_visibility_variables(monkeypatch, options, name, text, shown):
    monkeypatch.setenv(name, text)
    with emulate(open_device(f"fake:1GiB,count=4{options}")) as fake:
        module = torch.get_device_module(torch.accelerator.current_accelerator().type)
        assert (module.device_count(), module.is_available()) == (len(shown), bool(shown))
        held = [torch.empty((1 + each) * MiB, device=each) for each in range(len(shown))]
        assert [fake.cards()[index].allocated() // (4 * MiB) for index in shown] == [
            each.numel() // MiB for each in held
        ]


def test_cards_are_chosen_until_the_first_is_used(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    with emulate(open_device("fake:1GiB,count=3")) as fake:
        os.environ["CUDA_VISIBLE_DEVICES"] = "2"
        assert open_device() is fake.cards()[2]
        name = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        assert torch.cuda.device_count() == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", name[:12])
    with emulate(open_device("fake:1GiB,count=3")) as fake:
        assert open_device() is fake.cards()[2]


def test_a_lone_fake_is_not_hidden_by_a_variable_for_real_cards(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with emulate(open_device("fake:l4")):
        assert torch.cuda.is_available()


def test_the_guard_covers_every_card_and_opens_none(quick_gc):
    with emulate(open_device("fake:l4,count=3")) as fake:
        with pytest.raises(MemoryGuardError, match=r"used 1\.00 GiB"), memory_guard("1MiB"):
            torch.empty(GiB, dtype=torch.uint8, device="cuda:1")
        assert [bool(each.process_bytes()) for each in fake.cards()] == [True, True, False]
        with memory_guard(leak=0, device=fake.cards()[:2]) as guard:
            torch.empty(2 * GiB, dtype=torch.uint8, device="cuda:1")
        assert guard.used_bytes == 2 * GiB


def test_a_profile_runs_on_the_card_that_it_was_given():
    second = open_device("fake:l4,count=2").cards()[1]
    assert second.identity() != second.cards()[0].identity()
    with second.torch_device() as name:
        measured = kvbudget.profile(second, lambda: torch.empty(GiB, device="cuda").numel())
    assert (name, measured.transient_bytes) == ("cuda:1", 4 * GiB)


@pytest.mark.parametrize("count", ["0", "-1", "129", "two", "1.5", "9" * 5000])
def test_a_count_out_of_range_is_refused(count):
    with pytest.raises(InputError, match="from 1 to 128"):
        open_device(f"fake:l4,count={count}")


def test_a_parameter_takes_data_made_in_inference_mode(cards):
    """FSDP does this when a model that was trained is then tested."""
    parameter = torch.nn.Parameter(torch.ones(4, device="cuda"))
    with torch.inference_mode():
        parameter.data = values = torch.arange(3.0, device="cuda")[1:]
    assert (parameter.tolist(), parameter.data_ptr()) == ([1, 2], values.data_ptr())
