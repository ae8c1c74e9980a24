"""The features' flags. Their figures are compared with dry runs in test_dry_runs.py."""

import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbudget import GiB, InputError, MiB, UnsupportedError
from kvbudget.planning import find_layouts, plan
from tests.planning import repositories as repos
from tests.planning.deployments.features import DFLASH, EAGLE3, SPECULATOR, connected
from tests.planning.models import CONFIGS, FP8, LLAMA_70B, QWEN3_8B, RECENT_CONFIGS
from tests.planning.test_hub import hub  # noqa: F401

AITER = {"VLLM_ROCM_USE_AITER": "1"}


@pytest.fixture
def run(cli, model):
    def planned(config, flags="", card="h200"):
        folder = model((CONFIGS | RECENT_CONFIGS)[config])
        return cli("plan", folder, "--device", card, "--json", *shlex.split(flags))

    return planned


def figures(result):
    return {key: value for key, value in result.json.items() if key != "notes"}


def drafted(model, draft, method="eagle3", **settings):
    config = {"method": method, "model": str(draft), "num_speculative_tokens": 3}
    return plan(model("llama"), "h200", speculative_config=config, **settings)


@pytest.mark.parametrize(
    ("config", "old", "new"),
    [
        ("llama", "--swap-space 4 --task generate --preemption-mode swap", ""),
        ("llama", "--disable-log-requests --num-scheduler-steps 10", ""),
        ("llama", "--cuda-graph-sizes 64", "--max-cudagraph-capture-size 64"),
        ("llama", "--cuda-graph-sizes 1 2 8", "--cudagraph-capture-sizes 1 2 8"),
        ("llama", "--enable-chunked-prefill=false", "--no-enable-chunked-prefill"),
        ("llama", "-cc.level 0", "-cc.mode 0"),
        (
            "llama",
            """--rope-scaling '{"rope_type":"linear","factor":2}'""",
            """--hf-overrides '{"rope_scaling":{"rope_type":"linear","factor":2}}'""",
        ),
        ("gemma3-vision", "--limit-mm-per-prompt image=0,video=0", "--language-model-only"),
    ],
)
def test_a_dropped_flag_has_its_old_meaning_and_a_note(run, config, old, new):
    former, present = run(config, old), run(config, new)
    assert figures(former) == figures(present)
    [note] = set(former.json["notes"]) - set(present.json["notes"])
    assert note.startswith("vllm-0.36 would reject")


def test_a_flag_is_noted_only_under_a_release_that_dropped_it(run):
    for engine, noted in ("vllm-0.34", False), ("vllm-0.35", True):
        notes = run("llama", f"--engine {engine} --disable-cascade-attn").json["notes"]
        assert any("would reject --disable-cascade-attn" in note for note in notes) == noted


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--spec-method ngram --spec-tokens 3", "-sc.model ngram -sc.num-speculative-tokens 3"),
        ("""-ac '{"backend":"TRITON_ATTN"}'""", "--attention-backend triton_attn"),
        ("--kernel-config.moe_backend triton", "--moe-backend triton"),
        ("--kv-offloading-size 8", connected("OffloadingConnector")),
    ],
)
def test_two_spellings_give_one_plan(run, one, other):
    assert run("qwen3-moe", one).json == run("qwen3-moe", other).json != run("qwen3-moe").json


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("deepseek-v3", "-ac.use_prefill_query_quantization true"),
        ("gemma3-vision", "--mm-processor-kwargs.do_pan_and_scan true"),
        ("qwen3-moe", "-dp 2 -ep --all2all-backend flashinfer_nvlink_two_sided"),
        ("llama", connected("LMCacheConnectorV1")),
    ],
)
def test_a_workspace_that_is_not_sized_widens_the_range_and_says_so(run, config, flags):
    plain = run(config, "-dp 2 -ep" * ("-dp" in flags)).json
    found = run(config, flags).json
    assert found["cache"] == plain["cache"]
    assert found["memory"]["kv_cache"]["low"] < plain["memory"]["kv_cache"]["low"]
    assert any("not sized" in note for note in found["notes"])


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ("deepseek-v3", "-sc.method mtp", "no MTP module"),
        ("llama", "-sc.method eagle3 -sc.num_speculative_tokens 2", "needs a draft"),
        ("llama", "-sc.model ./absent -sc.num_speculative_tokens 2", "the draft in"),
        ("llama", "--spec-method ngram -sc.method ngram", "exclude each other"),
        ("llama", "-tp 2 -dcp 2", "hold a copy"),
        ("deepseek-v3", "-tp 2 -dcp 4", "does not divide"),
        ("gpt-oss", "-tp 16 -dcp 2", "windowed"),
        ("qwen3-moe", "-tp 8 -dcp 2 --attention-backend triton_attn", "no decode context"),
        ("qwen3-moe", "--enable-eplb", "several ranks"),
        ("qwen3-moe", "-tp 4 -ep --enable-eplb --eplb-config.num_redundant_experts 3", "divide"),
        ("qwen3-moe", "--moe-backend aiter", "does not run on H200"),
        ("llama", "--enable-lora --max-lora-rank 12", "must be one of"),
        ("qwen3-next", connected("LMCacheConnectorV1"), "several cache groups"),
        ("llama", "--kv-transfer-config.kv_connector NixlConnector", "'kv_role'"),
        ("nemotron-h", "--enable-mamba-cache-stochastic-rounding", "float16"),
    ],
)
def test_what_vllm_refuses_is_an_error(run, config, flags, cause):
    result = run(config, flags)
    assert result.code == 2 and cause in result.err and "dry-run" not in result.err


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("llama", "-sc.method dfly -sc.num_speculative_tokens 2"),
        ("llama", "-sc.method suffix -sc.enable_adaptive_verification true"),
        ("llama", "-ac.flash_attn_version 2"),
        ("qwen3-moe", "-dp 2 -ep --enable-dbo"),
        ("llama", "--prefill-context-parallel-size 2"),
        ("gpt-oss", connected("SomeonesConnector")),
        ("gpt-oss", "--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers sliding_window"),
    ],
)
def test_the_long_tail_gets_the_same_deployment_as_a_dry_run(run, config, flags):
    result = run(config, flags)
    reason, _, command = result.err.partition("kvbudget dry-run")
    assert result.code == 2 and "leave it out" not in reason
    assert set(shlex.split(flags)) <= set(shlex.split(command))


def test_a_checkpoint_without_its_dspark_draft_does_not_start(run):
    result = run("deepseek-v4", "-tp 4 --kv-cache-dtype fp8 --spec-method dspark --spec-tokens 5")
    assert result.code == 1 and "dspark_target_layer_ids" in result.json["problem"]


def test_replicas_share_experts_and_keep_whole_caches(model):
    folder = model("qwen3-moe")
    alone, shared = plan(folder, "h200"), plan(folder, "h200", data_parallel_size=4)
    experts = 6 * 16 * 3 * 2048 * 512 * 2
    assert alone.stages[0].parameter_bytes - shared.stages[0].parameter_bytes == experts * 3 // 4
    assert (shared.cards, shared.cache.block_bytes) == (4, alone.cache.block_bytes)


def test_the_search_spreads_experts_where_ranks_would_copy_a_latent_cache(model):
    config = CONFIGS["deepseek-v3"] | {"num_hidden_layers": 16, "n_routed_experts": 256}
    layout, *_ = find_layouts(model(config), "h100-80gb", 300, max_model_len=32768)
    assert layout.args and "--tensor-parallel-size" not in layout.args


def test_the_search_counts_what_each_card_offloads(model):
    flags = {"max_model_len": 4096, "cpu_offload_gb": 40}
    layout, *_ = find_layouts(model(LLAMA_70B), "l40s", 4, **flags)
    assert layout.cards == 2


def test_a_drafts_headers_say_whether_it_has_a_head(model):
    weights = {}
    for names in (), ("lm_head.weight",):
        draft = model(EAGLE3, draft_vocab_size=None)
        shapes = dict.fromkeys(("fc.weight", *names), (1024, 1024))
        (draft / "model.safetensors").write_bytes(repos.header(shapes))
        weights[bool(names)] = drafted(model, draft).memory.weights
    head = 128256 * 4096 * 2
    assert weights[True].bytes - weights[False].bytes == head
    unknown = drafted(model, model(EAGLE3, draft_vocab_size=None)).memory.weights
    assert unknown.bytes == weights[False].bytes and unknown.high >= weights[True].bytes


def test_a_draft_with_fewer_positions_shortens_the_context(model):
    found = drafted(model, model("llama-tied"), "draft_model")
    assert found.settings["max_model_len"] == 16384
    assert any("shortens the context" in note for note in found.notes)
    with pytest.raises(InputError, match="vocabulary"):
        drafted(model, model("qwen3"), "draft_model")


def test_before_0_35_a_drafts_windows_size_the_cache_groups(model):
    kinds = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 2048}
    draft = model(DFLASH | kinds, num_hidden_layers=2)
    page = 64 * 8 * 256 * 2
    for engine, layers in ("vllm-0.34", 2), ("vllm-0.35", 7):
        assert drafted(model, draft, "dflash", engine=engine).cache.block_bytes == layers * page


def test_a_speculator_stands_for_its_target(hub, model):  # noqa: F811
    shape = {key: repos.CONFIG[key] for key in repos.CONFIG.keys() - {"architectures"}}
    own = SPECULATOR["speculators_config"] | {"verifier": {"name_or_path": "owner/model"}}
    draft = model(SPECULATOR, transformer_layer_config=shape, speculators_config=own)
    named = plan("owner/model", "h200", speculative_config={"model": str(draft)})
    assert plan(draft, "h200") == named
    assert named.cache.block_bytes == 2 * plan("owner/model", "h200").cache.block_bytes


@pytest.mark.parametrize(
    ("config", "variables", "flags", "backend", "block"),
    [
        ("llama", AITER, {}, "rocm_attn", 16),
        ("deepseek-v3", AITER, {}, "rocm_aiter_mla", 64),
        ("deepseek-v3", AITER, {"block_size": 1}, "rocm_aiter_mla", 1),
        ("deepseek-v3", AITER | {"VLLM_ROCM_USE_AITER_MLA": "0"}, {}, "triton_mla", 64),
        ("gpt-oss", AITER, {}, "rocm_aiter_fa", 64),
        ("gpt-oss", AITER | {"VLLM_ROCM_USE_AITER_MHA": "0"}, {}, "rocm_aiter_unified_attn", 64),
        ("llama", AITER, {"kv_offloading_size": 8}, "rocm_aiter_fa", 64),
        ("llama", {}, {"kv_offloading_size": 8}, "rocm_aiter_unified_attn", 64),
    ],
)
def test_aiters_backends_take_their_places(model, config, variables, flags, backend, block):
    found = plan(model(config), "mi300x", environment=variables, **flags)
    assert found.settings["attention_backend"] == backend
    assert found.cache.block_size == block


def test_quick_all_reduce_takes_twice_its_largest_message():
    def context(ranks, **variables):
        environment = {f"VLLM_ROCM_QUICK_REDUCE_{key}": text for key, text in variables.items()}
        found = plan(QWEN3_8B, "mi300x", tensor_parallel_size=ranks, environment=environment)
        return found.memory.context.bytes

    assert context(1, QUANTIZATION="INT4") == context(1)
    assert context(2, QUANTIZATION="INT4") - context(2) == 4 * GiB
    assert context(2, QUANTIZATION="INT4", MAX_SIZE_BYTES_MB="64") - context(2) == 128 * MiB


def test_an_indexer_on_an_mi300x_needs_aiter(model):
    folder = model(RECENT_CONFIGS["deepseek-v3.2"])
    flags = {"tensor_parallel_size": 8, "max_model_len": 131072}
    assert "needs AITER" in plan(folder, "mi300x", environment={}, **flags).problem
    assert plan(folder, "mi300x", environment=AITER, **flags).fits


def test_a_connector_that_shares_the_cache_turns_the_extensible_one_off(run):
    def utilization(flags):
        return run("llama", flags).json["settings"]["gpu_memory_utilization"]

    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    several = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [nixl]},
    }
    assert utilization(connected("OffloadingConnector")) == 1
    assert utilization(f"--kv-transfer-config '{json.dumps(nixl | several)}'") == 0.92
    assert utilization(f"{connected('NixlConnector')} --enable-extensible-kv-cache") == 1


def test_adapters_take_a_slot_in_each_targeted_layer(run):
    def weights(flags):
        return run("mistral", flags).json["memory"]["weights"]["bytes"]

    slots = weights("--enable-lora --max-loras 3 --lora-target-modules o_proj down_proj") - weights(
        ""
    )
    assert slots == 7 * 3 * 16 * (3 * 4096 + 14336) * 2


def test_only_the_named_blocks_are_offloaded(model):
    folder = model("qwen3-moe", quantization_config=FP8)
    whole = plan(folder, "h200").memory.weights.bytes
    kept = plan(folder, "h200", cpu_offload_gb=100, cpu_offload_params=["experts"])
    assert whole - kept.memory.weights.bytes == pytest.approx(6 * 16 * 3 * 2048 * 512, rel=0.001)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 1 << 70) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
USUAL_FIELDS = {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 1, "model": None}
    | dict.fromkeys(("kv_cache_dtype", "attention_backend", "draft_tensor_parallel_size")),
    "kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    | {"kv_connector_extra_config": None},
    "attention_config": dict.fromkeys(("backend", "indexer_kv_dtype", "use_trtllm_attention")),
    "kernel_config": {"moe_backend": None},
    "eplb_config": {"num_redundant_experts": None},
}


@settings(max_examples=150)
@given(
    st.sampled_from([(n, k) for n, each in USUAL_FIELDS.items() for k in each if k != "model"]),
    JSON,
)
def test_any_value_in_a_json_flag_gives_a_plan_or_a_refusal(model, field, value):
    name, key = field
    flags = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
    flags[name] = USUAL_FIELDS[name] | {key: value}
    try:
        found = plan(model("qwen3-next"), "h200", advice=False, **flags)
    except (InputError, UnsupportedError) as error:
        assert len(str(error)) < 600
    else:
        assert found.cache.block_size


def test_a_plain_plan_imports_no_feature():
    script = (
        "import sys; from kvbudget.planning import plan; "
        f"plan({str(QWEN3_8B)!r}, 'h200'); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    for word in b"._speculation", b".drafts", b"._lora", b"._connectors", b"._aiter", b"_formats":
        assert word not in modules


@pytest.mark.parametrize(
    ("card", "flags", "spared"),
    [
        ("h200", "-tp 16", 1 << 29),
        ("h200", "-tp 8 -pp 2", 0),
        ("h200", "-tp 8 -dp 2", 0),
        ("gb200", "-tp 8", 0),
    ],
)
def test_hoppers_share_no_all_reduce_buffer_across_nodes(cli, model, card, flags, spared):
    def non_torch(*more):
        found = cli("plan", model("llama"), "--device", card, *flags.split(), *more, "--json")
        return found.json["memory"]["non_torch"]["bytes"]

    assert non_torch() - non_torch("--nnodes", "2") == spared
