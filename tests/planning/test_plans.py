"""Advice, devices, saved profiles and the command's output."""

import json
import pickle
import subprocess
import sys
from contextlib import nullcontext

import attrs
import pytest

import kvbudget
from kvbudget import GiB, InputError, MiB, UnsupportedError
from kvbudget.models._families import FAMILIES
from kvbudget.models._vision import WRAPPERS
from kvbudget.planning import config_fingerprint, plan
from kvbudget.planning.toolkit import flag
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import MODELLED
from tests.planning.models import LLAMA_8B, LLAMA_70B, QWEN3_8B, QWEN3_32B


def test_one_block_is_never_handed_out(model):
    found = plan(
        model(LLAMA_8B), "h200", kv_cache_memory_bytes="4GiB", max_model_len="32K", block_size=16
    )
    assert (found.fits, found.cache.max_concurrency) == (False, 1.0)
    assert found.shortfall_bytes == found.cache.block_bytes
    assert found.advice[0].args == ("--max-model-len", "32752")


def test_an_extensible_cache_is_mapped_in_whole_granules(model):
    found = plan(model(LLAMA_8B), "l40s")
    assert found.cache.num_blocks == found.memory.kv_cache.bytes // found.cache.block_bytes // 8 * 8


def test_by_default_vllm_0_35_takes_what_neighbours_leave():
    card = kvbudget.open_device("fake:h100-80gb")

    def caches():
        shares = (None, 0.5)
        return [
            plan(QWEN3_8B, card, gpu_memory_utilization=s).memory.kv_cache.bytes for s in shares
        ]

    alone, free = caches(), card.mem_get_info()[0]
    card.neighbour().malloc(10 * GiB)
    assert caches() == [alone[0] - (free - card.mem_get_info()[0]), alone[1]]
    with kvbudget.use_device(card, names=["cuda:0"]):
        context = plan(QWEN3_8B, "cuda:0").memory.context
    assert context.basis == "estimated" and context.bytes > 10 * GiB


def test_each_advised_setting_is_the_smallest_change():
    flags = {"engine": "vllm-0.33", "max_model_len": 32768, "gpu_memory_utilization": 0.9}
    advice = {each.args[0]: each.args[-1] for each in plan(QWEN3_8B, "rtx-4090", **flags).advice}
    lower = {"gpu_memory_utilization": float(advice["--gpu-memory-utilization"]) - 0.01}
    longer = {"max_model_len": int(advice["--max-model-len"]) + 1}
    assert not plan(QWEN3_8B, "rtx-4090", **flags | lower).fits
    assert not plan(QWEN3_8B, "rtx-4090", **flags | longer).fits
    assert (advice["--kv-cache-dtype"], advice["--tensor-parallel-size"]) == ("fp8", "2")


def test_when_the_weights_do_not_fit_only_more_cards_help(model):
    found = plan(model(LLAMA_70B), "l40s", max_model_len=8192)
    assert found.memory.kv_cache.bytes < -80 * GiB
    assert "No context length" in found.problem
    assert [advice.args for advice in found.advice] == [("--tensor-parallel-size", "4")]


def test_fewer_cards_are_offered_where_a_shorter_context_would_do(model):
    full, shorter = plan(model(LLAMA_70B), "h100-80gb").advice[-2:]
    assert full.args == ("--tensor-parallel-size", "4")
    assert shorter.args[:3] == ("--tensor-parallel-size", "2", "--max-model-len")


@pytest.mark.parametrize(
    ("name", "device", "served"),
    [
        ("llama", "a100-40gb", True),
        ("llama", "t4", False),
        ("deepseek-v3", "a100-40gb", False),
        ("deepseek-v3", "l40s", True),
        ("gpt-oss", "a100-40gb", False),
        ("phi3", "a100-40gb", False),
    ],
)
def test_an_fp8_cache_is_advised_only_where_a_kernel_reads_it(model, name, device, served):
    roomy = plan(model(name), device, kv_cache_memory_bytes=GiB, advice=False).cache
    tight = {"kv_cache_memory_bytes": roomy.blocks_per_request * roomy.block_bytes}
    advised = [each.args[0] for each in plan(model(name), device, **tight).advice]
    assert ("--kv-cache-dtype" in advised) == served
    with nullcontext() if served else pytest.raises(InputError, match="pass --kv-cache-dtype"):
        plan(model(name), device, kv_cache_dtype="fp8", advice=False)


def test_a_latent_kernel_sets_the_block_size(model):
    def block(backend, card):
        found = plan(model("deepseek-v3"), card, engine="vllm-0.33", attention_backend=backend)
        return found.cache.block_size

    backends = ("TRITON_MLA", "FLASHINFER_MLA", "FLASHMLA", "CUTLASS_MLA")
    assert list(map(block, backends, ("b200", "b200", "h200", "b200"))) == [16, 32, 64, 128]


def test_a_stage_without_attention_earns_a_warning_under_0_33(model):
    def warnings(engine):
        folder = model("nemotron-h-late-attention")
        return plan(folder, "h200", engine=engine, pipeline_parallel_size=3).warnings

    assert "no attention layer" in warnings("vllm-0.33")[0]
    assert warnings("vllm-0.35") == ()


def test_graphs_that_overrun_the_headroom_on_ascend_earn_a_warning():
    found = plan(QWEN3_8B, "ascend-910b-32gb", gpu_memory_utilization=0.97)
    assert found.marginal and found.memory.headroom.bytes < 0
    assert "reserves nothing for graphs" in found.warnings[0]


def test_changes_are_combined_when_no_single_one_is_enough():
    found = plan(QWEN3_8B, "18GiB", engine="vllm-0.35", max_model_len=16384)
    combined = [each.args for each in found.advice if "--kv-cache-dtype" in each.args]
    assert len(combined) == 1 and len(combined[0]) > 2


def test_stages_follow_vllms_partition_variable(monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "10,26")
    assert [s.layers for s in plan(QWEN3_8B, "l4", pipeline_parallel_size=2).stages] == [10, 26]
    with pytest.raises(InputError, match="VLLM_PP_LAYER_PARTITION"):
        plan(QWEN3_8B, "l4", pipeline_parallel_size=3)


def test_what_a_card_or_engine_lacks_is_refused(model):
    assert plan(QWEN3_8B, "t4", advice=False).settings["dtype"] == "float16"
    with pytest.raises(InputError, match="no bfloat16"):
        plan(QWEN3_8B, "t4", dtype="bfloat16")
    with pytest.raises(UnsupportedError, match="Mamba-2"):
        plan(model("nemotron-h"), "ascend-910b-64gb")


@pytest.fixture
def saved(tmp_path):
    card = kvbudget.open_device("fake:24GiB")
    baseline = kvbudget.snapshot(card)
    card.allocate(16 * GiB)
    config = json.loads((QWEN3_8B / "config.json").read_text())
    kvbudget.profile(
        card,
        lambda: (card.malloc(256 * MiB), card.release(card.allocate(2 * GiB))),
        baseline=baseline,
        labels={"model": config_fingerprint(config), "max_num_seqs": "8"},
    ).save(tmp_path / "profile.json")
    return tmp_path / "profile.json"


def test_a_saved_profile_replaces_the_estimates_on_any_card(cli, saved):
    flags = ("--device", "80GiB", "--engine", "vllm-0.33", "--gpu-memory-utilization", 0.5)
    flags += ("--profile", saved, "--max-num-seqs", 8, "--enforce-eager", "--json")
    memory = cli("plan", QWEN3_8B, *flags).json["memory"]
    expected = {"weights": 16, "activations": 2, "non_torch": 0.25, "kv_cache": 21.75}
    for name, gib in expected.items():
        nbytes = gib * GiB
        assert memory[name] == {"bytes": nbytes, "low": nbytes, "high": nbytes, "basis": "measured"}


def test_a_profile_of_something_else_is_refused(cli, saved):
    flags = ("--device", "h200", "--profile", saved)
    assert "plan with --max-num-seqs 8" in cli("plan", QWEN3_8B, *flags).err
    assert "--tensor-parallel-size 1" in cli("plan", QWEN3_8B, *flags, "-tp", 2).err
    assert "another model" in cli("plan", QWEN3_32B, *flags, "--max-num-seqs", 8).err


def test_a_profile_from_another_card_earns_a_warning(saved):
    measured = kvbudget.Profile.load(saved)
    measured = attrs.evolve(measured, labels={**measured.labels, "device": "H200"})
    same, other = (
        plan(QWEN3_8B, card, profile=measured, max_num_seqs=8) for card in ("h200", "b200")
    )
    assert same.warnings == () and "another card, H200" in other.warnings[0]


def test_several_devices_are_compared(cli):
    flags = ("plan", QWEN3_8B, "--device", "l4,fake:80GiB,context=1GiB", "--device", "h200")
    plans = cli(*flags, "--json").json["plans"]
    assert [each["fits"] for each in plans] == [False, True, True]
    assert plans[1]["memory"]["context"]["bytes"] == GiB
    table = cli(*flags)
    assert table.code == 0
    assert f"{plans[2]['cache']['kv_tokens']:,}" in table.out


def test_the_terminal_shows_a_coloured_bar_and_each_figures_basis(cli, monkeypatch):
    rows = cli("plan", QWEN3_8B, "--device", "h100-80gb").out.splitlines()
    assert rows[2].count("W") == round(72 * 15.26 / 79.19)
    assert rows[5].split() == ["W", "weights", "15.27", "exact"]
    assert rows[6].split()[3] == "estimated"
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[34;44mW" in cli("plan", QWEN3_8B, "--device", "h100-80gb").out


def test_a_plan_pickles():
    found = plan(QWEN3_8B, "l4")
    assert pickle.loads(pickle.dumps(found)) == found


def test_a_local_plan_imports_nothing_heavy():
    script = (
        "import sys; from kvbudget.planning import plan; plan(sys.argv[1], 'l4'); "
        "assert not {'torch', 'numpy', 'huggingface_hub', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, QWEN3_8B], check=True)


def test_the_docs_list_every_family_and_setting():
    docs = QWEN3_8B.parents[2] / "docs"
    models, usage = ((docs / f"{page}.md").read_text() for page in ("planning-models", "vllm"))
    assert [name for name in (*FAMILIES, *WRAPPERS) if f"`{name}`" not in models] == []
    typed = attrs.fields_dict(Settings).keys() - {"dropped_flags"}
    assert [name for name in typed if f"`{flag(name)}" not in usage] == []
    assert [name for name in MODELLED if f"`{name}" not in usage] == []
