import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbudget import GiB, InputError, UnsupportedError
from kvbudget.cards import list_cards
from kvbudget.planning import find_layouts, plan
from tests.planning.models import FP8, GPT_OSS_120B, LLAMA_70B, QWEN3_8B, QWEN3_32B
from tests.sglang.cases import CONFIGS

DEEPSEEK = CONFIGS["deepseek-v3.2"] | {"num_hidden_layers": 61, "first_k_dense_replace": 3}
DEEPSEEK |= {"n_routed_experts": 256, "quantization_config": FP8}
DEEPSEEK_V3 = {key: value for key, value in DEEPSEEK.items() if not key.startswith("index_")}
DEEPSEEK_V3 |= {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
HYBRID = CONFIGS["qwen3-next"] | {"num_hidden_layers": 48}


def sglang(folder, device, engine="sglang", environment=None, **changes):
    return plan(folder, device, engine=engine, environment=environment or {}, **changes)


def test_the_default_fraction_goes_by_the_management_tools_total(model):
    assert sglang(QWEN3_8B, "h100-80gb").settings["mem_fraction_static"] == 0.83
    assert sglang(QWEN3_8B, "l4").settings["mem_fraction_static"] == 0.677
    deepseek = model(DEEPSEEK_V3)
    assert sglang(deepseek, "h200", tp_size=8).settings["mem_fraction_static"] == 0.886
    grouped = sglang(deepseek, "h200", tp_size=8, attn_dp_size=8)
    assert grouped.settings["mem_fraction_static"] == 0.758


def test_every_nvidia_card_has_a_board_size_a_little_above_its_total():
    for card in list_cards():
        if card.platform == "cuda":
            assert card.total_bytes <= card.board_bytes < 1.05 * card.total_bytes, card.key


def test_a_default_fraction_of_0_5_is_said_to_be_its_last_releases():
    assert "0.5.23" in " ".join(sglang(QWEN3_8B, "h200", "sglang-0.5").notes)
    assert sglang(QWEN3_8B, "h200", "sglang-0.5", mem_fraction_static=0.8).notes == ()


def test_a_pool_shorter_than_the_context_starts_with_a_warning():
    found = sglang(QWEN3_8B, "l4", mem_fraction_static=0.85)
    assert found.fits
    assert found.cache.resident_requests == 0
    assert found.cache.kv_tokens == pytest.approx(22_939, rel=0.05)  # As an L4 logged.
    assert "fewer than the context" in found.warnings[0]
    assert found.advice


def test_weights_are_as_sglang_logged_them(model):
    def gib(config, device, **changes):
        return sglang(model(config), device, **changes).memory.weights.bytes / GiB

    assert sglang(QWEN3_8B, "l4").memory.weights.bytes / GiB == pytest.approx(15.28, abs=0.02)
    assert gib(DEEPSEEK_V3, "mi300x", tp_size=8) == pytest.approx(79.63, rel=0.01)
    assert gib(DEEPSEEK_V3, "mi300x", tp_size=8, attn_dp_size=8) == pytest.approx(90.54, rel=0.01)
    # An A100 has no MXFP4 kernels in SGLang, which widens the experts.
    small = GPT_OSS_120B | {"num_hidden_layers": 24, "num_local_experts": 32}
    assert gib(small, "a100-80gb") == pytest.approx(39.16, rel=0.01)
    assert gib(small, "h100-80gb") < 15


def test_a_draft_holds_a_copy_of_the_embedding_while_0_5_sizes_its_pools(model):
    draft = model(CONFIGS["eagle3-draft"], max_position_embeddings=40960)
    eagle = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(draft)}
    alone = sglang(QWEN3_8B, "l4").memory.weights.bytes
    old, new = (
        sglang(QWEN3_8B, "l4", name, **eagle).memory.weights.bytes - alone
        for name in ("sglang-0.5", "sglang-1.0")
    )
    assert old / GiB == pytest.approx(1.90, abs=0.03)  # As an L4 logged.
    assert old - new == 151_936 * 4096 * 2


def test_a_request_table_that_cannot_be_allocated_is_a_definite_no(model):
    folder = model("llama", max_position_embeddings=1 << 20)
    found = sglang(folder, "h100-80gb", mem_fraction_static=0.97)
    assert not found.fits
    assert "table" in found.problem
    assert found.cache.kv_tokens > 0
    assert found.advice


@pytest.mark.parametrize(
    ("config", "device", "flags"),
    [
        (LLAMA_70B, "l4", ""),
        (LLAMA_70B, "h200", ""),
        (LLAMA_70B, "mi300x", "--mem-fraction-static 0.8"),
        (DEEPSEEK, "h100-80gb", "--tp 8"),
        (GPT_OSS_120B, "a100-80gb", ""),
        (HYBRID, "l4", "--max-mamba-cache-size 2000"),
        (HYBRID, "l4", "--disable-radix-cache --max-running-requests 2000"),
        (CONFIGS["llama"], "h200", "--max-total-tokens 1000"),
    ],
)
def test_advice_is_in_sglangs_flags_and_holds_a_request(cli, model, config, device, flags):
    line = ["plan", model(config), "--device", device, "--engine", "sglang", *flags.split()]
    advice = cli(*line, "--json").json["advice"]
    assert advice
    for each in advice:
        result = cli(*line, *each["args"], "--json")
        assert result.code == 0, each
        assert result.json["cache"]["resident_requests"] > 0, each
        assert result.json["advice"] == []


@pytest.mark.parametrize("config", [HYBRID, CONFIGS["gpt-oss"], CONFIGS["deepseek-v4"]])
def test_pinning_keeps_the_pools_on_a_larger_card(cli, model, config):
    line = ["plan", model(config), "--engine", "sglang", "--json", "--device"]
    first = cli(*line, "h100-80gb").json
    second = cli(*line, "h200", *first["pin_args"]).json
    assert second["cache"]["kv_tokens"] == first["cache"]["kv_tokens"]
    assert second["settings"]["max_mamba_cache_size"] == first["settings"]["max_mamba_cache_size"]


@pytest.mark.parametrize(
    ("former", "current"),
    [
        ("--cuda-graph-max-bs 16", "--cuda-graph-max-bs-decode 16"),
        ("--tp 8 --dp 8 --enable-dp-attention", "--tensor-parallel-size 8 --attn-dp-size 8"),
        ("--disable-cuda-graph", "--disable-decode-cuda-graph --disable-prefill-cuda-graph"),
        (
            "--kv-cache-dtype fp8_e4m3 --nsa-prefill-backend trtllm --nsa-decode-backend trtllm",
            "--kv-cache-dtype fp8_e4m3 --dsa-prefill-backend trtllm --dsa-decode-backend trtllm",
        ),
    ],
)
def test_both_generations_of_flags_are_taken(cli, model, former, current):
    line = ["plan", model(CONFIGS["glm-5"]), "--device", "h200", "--json", "--engine"]
    old, new = (cli(*line, "sglang", *flags.split()).json for flags in (former, current))
    assert old["cache"] == new["cache"] != cli(*line, "sglang").json["cache"]
    assert "no longer takes" in old["warnings"][0]
    assert not any("no longer" in each for each in new["warnings"])
    assert "no longer" not in cli(*line, "sglang-0.5", *former.split()).err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--enable-lora", "LoRA"),
        ("--cpu-offload-gb 8", "offloading"),
        ("--dcp-size 2", "context parallelism"),
        ("--enable-unified-memory", "--enable-unified-memory"),
        ("--kv-cache-dtype nvfp4", "nvfp4"),
        ("--speculative-algorithm DSPARK", "DSPARK"),
        ("--max-model-len 8192", "--context-length"),
        ("--context-length 1000000", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"),
        ("--mem-fraction-static 85", "--mem-fraction-static"),
        ("--mamba-full-memory-ratio nan", "--mamba-full-memory-ratio"),
        ("--tp 4 --attn-dp-size 3", "--tp-size 4"),
        ("--speculative-algorithm EAGLE3", "--speculative-draft-model-path"),
        ("--quantization awq", "awq"),
        ("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING=1", "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"),
        ("SGLANG_VLM_CACHE_SIZE_MB=lots", "SGLANG_VLM_CACHE_SIZE_MB"),
    ],
)
def test_what_is_not_modelled_or_is_wrong_is_refused_by_name(cli, flags, named):
    result = cli("plan", QWEN3_8B, "--device", "h200", "--engine", "sglang", *flags.split())
    assert result.code == 2
    assert named in result.err
    assert "fault" not in result.err


def test_narrow_fp8_experts_need_expert_parallelism(model):
    folder = model("minimax-m2", quantization_config=FP8)
    with pytest.raises(InputError, match="--ep-size 8"):
        sglang(folder, "h200", tp_size=8)
    assert sglang(folder, "h200", tp_size=8, ep_size=8).fits


def test_olmo_2_is_refused_on_flashinfer(model):
    with pytest.raises(InputError, match="flashinfer"):
        sglang(model("olmo2"), "b200", attention_backend="flashinfer")


def test_it_serves_no_ascend_card_and_is_not_the_default():
    with pytest.raises(UnsupportedError, match="does not serve"):
        sglang(QWEN3_8B, "ascend-910b-64gb")
    assert plan(QWEN3_8B, "h200").engine.startswith("vllm")


@pytest.mark.parametrize(
    ("config", "device", "requests", "flags"),
    [
        (LLAMA_70B, "l40s", 40, "--context-length 8192"),
        (DEEPSEEK, "h200", 300, "--context-length 32768"),
        (DEEPSEEK, "b200", 400, "--context-length 8192 --speculative-algorithm EAGLE"),
        (HYBRID, "h200", 500, "--disable-radix-cache"),
        (GPT_OSS_120B, "h100-80gb", 100, "--disable-radix-cache --context-length 32768"),
    ],
)
def test_each_layout_runs_the_requests(cli, model, config, device, requests, flags):
    line = ["plan", model(config), "--device", device, "--engine", "sglang", "--json"]
    line += flags.split()
    layouts = cli(*line, "--requests", requests).json["layouts"]
    assert layouts[0]["cards"]
    for layout in layouts:
        found = cli(*line, *layout["args"]).json
        running = min(found["cache"]["resident_requests"], found["settings"]["max_num_seqs"])
        assert found["cards"] * layout["servers"] == layout["cards"], shlex.join(layout["args"])
        assert running * found["settings"]["attn_dp_size"] * layout["servers"] >= requests


def test_a_limit_on_requests_is_raised_for_all_attention_groups_together(model):
    changes = {"context_length": 8192, "speculative_algorithm": "EAGLE", "tp_size": 8}
    first, *_ = find_layouts(
        model(DEEPSEEK), ["b200"], 400, engine="sglang", environment={}, attn_dp_size=8, **changes
    )
    assert (first.cards, first.args) == (8, ("--max-running-requests", "400"))


def test_a_limit_that_sizes_the_window_pool_is_set_to_save_cards(model):
    changes = {"disable_radix_cache": True, "context_length": 32768, "environment": {}}
    folder = model(GPT_OSS_120B)
    assert sglang(folder, "b200", **changes).cache.resident_requests < 60
    first, *_ = find_layouts(folder, ["b200"], 60, engine="sglang", **changes)
    assert (first.cards, first.args) == (1, ("--max-running-requests", "60"))


@settings(max_examples=40)
@given(
    name=st.sampled_from(["llama", "gpt-oss", "qwen3-next", "glm-5", "deepseek-v4"]),
    device=st.sampled_from(["l40s", "h200", "b200", "mi300x"]),
    fractions=st.lists(st.integers(1, 100), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_the_card_adds_up_and_a_higher_fraction_never_holds_less(model, name, device, fractions):
    folder = model(CONFIGS[name])
    low, high = (sglang(folder, device, mem_fraction_static=n / 100) for n in fractions)
    assert low.cache.kv_tokens <= high.cache.kv_tokens
    for memory in (low.memory, high.memory):
        parts = ("context", "weights", "activations", "non_torch", "graphs", "kv_cache", "headroom")
        assert sum(getattr(memory, part).bytes for part in parts) == memory.total.bytes
        assert memory.weights.bytes + memory.kv_cache.bytes <= memory.requested.bytes + 2


@pytest.mark.parametrize(
    "words",
    [
        "MODEL --max-model-len 8192 -tp 2 --kv-cache-dtype fp8",
        "MODEL --context-length 8192 --tp 2 --kv-cache-dtype fp8_e4m3",
        "sglang serve --model-path MODEL --max-model-len 8192 --tp 2 --kv-cache-dtype fp8_e4m3"
        " --log-requests",
        "vllm serve MODEL --max-model-len 8192 -tp 2 --kv-cache-dtype fp8 --disable-log-stats",
    ],
)
def test_two_engines_are_compared_in_the_settings_that_they_share(cli, words):
    words = words.replace("MODEL", str(QWEN3_32B)).split()
    line = ["plan", "--device", "h200", "--engine", "vllm,sglang", *words]
    first, second = cli(*line, "--json").json["plans"]
    assert (first["engine"][:4], second["engine"]) == ("vllm", "sglang-1.0")
    for each in first, second:
        assert (each["settings"]["max_model_len"], each["cards"]) == (8192, 2)
        assert each["settings"]["kv_cache_dtype"].startswith("fp8")
    rows = [row.split()[1] for row in cli(*line).out.splitlines() if row.startswith("H200")]
    assert rows == [first["engine"], second["engine"]]


@pytest.mark.parametrize("own", ["--gpu-memory-utilization", "--mem-fraction-static"])
def test_a_setting_that_one_engine_lacks_is_not_compared(cli, own):
    result = cli("plan", QWEN3_8B, "--device", "h200", "--engine", "vllm,sglang", own, "0.8")
    assert result.code == 2
    assert f"{own} is" in result.err
    assert "dry-run" not in result.err


@pytest.mark.parametrize(
    ("card", "backend"),
    [
        ("h200", "aiter"),
        ("mi300x", "fa3"),
        ("b200", "fa3"),
        ("h200", "flashmla"),
    ],
)
def test_kernels_that_the_card_or_model_cannot_have_are_refused(card, backend):
    found = sglang(QWEN3_8B, card, attention_backend=backend)
    assert not found.fits and "needs" in found.problem and not found.advice


def test_a_card_before_turing_is_refused():
    with pytest.raises(InputError, match="compute capability"):
        sglang(QWEN3_8B, "v100-32gb")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("OSError: a gated repository", "OSError"),
        ("Exception: Capture cuda graph failed: no kernel image", "capturing graphs"),
    ],
)
def test_a_log_that_ends_in_another_error_is_refused_with_it(cli, tmp_path, ending, cause):
    lines = f"server_args={{'model_path': '{QWEN3_8B}'}}", "Load weight begin. avail mem=21.69 GB"
    (tmp_path / "server.log").write_text("\n".join([*lines, ending]))
    result = cli("plan", "--from", tmp_path / "server.log", "--device", "l4")
    assert result.code == 2 and cause in result.err
