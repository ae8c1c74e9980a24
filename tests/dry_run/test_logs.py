"""Dry runs of public start-ups against what they logged. Run with -rP to see the errors."""

import statistics

import pytest

from kvbudget import GiB
from tests.dry_run.logs import dry_runs, is_own_release, read_logs

pytestmark = [pytest.mark.dry_run, pytest.mark.timeout(3600)]


def test_the_logs_of_the_same_release_are_matched(shared, tmp_path):
    weights, caches, outside = [], [], []
    for log, result, _ in dry_runs(filter(is_own_release, read_logs(shared, tmp_path))):
        memory = result.memory
        if logged := log.figures["weights_gib"]:
            weights.append(abs(memory.weights.bytes / GiB - logged))
        if log.kv_gib:
            caches.append(abs(memory.kv_cache.bytes / GiB - log.kv_gib))
            if not memory.kv_cache.low <= log.kv_gib * GiB <= memory.kv_cache.high:
                outside.append(log.name)
    for name, errors in ("weights", weights), ("cache", caches):
        print(
            f"{name}, {len(errors)} logs: {statistics.median(errors):.3f}, worst {max(errors):.2f}"
        )
    print("outside their ranges:", outside)
    assert statistics.median(weights) <= 0.03
    assert statistics.median(caches) <= 0.1
    assert max(caches) <= 0.75
    assert len(outside) <= len(caches) // 10
