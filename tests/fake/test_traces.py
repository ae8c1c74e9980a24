"""The allocator against 27 traces recorded on real CUDA and Ascend cards."""

from itertools import accumulate

from tests.fake.traces import GROW, SHRINK, TOTALS, Replay, load


def test_every_segment_address_and_peak_is_reproduced(shared):
    paths = sorted((shared / "data" / "traces").glob("*.jsonl.gz"))
    assert len(paths) >= 27
    for path in paths:
        trace = load(path)
        replay = Replay(trace)
        changes = [
            row[2] if row[0] in GROW else -row[2] for row in trace if row[0] in GROW + SHRINK
        ]
        assert replay.driver.taken == [size for size in changes if size > 0], path.name
        released = sorted(-size for size in changes if size < 0)
        assert sorted(replay.driver.given_back) == released, path.name
        allocator = replay.allocator
        assert allocator.peak_reserved == max(accumulate(changes, initial=trace[0][4])), path.name
        assert [TOTALS, allocator.reserved, allocator.allocated] == trace[-1], path.name
        assert replay.misplaced == 0, path.name
