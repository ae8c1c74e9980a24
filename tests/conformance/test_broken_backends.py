"""The kit passes sound devices, and catches each way in which a backend is commonly wrong."""

import itertools
import threading
from types import SimpleNamespace

import attrs
import pytest

import kvbudget
from kvbudget import Capability, GiB, MiB
from kvbudget.conformance import ConformanceSuite, check_device
from kvbudget_fake import FakeDevice


def card(**options):
    return FakeDevice(total_bytes=24 * GiB, context_bytes=300 * MiB, **options)


class Altered:
    """A fake with some methods replaced by functions of the fake."""

    def __init__(self, fake, **methods):
        self._fake = fake
        for name, method in methods.items():
            setattr(self, name, lambda *arguments, method=method: method(fake, *arguments))

    def __getattr__(self, name):
        return getattr(self._fake, name)


def results_by_outcome(device, outcome):
    return {each.rule: each.reason for each in check_device(device) if each.outcome == outcome}


class TestFake(ConformanceSuite):
    @pytest.fixture(
        params=[
            "fake:0",
            "fake:ascend-910b-64gb",
            "fake:300MiB",
            "fake:24GiB,allocator=ascend,expandable_segments=true",
        ]
    )
    def device(self, request):
        return request.param


def in_units(unit):
    return lambda fake: tuple(figure // unit for figure in fake.mem_get_info())


def stats_with(**changes):
    def allocator_stats(fake):
        stats = fake.allocator_stats()
        return attrs.evolve(stats, **{key: getattr(stats, old) for key, old in changes.items()})

    return allocator_stats


def raising_the_vendors_error(method):
    def call(fake, nbytes):
        try:
            return getattr(fake, method)(nbytes)
        except kvbudget.DeviceOutOfMemoryError:
            raise RuntimeError("error 2") from None

    return call


def malloc_on_the_threads_default_device(fake, nbytes):
    on_main_thread = threading.current_thread() is threading.main_thread()
    return fake.malloc(nbytes if on_main_thread else 1)


def free_leaking_a_header(fake, handle):
    fake.free(handle)
    fake.malloc(16 * MiB)


def free_forgiving_anything(fake, handle):
    try:
        fake.free(handle)
    except kvbudget.DeviceError:
        return


def nothing(*_):
    return None


BUGS = {
    "free and total swapped": (
        {"mem_get_info": lambda fake: fake.mem_get_info()[::-1]},
        "free_lies_between_zero_and_total",
    ),
    "MiB for bytes": ({"mem_get_info": in_units(MiB)}, "sizes_are_in_bytes"),
    "KiB for bytes": ({"mem_get_info": in_units(1024)}, "description_matches_the_readings"),
    "floats": ({"mem_get_info": in_units(1.0)}, "memory_is_a_pair_of_integers"),
    "used for free": (
        {"mem_get_info": lambda fake: (24 * GiB - fake.mem_get_info()[0], 24 * GiB)},
        "malloc_lowers_free_memory_and_not_the_total",
    ),
    "readings of another index": (
        {"mem_get_info": lambda fake: card().mem_get_info()},
        "malloc_lowers_free_memory_and_not_the_total",
    ),
    "free does nothing": ({"free": nothing}, "free_returns_all_that_malloc_took"),
    "free leaks a little": ({"free": free_leaking_a_header}, "free_returns_all_that_malloc_took"),
    "double free accepted": ({"free": free_forgiving_anything}, "double_free_is_refused"),
    "malloc goes through the cache": (
        {"malloc": FakeDevice.allocate, "free": FakeDevice.release},
        "malloc_bypasses_the_cache",
    ),
    "no device selected in other threads": (
        {"malloc": malloc_on_the_threads_default_device},
        "malloc_reaches_this_device_from_any_thread",
    ),
    "vendor's error from malloc": (
        {"malloc": raising_the_vendors_error("malloc")},
        "refused_malloc_is_out_of_memory_and_harmless",
    ),
    "vendor's error from allocate": (
        {"allocate": raising_the_vendors_error("allocate")},
        "refused_allocation_is_out_of_memory_and_harmless",
    ),
    "peak never resets": ({"reset_peaks": nothing}, "reset_sets_peaks_to_current_values"),
    "current for peak": (
        {"allocator_stats": stats_with(peak_allocated_bytes="allocated_bytes")},
        "peak_outlives_release",
    ),
    "reserved for allocated": (
        {"allocator_stats": stats_with(allocated_bytes="reserved_bytes")},
        "allocated_memory_follows_allocate_and_release",
    ),
    "peak for reserved": (
        {"reserved": lambda fake: fake.allocator_stats().peak_reserved_bytes + 1},
        "counters_agree",
    ),
    "total for reserved": (
        {"reserved": lambda fake: 24 * GiB},
        "reserved_memory_is_part_of_used_memory",
    ),
    "reserved always zero": (
        {"reserved": lambda fake: 0},
        "reserved_memory_covers_allocations_and_comes_from_free",
    ),
    "empty_cache does nothing": (
        {"empty_cache": nothing},
        "empty_cache_returns_released_memory_only",
    ),
    "zero for unknown": (
        {"process_bytes": lambda fake, pids=None: fake.process_bytes(pids) or 0},
        "unknown_usage_is_none",
    ),
    "own usage is only the cache": (
        {"process_bytes": lambda fake, pids=None: None if pids else fake.reserved() + 1},
        "own_usage_follows_malloc",
    ),
    "graph never destroyed": ({"release_graph": nothing}, "graph_holds_its_pool_until_released"),
    "identity changes": (
        {"identity": lambda fake, numbers=itertools.count(): str(next(numbers))},  # noqa: B008
        "identity_is_steady_text",
    ),
}


@pytest.mark.parametrize(("methods", "rule"), BUGS.values(), ids=BUGS)
def test_bug_is_caught_by_its_rule(methods, rule):
    assert rule in results_by_outcome(Altered(card(), **methods), "failed")


SEQUENCES = "generated_sequences_keep_the_counters_right"


class OrderMatters(FakeDevice):
    """Gives back the newest allocation, whichever it is asked for."""

    def __init__(self):
        super().__init__(24 * GiB)
        self.stack = []

    def allocate(self, nbytes):
        self.stack.append(super().allocate(nbytes))
        return self.stack[-1]

    def release(self, handle):
        super().release(self.stack.pop())


def test_a_fault_of_order_is_found_by_sequences_alone_and_shrunk():
    failed = results_by_outcome(OrderMatters(), "failed")
    assert list(failed) == [SEQUENCES]
    calls = failed[SEQUENCES].partition(", in: ")[2].split("; ")
    assert len(calls) == 2 and all("device.allocate(" in call for call in calls)


def peak_lost_on_emptying(fake):
    fake.empty_cache()
    fake.reset_peaks()


@pytest.mark.parametrize(
    "methods",
    [
        {"empty_cache": peak_lost_on_emptying},
        {"allocate": lambda fake, nbytes: fake.allocate(nbytes // MiB * MiB)},
    ],
    ids=["emptying resets the peak", "sizes are rounded down"],
)
def test_other_faults_that_only_sequences_find(methods):
    assert list(results_by_outcome(Altered(card(), **methods), "failed")) == [SEQUENCES]


def test_sequences_stay_within_the_memory_that_the_kit_promises():
    fake, levels = card(), []
    with fake.observe(lambda event: levels.append(fake.process_bytes())):
        results = check_device(fake, sequences=40)
    assert results[-1].outcome == "passed"
    assert 256 * MiB < max(levels) - 300 * MiB <= 512 * MiB


def test_gaps_beside_other_tensors_do_not_fail_a_sound_device():
    fake = card()
    fake.release(fake.allocate(4 * GiB))
    fake.allocate(GiB)
    assert results_by_outcome(fake, "failed") == {}


def test_backend_that_ignores_the_index_is_caught():
    only_card = card()
    with kvbudget.use_device(only_card, names=["acme:0", "acme:1", "acme:9999"]):
        assert set(results_by_outcome("acme:1", "failed")) == {
            "each_index_is_a_device_of_its_own",
            "absent_device_is_refused",
        }


def test_a_neighbours_passing_allocation_is_not_blamed_on_the_backend():
    fake = card()
    bursts = [GiB, GiB]

    def malloc(fake, nbytes):
        if bursts:
            fake.neighbour().malloc(bursts.pop())
        return fake.malloc(nbytes)

    assert results_by_outcome(Altered(fake, malloc=malloc), "failed") == {}


def test_a_neighbour_that_never_rests_skips_the_rules_that_it_spoils():
    fake = card()
    neighbour = fake.neighbour()
    held = []

    def mem_get_info(fake):
        if len(held) > 4:
            for handle in held:
                neighbour.free(handle)
            held.clear()
        held.append(neighbour.malloc(GiB))
        return fake.mem_get_info()

    busy = Altered(fake, mem_get_info=mem_get_info)
    assert results_by_outcome(busy, "failed") == {}
    assert "idle device" in results_by_outcome(busy, "skipped")[SEQUENCES]


@pytest.mark.parametrize(
    "methods", [{}, BUGS["free and total swapped"][0]], ids=["sound", "broken"]
)
def test_the_kit_gives_everything_back(methods):
    fake = card()
    fake.allocate(3 * MiB)
    before = fake.mem_get_info(), fake.allocated()
    check_device(Altered(fake, **methods))
    assert (fake.mem_get_info(), fake.allocated()) == before


def test_skips_follow_from_capabilities():
    with_all = results_by_outcome(card(), "skipped")
    without = results_by_outcome(card(without=[Capability.GRAPH_CAPTURE]), "skipped")
    assert set(without) - set(with_all) == {"graph_holds_its_pool_until_released"}
    assert without["graph_holds_its_pool_until_released"].startswith("no graph_capture: ")


def test_mem_get_info_alone_conforms():
    minimal = SimpleNamespace(mem_get_info=lambda: (GiB, 2 * GiB))
    assert results_by_outcome(minimal, "failed") == {}
    assert len(results_by_outcome(minimal, "passed")) == 3


def test_a_nearly_full_device_is_left_alone():
    fake = card()
    fake.neighbour().malloc(fake.mem_get_info()[0] - 500 * MiB)
    fake.malloc(fake.mem_get_info()[0] - 100 * MiB)
    assert results_by_outcome(fake, "failed") == {}
    assert "only 100" in results_by_outcome(fake, "skipped")["double_free_is_refused"]
