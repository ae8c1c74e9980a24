"""Memory snapshots, read by torch's own tools."""

import pickle

import pytest

from kvbudget import GiB, MiB

torch = pytest.importorskip("torch")


def take_a_spike(device):
    return torch.empty(64 * MiB, dtype=torch.uint8, device=device).numel()


def test_a_snapshot_has_each_cards_events_with_their_stacks(kind, tmp_path):
    memory = getattr(torch, kind).memory
    memory._record_memory_history()
    take_a_spike(f"{kind}:1")
    held = torch.empty(MiB, device=kind)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(8 * GiB, device=kind)
    memory._dump_snapshot(str(tmp_path / "snapshot"))
    memory._record_memory_history(None)
    assert memory._snapshot()["device_traces"] == [[], []]

    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    first, second = ([each["action"] for each in trace] for trace in snapshot["device_traces"])
    assert first == ["segment_alloc", "alloc", "oom"]
    assert second == ["segment_alloc", "alloc", "free_requested", "free_completed"]
    names = [frame["name"] for frame in snapshot["device_traces"][1][1]["frames"]]
    assert names[:2] == ["take_a_spike", "test_a_snapshot_has_each_cards_events_with_their_stacks"]
    (segment,) = (each for each in snapshot["segments"] if each["device"] == 0)
    assert segment["blocks"][0]["address"] == held.data_ptr() and segment["blocks"][0]["frames"]

    from torch.cuda import _memory_viz

    assert "take_a_spike" not in _memory_viz.segsum(snapshot)
    assert "raise OutOfMemoryError" in _memory_viz.trace(snapshot)
    assert "MemoryViz.js" in _memory_viz.trace_plot(snapshot)


def test_the_history_is_bounded_and_can_leave_out_stacks(fake):
    torch.cuda.memory._record_memory_history(context=None, max_entries=3)
    take_a_spike("cuda"), take_a_spike("cuda")
    (trace,) = torch.cuda.memory._snapshot()["device_traces"]
    assert [each["frames"] for each in trace] == [[]] * 3


def test_a_pool_has_a_snapshot_of_its_own(fake):
    pool = torch.cuda.MemPool()
    take_a_spike("cuda")
    with torch.cuda.use_mem_pool(pool):
        torch.empty(8 * MiB, device="cuda")
    assert [each["total_size"] for each in pool.snapshot()] == [32 * MiB]
