import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvbudget
from kvbudget import Capability, DeviceError, DeviceOutOfMemoryError, GiB, InputError, MiB
from kvbudget_fake import FakeDevice


@pytest.fixture
def device():
    return FakeDevice(total_bytes=8 * GiB)


def test_each_process_pays_its_context_and_leaves_with_all_it_held():
    device = FakeDevice(total_bytes=8 * GiB, context_bytes=512 * MiB)
    other = device.neighbour()
    other.malloc(GiB), other.allocate(2 * GiB)
    assert device.mem_get_info() == (4 * GiB, 8 * GiB)
    assert (device.process_bytes(), device.reserved()) == (512 * MiB, 0)
    other.close()
    assert device.mem_get_info()[0] == 8 * GiB - 512 * MiB
    with pytest.raises(DeviceError, match="closed"):
        other.malloc(1)


def test_a_full_card_has_no_room_for_another_context():
    with pytest.raises(DeviceOutOfMemoryError):
        FakeDevice(total_bytes=GiB, context_bytes=600 * MiB).neighbour()


@pytest.mark.parametrize("method", ["malloc", "allocate"])
def test_running_out_gives_the_figures_and_changes_nothing(device, method):
    device.neighbour().malloc(5 * GiB)
    with pytest.raises(DeviceOutOfMemoryError, match=r"4\.00 GiB.*3\.00 GiB of 8\.00") as raised:
        getattr(device, method)(4 * GiB)
    assert (raised.value.requested_bytes, raised.value.free_bytes) == (4 * GiB, 3 * GiB)
    assert device.mem_get_info()[0] == 3 * GiB


def test_a_raw_allocation_cannot_have_what_the_cache_holds(device):
    device.release(device.allocate(6 * GiB))
    with pytest.raises(DeviceOutOfMemoryError, match=r"6\.00 GiB cached"):
        device.malloc(4 * GiB)


@pytest.mark.parametrize(("take", "give"), [("malloc", "free"), ("allocate", "release")])
def test_a_double_or_foreign_free_is_an_error(device, take, give):
    take_here, give_here = getattr(device, take), getattr(device, give)
    stale = take_here(MiB)
    give_here(stale)
    take_here(MiB)
    other_kind = device.allocate(MiB) if take == "malloc" else device.malloc(MiB)
    for handle in (stale, getattr(device.neighbour(), take)(MiB), other_kind, 7, None, []):
        with pytest.raises(DeviceError, match="already given back"):
            give_here(handle)


@pytest.mark.parametrize("nbytes", [-1, 1.5, "1GiB", None, True])
def test_a_bad_size_is_refused(device, nbytes):
    for call in (device.malloc, device.allocate, FakeDevice):
        with pytest.raises(InputError, match="whole number of bytes"):
            call(nbytes)


def test_a_capability_that_is_off_is_declared_and_refused():
    device = FakeDevice(total_bytes=GiB, without=["raw_allocation"], process_accounting=False)
    off = set(Capability) - kvbudget.capabilities(device)
    assert off == {Capability.RAW_ALLOCATION, Capability.PROCESS_ACCOUNTING}
    with pytest.raises(kvbudget.CapabilityError, match="switched off"):
        device.malloc(1)
    assert kvbudget.snapshot(device).process_bytes is None


def test_an_injected_fault_strikes_once_after_the_calls_spared(device):
    device.inject_fault("malloc", TimeoutError("driver hung"), after=1)
    device.malloc(MiB)
    with pytest.raises(TimeoutError, match="driver hung"):
        device.malloc(MiB)
    device.malloc(MiB)
    assert device.process_bytes() == 2 * MiB


def test_a_graph_keeps_its_pool_until_it_is_released(device):
    graph = device.capture_graph(lambda: device.release(device.allocate(GiB)))
    device.release(device.allocate(GiB))
    assert device.reserved() == 2 * GiB
    device.empty_cache()
    assert device.reserved() == GiB
    device.release_graph(graph)
    device.empty_cache()
    assert device.reserved() == 0


def test_a_failed_capture_leaves_nothing_behind(device):
    def workload():
        device.release(device.allocate(GiB))
        raise KeyError

    with pytest.raises(KeyError):
        device.capture_graph(workload)
    device.empty_cache()
    assert device.mem_get_info()[0] == 8 * GiB


def test_threads_never_share_a_block(device):
    def work(seed):
        handles = [device.allocate(512 * (1 + (seed * step) % 999)) for step in range(2000)]
        for handle in handles[::2]:
            device.release(handle)
        return handles[1::2]

    with ThreadPoolExecutor(8) as pool:
        kept = [handle for handles in pool.map(work, range(8)) for handle in handles]
    assert len({handle.address for handle in kept}) == len(kept)
    assert device.allocated() == sum(handle.nbytes for handle in kept)


def test_finalizers_may_release_in_the_middle_of_an_allocation(device):
    class Tensor:
        def __init__(self, nbytes):
            self.handle, self.cycle = device.allocate(nbytes), self

        def __del__(self):
            device.release(self.handle)
            device.empty_cache()

    thresholds = gc.get_threshold()
    gc.set_threshold(7, 1, 1000)
    try:
        for step in range(3000):
            Tensor(1 + step * 7919 % (3 * MiB))
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert (device.allocated(), device.reserved()) == (0, 0)
