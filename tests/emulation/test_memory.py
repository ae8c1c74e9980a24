"""Tensors take the fake's memory as they would a GPU's."""

import copy
import gc
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvbudget
from kvbudget import GiB, MiB
from kvbudget.compat.vllm import MemorySnapshot, memory_profiling
from kvbudget_fake import FakeDevice, emulate

torch = pytest.importorskip("torch")
nn = torch.nn


def mebibytes(count, **options):
    return torch.empty(count * MiB, dtype=torch.uint8, device="cuda", **options)


def plain_gpu_test():
    assert torch.cuda.is_available()
    assert torch.cuda.get_device_properties(0).total_memory > GiB
    tensor = torch.zeros(GiB, device="cuda:0")
    assert torch.cuda.memory_allocated() == 4 * GiB
    del tensor
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 4 * GiB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_a_plain_gpu_test_passes_on_an_l4_and_runs_out_on_2_gib():
    with emulate(kvbudget.open_device("fake:l4")):
        plain_gpu_test()
    with (
        emulate(FakeDevice(total_bytes=2 * GiB)),
        pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*4\.00 GiB"),
    ):
        plain_gpu_test()


def test_weights_a_spike_and_a_raw_allocation_are_told_apart(fake):
    baseline = MemorySnapshot()
    weights = torch.randn(128, 1024, 1024, device="cuda")
    with memory_profiling(baseline, weights_memory=weights.nbytes) as result:
        torch.randn(256, 1024, 1024, device="cuda")
        kvbudget.open_device("cuda:0").malloc(256 * MiB)
    assert (result.torch_peak_increase, result.non_torch_increase) == (GiB, 256 * MiB)


def test_tensors_take_no_host_memory(fake):
    torch.randn(8, device="cuda").mul(2)
    before = psutil.Process().memory_info().rss
    held = [torch.randn(GiB, device="cuda").mul_(2), torch.ones(GiB, device="cuda") + 1]
    held += [torch.ones(MiB // 4, device="cuda") for _ in range(512)]
    assert fake.allocated() == 8 * GiB + 512 * MiB
    assert psutil.Process().memory_info().rss - before < 64 * MiB


def test_views_and_in_place_operations_share_one_block(fake):
    base = mebibytes(64)
    view = base.view(1024, -1).t()[5:].add_(1).detach()
    assert base.to("cuda") is base.cuda() is base.contiguous() is base
    assert view.data_ptr() == base.data_ptr() + 5
    del base
    assert fake.allocator_stats().peak_allocated_bytes == fake.allocated() == 64 * MiB
    del view
    assert fake.allocated() == 0


def test_out_arguments_and_storages_resize(fake):
    out = torch.empty(0, device="cuda")
    torch.add(torch.ones(8 * MiB, device="cuda"), 1, out=out)
    assert (out.shape, fake.allocated()) == ((8 * MiB,), 32 * MiB)
    out.untyped_storage().resize_(0)
    assert (out.untyped_storage().nbytes(), fake.allocated()) == (0, 0)
    with pytest.raises(RuntimeError, match="resized to zero"):
        out + 1
    out.untyped_storage().resize_(32 * MiB)
    assert (out.fill_(3)[7].item(), fake.allocated()) == (3, 32 * MiB)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 40 * MiB), st.booleans()), max_size=12))
def test_tensors_cost_what_the_same_requests_cost_the_allocator(requests):
    emulated, direct = FakeDevice(total_bytes=GiB), FakeDevice(total_bytes=GiB)
    tensors, handles = [], []
    with emulate(emulated):
        for nbytes, drop_oldest in requests:
            tensors.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
            handles.append(direct.allocate(nbytes))
            if drop_oldest:
                del tensors[0]
                direct.release(handles.pop(0))
            assert emulated.allocator_stats() == direct.allocator_stats()


def test_running_out_leaves_nothing_behind_even_in_backward():
    with emulate(FakeDevice(total_bytes=GiB)) as fake:
        weight = torch.randn(100 * MiB, device="cuda", requires_grad=True)
        with pytest.raises(torch.OutOfMemoryError):
            weight.sin().sum().backward()
        gc.collect()
        with pytest.raises(torch.OutOfMemoryError) as caught:
            torch.logsumexp(weight.detach().view(-1, 1), 1)
        assert caught.value
        assert fake.allocated() == weight.nbytes


def test_inference_mode_frees_intermediates_that_training_keeps(fake):
    model = nn.Sequential(*[nn.Tanh() for _ in range(4)])
    batch = torch.randn(16 * MiB, device="cuda", requires_grad=True)
    with torch.inference_mode():
        output = model(batch)
    assert (fake.allocated(), torch.cuda.max_memory_allocated()) == (128 * MiB, 192 * MiB)
    output = model(batch)
    assert fake.allocated() == 320 * MiB
    output.backward(batch.detach())
    del output
    assert fake.allocated() == 128 * MiB


def test_moving_a_module_keeps_its_parameters_ties_gradients_and_hooks(fake):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    weight = model[1].weight = model[0].weight
    model(torch.ones(8)).sum().backward()
    calls, gradient = [], weight.grad.clone()
    weight.register_hook(calls.append)
    model.to("cuda")
    assert model[0].weight is model[1].weight is weight
    assert type(weight) is nn.Parameter
    assert (weight.is_cuda, weight.grad.is_cuda, fake.allocated()) == (True, True, 1024)
    model(torch.ones(8).cuda()).sum().backward()
    assert len(calls) == 1
    calls.clear()
    model.cpu()
    torch.testing.assert_close(weight.grad, 2 * gradient)
    torch._C._cuda_clearCublasWorkspaces()
    assert fake.allocated() == 0


def test_meta_tensors_stay_off_the_device(fake):
    with torch.device("meta"):
        model = nn.Linear(4096, 4096)
    assert model(mebibytes(1).to("meta").float().view(-1, 4096)).is_meta
    assert fake.allocated() == 0
    assert model.to_empty(device="cuda").weight.is_cuda
    assert fake.allocated() == 4097 * 4096 * 4


def test_threads_allocate_also_in_a_pool_that_predates_the_block():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with emulate(FakeDevice(total_bytes=GiB)) as fake:
            held = [pool.submit(mebibytes, 32).result()]

            def churn():
                for _ in range(50):
                    mebibytes(2).add(1)
                held.append(mebibytes(32))

            threads = [threading.Thread(target=churn) for _ in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert fake.allocated() == 160 * MiB


def test_tensors_in_reference_cycles_are_freed_by_the_collector(fake):
    thresholds = gc.get_threshold()
    gc.set_threshold(3)
    try:
        for size in range(300):
            cycle = [torch.empty(size * 9973, device="cuda")]
            cycle.append(cycle)
    finally:
        gc.set_threshold(*thresholds)
    del cycle
    gc.collect()
    torch.cuda.empty_cache()
    assert (fake.allocated(), fake.reserved()) == (0, 0)


def test_copies_and_checkpoints_come_back_on_the_device(fake):
    tensor = torch.arange(6.0, device="cuda")
    file = io.BytesIO()
    torch.save(tensor, file)
    copies = [torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(tensor)]
    copies.append(pickle.loads(pickle.dumps(tensor)))
    assert all(each.is_cuda and each.tolist() == tensor.tolist() for each in copies)
    assert fake.allocated() == 4 * 512
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cpu


def test_mixing_devices_fails_as_on_a_gpu(fake):
    tensor = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="two devices, cuda:0 and cpu"):
        tensor + torch.ones(3)
    with pytest.raises(TypeError, match="cuda:0 device type"):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        tensor.to("cuda:1")
    assert (tensor * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
