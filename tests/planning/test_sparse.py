"""Sparse, compressed and recurrent caches, where the dry runs do not reach."""

import pytest

from kvbudget import GiB, InputError, UnsupportedError
from kvbudget.planning import plan
from tests.planning.models import RECENT_CONFIGS

M3_TEXT = RECENT_CONFIGS["minimax-m3"]["text_config"]
V4 = RECENT_CONFIGS["deepseek-v4"]


@pytest.fixture
def planned(model):
    def plan_config(config, card="h200", changes=None, environment=None, **settings):
        folder = model(RECENT_CONFIGS.get(config, config), **changes or {})
        return plan(folder, card, advice=False, environment=environment or {}, **settings)

    return plan_config


def indexer(dtype):
    return {"attention_config": {"indexer_kv_dtype": dtype}}


@pytest.mark.parametrize(
    ("card", "settings", "block", "latent_bytes"),
    [
        ("mi300x", {}, 64, 1152),
        ("mi300x", {"block_size": 1, "kv_cache_dtype": "fp8"}, 1, 576),
        ("h200", {"engine": "vllm-0.33", "kv_cache_dtype": "fp8"}, 64, 656),
        ("b200", {"kv_cache_dtype": "fp8", "attention_backend": "FLASHMLA_SPARSE"}, 64, 656),
        ("b200", {"kv_cache_dtype": "nvfp4_ds_mla"}, 64, 352),
    ],
)
def test_a_sparse_latent_is_kept_in_its_backends_format(
    planned, card, settings, block, latent_bytes
):
    cache = planned("deepseek-v3.2", card, **settings).cache
    assert (cache.block_size, cache.block_bytes) == (block, 4 * block * (latent_bytes + 132))


@pytest.mark.parametrize(
    "spelling",
    [
        {"index_topk_pattern": "FFFSSSF"},
        {"indexer_types": ["full"] * 3 + ["shared"] * 3 + ["full"]},
    ],
)
def test_layers_that_share_an_indexer_are_read_in_every_spelling(planned, spelling):
    listed = planned("glm-5.2", changes={"index_topk_freq": None, **spelling})
    assert listed.cache == planned("glm-5.2").cache
    assert listed.cache.block_bytes == 64 * (7 * 1152 + 4 * 132)


@pytest.mark.parametrize("name", RECENT_CONFIGS)
def test_a_config_gives_the_same_plan_once_transformers_has_saved_it(model, tmp_path, name):
    transformers = pytest.importorskip("transformers")
    if RECENT_CONFIGS[name]["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("transformers does not have this family")
    folder = model(RECENT_CONFIGS[name])
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    saved, published = (plan(each, "h200", advice=False) for each in (tmp_path, folder))
    assert (saved.cache, saved.stages) == (published.cache, published.stages)


def test_an_mi355x_with_aiter_narrows_deepseek_v4s_index(planned):
    aiter = {"VLLM_ROCM_USE_AITER": "1"}
    narrowed = planned("deepseek-v4", "mi355x", environment=aiter).cache.block_bytes
    assert narrowed == planned("deepseek-v4", "b200", **indexer("mxfp4")).cache.block_bytes
    assert narrowed < planned("deepseek-v4", "mi325x", environment=aiter).cache.block_bytes


@pytest.mark.parametrize(
    ("config", "card", "settings", "cause"),
    [
        ("deepseek-v3.2", "a100-80gb", {}, "does not run on this card"),
        ("deepseek-v3.2", "h200", {"block_size": 16}, "drop --block-size"),
        ("deepseek-v3.2", "h200", {"attention_backend": "FLASHMLA"}, "not for sparse attention"),
        ("deepseek-v4", "h200", {"block_size": 512}, "drop --block-size"),
        ("deepseek-v4", "h200", {"kv_cache_dtype": "bfloat16"}, "only an fp8 cache"),
        ("deepseek-v4", "h200", indexer("mxfp4"), "indexer_kv_dtype to fp8"),
        ("deepseek-v4", "h200", {"tensor_parallel_size": 16}, "8 output groups"),
        ("minimax-m3", "h200", {"block_size": 64}, "multiple of 128"),
        ("minimax-m3", "h200", indexer("nvfp4"), "bf16 or fp8"),
        ("llama", "h200", {"kv_cache_dtype": "fp8_ds_mla"}, "does not read a cache"),
    ],
)
def test_what_no_kernel_serves_is_refused(planned, config, card, settings, cause):
    with pytest.raises(InputError, match=cause):
        planned(config, card, **settings)


@pytest.mark.parametrize(
    ("config", "card", "changes", "cause"),
    [
        ("deepseek-v4", "h200", {"compress_ratios": [16] * 7}, "compression of 16"),
        ("deepseek-v4", "h200", {"expert_dtype": None}, "expert_dtype"),
        ("deepseek-v4", "h200", {"vision_n_layers": 24}, "vision tower"),
        ("kimi-linear", "h200", {"dsa_config": {"index_topk": 2048}}, "sparse attention"),
        ("minimax-m3", "ascend-910b-64gb", {}, "sparse attention"),
        ("kimi-linear", "ascend-910b-64gb", {}, "delta attention"),
        ("qwen3-next", "ascend-310p", {}, "310P"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(planned, config, card, changes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        planned(config, card, changes)


def test_deepseek_v4s_experts_have_the_format_that_its_config_gives_them(planned):
    def parameters(**changes):
        return planned("deepseek-v4", changes=changes).stages[0].parameter_bytes

    weights = 7 * 32 * 3 * 4096 * 2048
    nvfp4 = V4["quantization_config"] | {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION"}
    assert parameters(quantization_config=nvfp4) - parameters() == weights // 32
    widened = parameters(expert_dtype="fp8") - parameters()
    assert widened == pytest.approx(weights / 2 - weights / 32, rel=0.001)


def test_experts_are_found_by_their_names_in_the_checkpoint(planned):
    names = (
        f"language_model.model.layers.{layer}.block_sparse_moe.experts.0.w{number}"
        for layer in (1, 2, 3)
        for number in (1, 2, 3)
    )
    formats = {name: {"quant_algo": "NVFP4"} for name in names}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    plain, narrow = (
        planned("minimax-m3", changes=changes).stages[0].parameter_bytes
        for changes in ({}, {"quantization_config": mixed | {"quantized_layers": formats}})
    )
    assert plain - narrow == 3 * 32 * 3 * 6144 * 3072 * (2 - 4.5 / 8)


def test_minimax_m3_without_its_wrapper_is_planned_with_a_warning(planned, model):
    bare = plan(model(M3_TEXT, model_type="minimax_m3"), "h200")
    assert bare.cache == planned("minimax-m3", language_model_only=True).cache
    assert "minimax_m3_vl" in bare.warnings[0]


def test_block_tables_that_outgrow_the_headroom_stop_a_start(planned):
    """They are made after a cache that is not extensible has its size."""
    flags = {"tensor_parallel_size": 4, "engine": "vllm-0.33", "gpu_memory_utilization": 0.97}
    assert planned("deepseek-v4", max_model_len=65536, **flags).fits
    longest = planned("deepseek-v4", **flags)
    assert not longest.fits
    assert longest.memory.non_torch.bytes > 3.5 * GiB


def test_ascend_0_23_puts_a_state_in_the_keys_half_of_a_page(planned):
    flags = {"engine": "vllm-ascend-0.23", "tensor_parallel_size": 2, "max_model_len": 4096}
    plain, caching = (
        planned("qwen3.5", "ascend-910b-64gb", enable_prefix_caching=chosen, **flags).cache
        for chosen in (None, True)
    )
    state, convolution = 16 * 128 * 128 * 4, 3 * 4096 * 2
    assert plain.block_size == state // (2 * 256 * 2)
    assert plain.block_bytes == 3 * (2 * state + convolution)
    assert (plain.blocks_per_request, caching.blocks_per_request) == (4 + 3, 4 + 6)


@pytest.mark.parametrize(
    ("config", "settings", "block", "blocks", "tokens"),
    [
        ("qwen3.5", {"tensor_parallel_size": 2}, 640, 1911, 823_942),
        (
            "qwen3-next",
            {"tensor_parallel_size": 4, "enable_prefix_caching": False},
            384,
            6371,
            2_087_649,
        ),
        ("glm-5.2", {"tensor_parallel_size": 8}, 128, 6461, 827_008),
    ],
)
def test_ascend_0_35_gives_the_cache_that_its_dry_run_gave(
    planned, config, settings, block, blocks, tokens
):
    fixed = {"kv_cache_memory_bytes": 7 * GiB, "max_model_len": 8192, "enforce_eager": True}
    cache = planned(config, "ascend-910b-64gb", **fixed, **settings).cache
    assert (cache.block_size, cache.num_blocks, cache.kv_tokens) == (block, blocks, tokens)


@pytest.mark.parametrize(
    ("card", "remedy"), [("h200", "drop --kv-cache-dtype"), ("b200", "fp8 queries")]
)
def test_kimis_fp8_cache_needs_fp8_queries(planned, card, remedy):
    assert remedy in planned("kimi-linear", card, kv_cache_dtype="fp8").problem
