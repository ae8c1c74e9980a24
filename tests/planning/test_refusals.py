"""Starts that vLLM refuses, beyond those that its recorded answers reach."""

import pytest

from kvbudget import GiB, InputError, UnsupportedError
from kvbudget.planning import plan
from kvbudget_vllm import engines
from tests.planning.models import CONFIGS, FP8, json_lines

HYBRID_27B = CONFIGS["qwen3.5"] | {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "num_attention_heads": 24,
    "intermediate_size": 17408,
    "linear_num_value_heads": 48,
    "quantization_config": FP8,
}
AWQ = {"quant_method": "awq", "bits": 4}


@pytest.mark.parametrize("engine", engines, ids=lambda engine: engine.name)
def test_a_hybrid_with_fewer_blocks_than_sequences_is_told_to_lower_them(cli, model, engine):
    """vllm-project/recipes#551: 856 blocks on an H100, for the default 1,024 sequences."""
    command = "plan", model(HYBRID_27B), "--device", "h100-80gb", "--engine", engine.name, "--json"
    result = cli(*command, "--gpu-memory-utilization", 0.95)
    assert result.code == 1 and "--max-num-seqs" in result.json["problem"]
    assert result.json["advice"][0]["args"] == ["--max-num-seqs", "512"]


def test_the_first_public_report(shared, cli):
    report = json_lines(shared / "data" / "reports.jsonl")[0]
    result = cli("plan", shared / "data" / report["model"], "--device", "h100", *report["args"])
    assert result.code == 1 and "--max-num-seqs 512" in result.out


@pytest.mark.parametrize(
    ("settings", "fits"),
    [
        ({"max_num_seqs": 300}, True),
        ({"max_num_seqs": 301}, False),
        ({"enforce_eager": True}, True),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, True),
    ],
)
def test_only_full_graphs_need_a_block_for_each_sequence(model, settings, fits):
    assert plan(model("nemotron-h"), "h200", num_gpu_blocks_override=300, **settings).fits == fits


def test_an_extensible_cache_is_checked_before_it_shrinks_and_its_pin_allows_for_that(model):
    folder = model(HYBRID_27B)
    sequences = plan(folder, "h100-80gb", max_num_seqs=850).cache.num_blocks + 10
    found = plan(folder, "h100-80gb", max_num_seqs=sequences)
    assert found.fits and found.cache.num_blocks < sequences
    assert found.pin_args[2:4] == ("--max-num-seqs", str(found.cache.num_blocks))


def test_a_card_that_the_wheels_leave_out_does_not_fit(model):
    found = plan(model("qwen3"), "v100-32gb")
    assert not found.fits and "7.5" in found.problem and not found.advice
    assert plan(model("qwen3"), "t4").fits


@pytest.mark.parametrize(
    ("name", "card", "quantization", "settings", "cause"),
    [
        ("llama", "h200", AWQ, {"quantization": "gptq"}, "drop the flag"),
        ("llama", "h200", AWQ, {"dtype": "float32"}, "pass --dtype bfloat16"),
        ("llama", "mi300x", AWQ, {"quantization": "moe_wna16"}, "drop the flag"),
        ("llama", "ascend-910b-64gb", AWQ, {}, "cannot load awq"),
        ("llama", "h200", {"quant_method": "gptq", "sym": False}, {}, "asymmetric"),
        ("llama", "h200", {"quant_method": "fbgemm_fp8"}, {}, "--allow-deprecated"),
        ("llama", "h200", FP8, {"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8"),
        ("gpt-oss", "t4", {"quant_method": "mxfp4"}, {}, "capability 8.0"),
        ("llama", "h200", None, {"nnodes": 2}, "does not divide the 1 ranks"),
        ("llama", "h200", None, {"data_parallel_size_local": 2}, "above the 1 replicas"),
        ("llama", "h200", None, {"max_num_active_seqs": 2000}, "1024 sequences"),
        ("opt", "h200", None, {"long_prefill_token_threshold": 4096}, "context of 2048"),
        ("gemma4-vision", "h200", None, {"max_num_batched_tokens": 2048}, "tokens 2496 or more"),
        ("deepseek-v3", "t4", None, {}, "no prefill kernel"),
        ("deepseek-v3", "h200", None, {"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype bfloat16"),
        ("llama", "t4", None, {"attention_backend": "FLASH_ATTN"}, "drop --attention-backend"),
    ],
)
def test_a_refusal_names_its_remedy(model, name, card, quantization, settings, cause):
    with pytest.raises(InputError, match=cause):
        plan(model(name, quantization_config=quantization), card, **settings)


@pytest.mark.parametrize(
    ("name", "card", "settings", "starts"),
    [
        ("llama", "h100-80gb", {"kv_cache_dtype": "fp8_e5m2"}, False),
        ("llama", "b200", {"kv_cache_dtype": "fp8_e5m2"}, False),
        ("llama", "l4", {"kv_cache_dtype": "fp8_e5m2"}, True),
        ("llama", "l4", {"kv_cache_dtype": "fp8_e5m2", "attention_backend": "TRITON_ATTN"}, False),
        ("mixtral", "b200", {"dtype": "float16"}, False),
        ("mixtral", "b200", {"dtype": "float16", "moe_backend": "triton"}, True),
        ("olmoe", "b200", {"dtype": "float16"}, True),
    ],
)
def test_what_fails_only_as_the_whole_engine_starts(model, name, card, settings, starts):
    """Each is as vLLM 0.36 ran on a fake card."""
    found = plan(model(name), card, max_model_len=2000, **settings)
    assert found.fits if starts else "does not start" in found.problem and not found.advice


def test_a_largest_graph_must_be_the_largest_listed(model):
    listed = {"compilation_config": {"cudagraph_capture_sizes": [1, 8]}}
    plan(model("llama"), "h200", max_cudagraph_capture_size=8, **listed)
    with pytest.raises(InputError, match="not the largest"):
        plan(model("llama"), "h200", max_cudagraph_capture_size=16, **listed)


def test_without_video_a_batch_need_only_hold_an_image(model):
    small = {"max_num_batched_tokens": 1024, "limit_mm_per_prompt": {"video": 0}}
    assert plan(model("gemma4-vision"), "h200", **small).fits


def test_an_unregistered_name_is_refused_where_transformers_class_differs(model):
    with pytest.raises(UnsupportedError, match="does not register 'GPTOssForCausalLM'"):
        plan(model("gpt-oss", architectures=["GPTOssForCausalLM"]), "h200")
    with pytest.raises(UnsupportedError, match="'LlavaForConditionalGeneration'"):
        plan(model("gemma3-vision", architectures=["LlavaForConditionalGeneration"]), "h200")


def test_the_text_models_class_loads_no_tower(model):
    fixed = {"kv_cache_memory_bytes": GiB}
    text = plan(model("gemma3-vision", architectures=["Gemma3ForCausalLM"]), "h200", **fixed)
    assert text == plan(model("gemma3-vision"), "h200", language_model_only=True, **fixed)
