"""What operators reported going wrong, with their figures."""

import pytest

from kvbudget import GiB, open_device
from kvbudget.planning import plan
from tests.planning.models import (
    FP8,
    GEMMA3_27B,
    GPT_OSS_120B,
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_8B,
    QWEN3_32B,
    QWEN3_SMALL,
)

OLD = {"engine": "vllm-0.33"}


def advised(found):
    return {advice.args for advice in found.advice}


def test_little_headroom_is_shown_and_warned_of():
    """vllm#57475: a 24 GB card at 0.98 was sized, then ran out of memory capturing graphs."""
    tight, easy = (
        plan(QWEN3_8B, "rtx-4090", gpu_memory_utilization=share, max_model_len=8192, **OLD)
        for share in (0.98, 0.9)
    )
    assert tight.fits and 0 < tight.memory.headroom.bytes < GiB / 4
    assert "less than the estimates' error" in tight.warnings[0]
    assert easy.warnings == ()


def test_graphs_and_the_sampler_are_budgeted_together():
    """llm-d#787: Qwen3-32B got 41.87 GiB at 0.95, and failed sampling 1,024 requests."""
    flags = {"tensor_parallel_size": 2, "gpu_memory_utilization": 0.95, **OLD}
    memory = plan(QWEN3_32B, "h100-80gb", **flags).memory
    assert memory.kv_cache.low < 41.87 * GiB < memory.kv_cache.high
    assert memory.graphs.bytes > GiB / 2
    assert memory.activations.bytes > 1024 * 151936 * 6
    parts = (memory.weights, memory.activations, memory.non_torch, memory.graphs, memory.kv_cache)
    assert sum(part.bytes for part in parts) == memory.requested.bytes
    fewer = plan(QWEN3_32B, "h100-80gb", max_num_seqs=128, **flags).memory
    assert fewer.kv_cache.bytes > memory.kv_cache.bytes + GiB / 2


def test_the_sequence_limit_is_named_when_the_sampler_is_too_large(model):
    """vllm#27508: gpt-oss-120b did not start on an H100 with the default 1,024 sequences."""
    flags = {"moe_backend": "marlin", **OLD}  # That release's kernel.
    found = plan(model(GPT_OSS_120B), "h100-80gb", compile_cache="warm", **flags)
    assert not found.fits
    assert any("--max-num-seqs" in args for args in advised(found))


def test_ascend_has_a_graph_line_although_its_engine_reserves_none(model):
    """vllm-ascend#8289: 1.14 GiB of weights and 0.22 of activations; graphs were not planned."""
    found = plan(
        model(QWEN3_SMALL),
        "ascend-910b-64gb",
        engine="vllm-ascend-0.23",
        offline=True,
        block_size=16,
    )
    memory = found.memory
    assert (found.engine, found.cache.block_size) == ("vllm-ascend-0.23", 128)
    assert memory.activations.bytes / GiB == pytest.approx(0.22, abs=0.03)
    assert memory.graphs.bytes > 0
    parts = (memory.weights, memory.activations, memory.non_torch, memory.kv_cache)
    # Its rule misses what the allocator holds unused.
    assert 0 < sum(part.bytes for part in parts) - memory.requested.bytes < GiB / 4


def test_without_chunked_prefill_a_longer_context_has_less_cache(model):
    """vllm#10517: on an RTX 3090, 29k tokens failed unchunked where 35k and 45k started chunked."""

    def planned(length, chunked):
        flags = {"max_model_len": length, "enable_chunked_prefill": chunked}
        return plan(model(LLAMA_8B), "rtx-3090", compile_cache="warm", **flags, **OLD)

    assert planned(20_000, False).fits and planned(35_000, True).fits
    failed = planned(29_000, False)
    assert not failed.fits
    assert 20_000 < failed.cache.largest_model_len < 29_000
    assert failed.cache.largest_model_len > failed.cache.num_blocks * failed.cache.block_size


def test_a_token_target_becomes_a_byte_cap_that_carries_to_other_cards(model):
    """vllm#20256 and dynamo#7560: a small model took 71 GB, and fractions depend on the card."""
    large, small = (
        plan(model(QWEN3_SMALL), card, kv_tokens=16384, max_model_len=4096)
        for card in ("a100-80gb", "l4")
    )
    assert large.pin_args == small.pin_args
    assert 16384 <= large.cache.kv_tokens < 16384 + 128
    assert large.memory.total.bytes - large.memory.headroom.bytes < 5 * GiB


def test_a_context_that_leaves_no_room_for_one_request_fails_before_deployment(model, cli):
    """dynamo#10104: a 70B FP8 model was given 131,072 tokens, and its workers crash-looped."""
    result = cli("plan", model(LLAMA_70B, quantization_config=FP8), "--device", "h100-80gb")
    assert result.code == 1
    assert "One request of 131,072 tokens needs 40." in result.out
    assert "--tensor-parallel-size 2" in result.out


def test_a_later_instance_is_planned_against_what_the_earlier_ones_left(model):
    """vllm-ascend#9374: a fourth Qwen3-0.6B would not start on one card."""
    card, started = open_device("fake:ascend-910b-64gb"), 0
    while (found := plan(model(QWEN3_SMALL), card, gpu_memory_utilization=0.25)).fits:
        card.neighbour().malloc(found.memory.requested.bytes)
        started += 1
    assert started == 3
    alone = plan(model(QWEN3_SMALL), "ascend-910b-64gb", gpu_memory_utilization=0.25)
    assert "so 3 fit on a card" in alone.notes[-1]
    assert "is free" in found.problem
    assert found.advice[0].args[0] == "--gpu-memory-utilization"


@pytest.mark.parametrize(
    ("config", "printed", "resident"), [(LLAMA_8B, 10.0, 9), (GEMMA3_27B, 3.81, 10)]
)
def test_printed_and_real_capacity_are_both_given(model, config, printed, resident):
    """vllm#40691 and #43308: the printed tokens follow from blocks per request, and mislead."""
    flags = {"kv_cache_memory_bytes": 40 * GiB, "max_model_len": 32768}
    cache = plan(model(config), "h200", **flags).cache
    assert cache.max_concurrency == pytest.approx(printed, abs=0.005)
    assert cache.resident_requests == resident
    assert cache.kv_tokens == cache.num_blocks * 32768 // cache.blocks_per_request


def test_an_enlarged_block_and_a_requests_fixed_cost_are_shown(model, cli):
    """vllm#54458: attention blocks grew to match the recurrent state."""
    out = cli("plan", model("qwen3-next", num_hidden_layers=48), "--device", "h200").out
    assert "Blocks hold 576 tokens" in out
    assert "takes 121.50 MiB of state" in out


def test_each_layer_is_sized_by_its_own_keys_and_values(model):
    """sglang#18039: windowed layers' differing head shapes were ignored."""
    cache = plan(model("mimo-v2"), "h200", disable_hybrid_kv_cache_manager=True).cache
    assert cache.block_bytes == 64 * (2 * 4 + 7 * 8) * (192 + 128) * 2


def test_the_assumed_batch_defaults_are_stated():
    """vllm#55381: in a 35 GB MIG slice the defaults silently fell to a small card's."""
    assert "2,048 tokens and 256 sequences" in plan(QWEN3_8B, "35GB").notes[0]
    assert "8,192 tokens and 1,024 sequences" in plan(QWEN3_8B, "h200").notes[0]
    assert "2,048 tokens and 256 sequences" in plan(QWEN3_8B, "a100-80gb").notes[0]


def test_a_cold_start_fails_where_a_warm_one_succeeds():
    """vllm#54383: an RTX 4090 had 4.01 GiB of cache cold, and 5.01 warm."""
    flags = {"gpu_memory_utilization": 0.9, "max_model_len": 32768, **OLD}
    flags["environment"] = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}  # vLLM 0.32 did not profile it.
    cold, warm = (plan(QWEN3_8B, "rtx-4090", compile_cache=c, **flags) for c in ("cold", "warm"))
    assert (cold.fits, warm.fits) == (False, True)
    for cache, logged in (cold.memory.kv_cache, 4.01), (warm.memory.kv_cache, 5.01):
        assert cache.low <= logged * GiB <= cache.high
        assert cache.bytes / GiB == pytest.approx(logged, abs=0.2)
    gained = warm.memory.kv_cache.bytes - cold.memory.kv_cache.bytes
    assert gained / GiB == pytest.approx(1, abs=0.05)
    assert ("--enforce-eager",) in advised(cold)
    assert any("--compile-cache warm" in note for note in cold.notes)
