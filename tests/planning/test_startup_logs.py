"""The estimates against public start-up logs. Run with -s to see the figures that the docs give."""

import statistics

from kvbudget import GiB
from tests.planning.models import json_lines


def planned_cache(cli, model, log):
    """The logs of 0.34 resize the cache after warm-up as 0.35 does, and earlier ones do not."""
    engine = "vllm-0.33" if log["final_kv_gib"] is None else "vllm-0.35"
    result = cli(
        *("plan", model(log["config"]), *log["args"], "--json"),
        *("--device", f"{log['device_total_gib']}GiB"),
        *("--engine", engine if log["engine"] == "vllm" else log["engine"]),
        *("--compile-cache", log["compile_cache"] or "cold"),
        *["--offline"] * (log["entry"] == "offline"),
    )
    return [result.json["memory"]["kv_cache"][key] / GiB for key in ("bytes", "low", "high")]


def test_cache_sizes_match_the_logs(shared, cli, model):
    errors, widths, inside = {}, [], []
    for log in json_lines(shared / "data" / "startup-logs.jsonl"):
        if "GB10" not in (log["device"] or ""):
            logged = log["final_kv_gib"] or log["kv_gib"]
            estimate, low, high = planned_cache(cli, model, log)
            errors[log["id"]] = round(estimate - logged, 2)
            widths.append(high - low)
            inside.append(low <= logged <= high)
    sizes = [abs(error) for error in errors.values()]
    print(errors, f"median {statistics.median(sizes)}, worst {max(sizes)}")
    print(f"{sum(inside)} of {len(inside)} in range, median width {statistics.median(widths):.2f}")
    assert statistics.median(sizes) <= 0.25
    assert max(sizes) <= 1
    assert statistics.mean(inside) >= 0.9
    assert statistics.median(widths) <= 1.5


def test_unified_memory_is_in_range_and_warned_of(shared, cli, model):
    logs = json_lines(shared / "data" / "startup-logs.jsonl")
    [log] = [log for log in logs if "GB10" in (log["device"] or "")]
    arguments = ("--device", "gb10", "--engine", "vllm-0.33", "--json")
    result = cli("plan", model(log["config"]), *log["args"], *arguments)
    cache = result.json["memory"]["kv_cache"]
    print(f"unified memory: error {cache['bytes'] / GiB - log['kv_gib']:.2f}")
    assert cache["low"] <= log["kv_gib"] * GiB <= cache["high"]
    assert "shares the host's memory" in result.err
