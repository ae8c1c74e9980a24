"""Entering and leaving an emulation, and the names that it answers to."""

import subprocess
import sys
import threading

import pytest

import kvbudget
from kvbudget import GiB, InputError, MiB, UnsupportedError
from kvbudget_fake import FakeDevice, emulate

torch = pytest.importorskip("torch")


def torchs_state():
    owners = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    owners += [torch.Tensor, torch.nn.Module, torch.cuda.graph, threading.Thread]
    members = {(id(each), name): id(value) for each in owners for name, value in vars(each).items()}
    modes = torch.overrides._get_current_function_mode_stack()
    return members, modes, torch.cuda.is_available(), "torch_npu" in sys.modules


def train_a_little(name):
    with torch.device(name), torch.autocast(name.partition(":")[0]):
        layer = torch.nn.Linear(4, 4)
        layer(torch.randn(2, 4)).sum().backward()
    return layer


@pytest.mark.parametrize("allocator", ["cuda", "ascend"])
def test_leaving_a_block_restores_torch_even_after_an_error(allocator):
    def visit():
        device = FakeDevice(total_bytes=GiB, allocator=allocator)
        with pytest.raises(torch.OutOfMemoryError), device.torch_device() as name:
            train_a_little(name)
            torch.empty(GiB, device=name)

    visit()  # torch imports more of itself on first use.
    before = torchs_state()
    visit()
    assert torchs_state() == before
    assert train_a_little("cpu").weight.grad.is_cpu


def test_a_default_device_set_in_a_block_ends_with_it():
    with emulate(FakeDevice(total_bytes=GiB)):
        torch.set_default_device("cuda")
    assert torch.ones(1).is_cpu


def test_modules_first_imported_in_a_block_work_after_it():
    script = """
import torch, kvbudget
before = torch.cuda.is_available(), torch.accelerator.is_available()
with kvbudget.open_device("fake:l4").torch_device():
    torch.randn(4, device="cuda") + 1
    import torch._dynamo
assert before == (torch.cuda.is_available(), torch.accelerator.is_available())
assert torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_tensor_may_outlive_its_block_but_cannot_be_used():
    with emulate(FakeDevice(total_bytes=GiB)) as fake:
        tensor = torch.ones(MiB, device="cuda")
    with pytest.raises(UnsupportedError, match="after its `emulate` block"):
        tensor + 1
    with emulate(fake):
        assert (tensor + 1)[0].item() == 2
    del tensor
    assert fake.allocated() == 0


def test_a_device_pays_for_its_workspace_once_over_many_blocks():
    fake, levels = FakeDevice(total_bytes=GiB), set()
    for _ in range(3):
        with emulate(fake):
            torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")
        levels.add(fake.allocated())
    assert levels == {8 * MiB + MiB // 8}


def test_the_innermost_block_takes_new_tensors(fake):
    with emulate(FakeDevice(total_bytes=GiB, allocator="ascend")) as inner:
        held = [torch.empty(MiB, device="npu")]
        assert kvbudget.open_device() is inner and not torch.cuda.is_available()
    held.append(torch.empty(2 * MiB, device="cuda"))
    assert (inner.allocated(), fake.allocated()) == (4 * MiB + 512, 8 * MiB)
    assert torch.cuda.mem_get_info()[1] == 16 * GiB and not hasattr(torch, "npu")


def test_two_threads_cannot_emulate_two_fakes_at_once():
    entered, leave = threading.Event(), threading.Event()

    def stay():
        with emulate(FakeDevice(total_bytes=GiB)):
            entered.set()
            leave.wait()

    thread = threading.Thread(target=stay)
    thread.start()
    try:
        entered.wait()
        with pytest.raises(UnsupportedError, match="another thread"):
            emulate(FakeDevice(total_bytes=GiB)).__enter__()
    finally:
        leave.set()
        thread.join()
    assert torch.Generator is torch._C.Generator


def test_open_device_gives_the_emulated_card(fake):
    assert {kvbudget.open_device(name) for name in (None, "cuda", "cuda:0", "fake:0")} == {fake}


def test_only_a_fake_can_be_emulated():
    with pytest.raises(InputError, match="needs a FakeDevice"), emulate("l4"):
        pass


def test_an_ascend_answers_to_torch_npus_names(ascend):
    import torch_npu

    names = "npu", "npu:0", "ascend:0", "fake:0"
    assert {kvbudget.open_device(name) for name in names} == {ascend}
    torch.npu.set_device("npu:0")
    tensors = [torch.ones(128).npu(), torch.nn.Linear(1, 128, bias=False).npu().weight]
    tensors += [torch.zeros(128, device=torch.device("npu", 0)), torch.ones(128).to("npu:0")]
    assert all(each.is_npu and each.device == torch.device("npu:0") for each in tensors)
    assert torch_npu.npu.memory_allocated() == torch.accelerator.memory_allocated() == 4 * 1024
    assert torch.npu.mem_get_info(0) == ascend.mem_get_info()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        doubled = tensors[0] * 2
    graph.replay()
    assert doubled[0].item() == 2 and ascend.reserved() == 4 * MiB
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.empty(4 * GiB, device="npu")
    with pytest.raises(RuntimeError, match="no cuda device"):
        torch.ones(1).cuda()
    with pytest.raises(UnsupportedError, match="npu_rms_norm"):
        torch_npu.npu_rms_norm(doubled, doubled)


def test_an_ascend_takes_torch_npus_imports_and_arguments(ascend):
    from torch_npu.npu.amp import autocast
    from torch_npu.npu.memory import memory_allocated

    torch.npu.set_compile_mode(jit_compile=False)
    graph, given = torch.npu.NPUGraph(), torch.ones(2, 2).npu()
    with torch.npu.graph(graph, auto_dispatch_capture=True), autocast():
        product = given @ given
    assert (product.dtype, memory_allocated()) == (torch.float16, ascend.allocated())
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.npu.get_device_properties(1)


def test_a_graph_cannot_replay_inside_a_capture(fake):
    inner = torch.cuda.CUDAGraph()
    with torch.cuda.graph(inner):
        torch.ones(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capturing"):
        inner.replay()


def test_a_graph_holds_the_fakes_driver_memory_for_graphs():
    with emulate(FakeDevice(total_bytes=GiB, graph_bytes=10 * MiB)) as fake:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), pytest.raises(RuntimeError, match="stream is capturing"):
            torch.ones(1, device="cuda").item()
        assert fake.process_bytes() - fake.reserved() == 10 * MiB
        del graph
        assert fake.process_bytes() == fake.reserved()


def test_torchs_profiler_sees_the_host_only_and_says_so(fake):
    warns = pytest.warns(RuntimeWarning, match="profiler sees nothing")
    with warns, torch.profiler.profile(profile_memory=True) as profiler:
        torch.ones(2, device="cuda").exp()
    assert "aten::exp" in {event.name for event in profiler.events()}


@pytest.mark.parametrize(
    "call",
    [
        lambda _: torch.cuda.host_memory_stats(),
        lambda _: torch.cuda.utilization(),
    ],
)
def test_what_is_not_emulated_says_so(fake, call):
    with pytest.raises(UnsupportedError, match="emulated"):
        call(torch.ones(2, device="cuda"))
