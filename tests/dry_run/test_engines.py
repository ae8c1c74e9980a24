"""Real engines, each in the environment that `--engine` builds: `nox -s dry_run_all`."""

import json
import pickle
import select
import socket
from pathlib import Path

import pytest

from kvbudget import GiB, InputError, MiB, Profile, UnsupportedError
from kvbudget.planning import dry_run, plan
from kvbudget.planning.emulated import Session
from kvbudget.testing import MemoryGuardError, memory_guard
from tests.planning.models import CONFIGS, FP8, GEMMA3_27B, LLAMA_8B, QWEN3_8B, RECENT_CONFIGS

pytestmark = [pytest.mark.dry_run, pytest.mark.timeout(3600)]

ASCEND, NEWEST = "vllm-ascend-0.35.0rc1", "vllm-0.36.0"
EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = CONFIGS["qwen3"] | {"num_hidden_layers": 2}
SHORT = ["--max-model-len", "2048", "--max-num-seqs", "16"]


@pytest.fixture(scope="module")
def session():
    with Session() as kept:
        yield kept


def has_assumed(result, words):
    return any(words in each.text for each in result.assumptions)


def test_ascend_refuses_gemma_at_full_length(cli, model):
    flags = ["--device", "ascend-910b-64gb", "--engine", ASCEND, "-tp", "2", "--enforce-eager"]
    folder = model(GEMMA3_27B, max_position_embeddings=131072)
    result = cli("dry-run", folder, *flags, "--json")
    assert result.code == 1, result.err
    assert result.json["phase"] == "cache"
    assert "KV cache is needed" in result.json["problem"]


def test_ascend_has_the_segments_that_it_asks_for(model, tmp_path):
    """It sets the variable as it reads its config, for the workers that it then spawns."""
    path = tmp_path / "history.pickle"
    dry_run(model(SMALL), "910b3", engine=ASCEND, args=[*SHORT, "--enforce-eager"], snapshot=path)
    assert {each["is_expandable"] for each in pickle.loads(path.read_bytes())["segments"]} == {True}


@pytest.mark.parametrize("flags", ["", "-tp 2 --enforce-eager"])
def test_ascend_runs_as_its_build_for_the_card(model, flags):
    """On a 310P it keeps half of what is left for its kernels' workspaces."""
    args = [*SHORT, "--dtype", "float16", *flags.split()]
    result = dry_run(model(SMALL), "ascend-310p", engine=ASCEND, args=args)
    assert result.fits
    assert result.memory.kv_cache.bytes < result.memory.total.bytes / 2
    assert has_assumed(result, "as if for 310P")


def test_ascend_spreads_experts_by_its_own_exchange(model):
    args = [
        *SHORT,
        "--enforce-eager",
        "-tp",
        "2",
        "-dp",
        "2",
        "-ep",
        "--max-num-batched-tokens=16384",
    ]
    result = dry_run(
        model("qwen3-moe", num_hidden_layers=3, num_experts=128), "910c", engine=ASCEND, args=args
    )
    assert result.fits
    assert has_assumed(result, "spread evenly") and not has_assumed(result, "FlashInfer")


def test_ascend_graph_capture_is_guarded(model, monkeypatch):
    """Two guards watch one start: the first allows what it takes, and the second less."""
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES))
    args = [*SHORT, "--worker-cls", "guarded_worker.Worker"]
    with (
        memory_guard(64 * MiB, section="capture") as allowed,
        pytest.raises(MemoryGuardError, match="section 'capture' used"),
        memory_guard(MiB, section="capture"),
    ):
        result = dry_run(model(SMALL), "910b3", engine=ASCEND, args=args, all_graphs=True)
    assert result.fits
    assert MiB < allowed.used_bytes <= result.memory.graphs.bytes


@pytest.mark.parametrize("engine", ["vllm-0.19.0", "vllm-0.32.0", NEWEST])
def test_llama_starts_from_one_command(cli, model, engine):
    flags = ["--device", "h100-80gb", "--engine", engine, "--max-model-len", "8192"]
    result = cli("dry-run", model(LLAMA_8B), *flags, "--json")
    assert result.code == 0, result.err
    assert result.json["engine"] == engine
    assert result.json["memory"]["weights"]["bytes"] / GiB == pytest.approx(14.98, abs=0.03)
    assert "FlashAttentionBackend" in result.json["backends"]
    assert result.json["warnings"] == []


def start(session, folder, *args, **options):
    return dry_run(folder, "h100-80gb", engine=NEWEST, args=args, session=session, **options)


def test_plan_takes_the_saved_profile(session, tmp_path):
    files = {"save": tmp_path / "profile.json", "snapshot": tmp_path / "history.pickle"}
    started = start(session, QWEN3_8B, *SHORT, **files)
    planned = plan(
        QWEN3_8B,
        "h100-80gb",
        max_model_len=2048,
        max_num_seqs=16,
        profile=Profile.load(files["save"]),
    )
    assert planned.memory.weights.bytes == started.memory.weights.bytes
    assert abs(planned.memory.kv_cache.bytes - started.memory.kv_cache.bytes) < GiB / 2
    history = pickle.loads(files["snapshot"].read_bytes())
    assert sum(each["total_size"] for each in history["segments"]) >= started.memory.weights.bytes


def test_kernels_that_need_a_servers_compiler_are_chosen(session, model):
    folder = model(SMALL, quantization_config=FP8 | {"activation_scheme": "dynamic"})
    result = start(session, folder, *SHORT, "--enforce-eager")
    assert any("DeepGemm" in each for each in result.backends), result.backends
    assert result.warnings == ()


def test_kernels_that_the_engine_turns_off_are_reported(model, tmp_path):
    (rules := tmp_path / "rules.py").write_text("import os\nos.environ['CUDA_HOME'] = '/absent'\n")
    folder = model(SMALL, quantization_config=FP8 | {"activation_scheme": "dynamic"})
    result = start(None, folder, *SHORT, "--enforce-eager", rules=[rules])
    assert not any("DeepGemm" in each for each in result.backends)
    assert any(each.startswith("DeepGEMM (") for each in result.warnings)


def test_sparse_attention_starts_on_desktop_blackwell(model):
    args = [*SHORT, "-tp", "8", "--kv-cache-dtype", "fp8", "--enforce-eager"]
    result = dry_run(model(RECENT_CONFIGS["glm-5"]), "rtx-pro-6000", engine=NEWEST, args=args)
    assert result.fits
    assert "FlashInferMLASparseSM120Backend" in result.backends


def test_a_wheel_without_deep_gemm_gives_no_false_refusal(model):
    args = [*SHORT, "--enforce-eager"]
    with pytest.raises(UnsupportedError, match=r"lacks a library.*DeepGEMM"):
        dry_run(model(RECENT_CONFIGS["deepseek-v3.2"]), "h200", engine="vllm-0.19.0", args=args)
    folder = model(SMALL, quantization_config=FP8 | {"activation_scheme": "dynamic"})
    result = dry_run(folder, "h200", engine="vllm-0.19.0", args=args)
    assert any(each.startswith("DeepGEMM (") for each in result.warnings)


@pytest.mark.parametrize(("card", "linked"), [("gb200", True), ("b200", False)])
def test_only_a_rack_exchanges_tokens_over_nvlink_between_nodes(cli, model, card, linked):
    args = [*SHORT, "--enforce-eager", "-dp", "8", "--data-parallel-size-local", "4", "-ep"]
    started = dry_run(model("qwen3-moe"), card, engine=NEWEST, args=args)
    planned = cli("plan", model("qwen3-moe"), "--device", card, *args, "--json").json
    assert has_assumed(started, "exchange between experts") == linked
    assert any("over NVLink" in each for each in planned["notes"]) == linked


def test_hoppers_on_two_nodes_share_no_all_reduce_buffer(session, model):
    alone = start(session, model(SMALL), *SHORT, "-tp", "16")
    spread = start(session, model(SMALL), *SHORT, "-tp", "16", "--nnodes", "2")
    assert has_assumed(alone, "all-reduce buffers") and has_assumed(alone, "give --nnodes")
    assert not has_assumed(spread, "all-reduce buffers") and not has_assumed(spread, "--nnodes")


def test_a_head_beside_a_tied_embedding_widens_the_weights(session, model):
    folder, shape = model(SMALL), [SMALL["vocab_size"], SMALL["hidden_size"]]
    nbytes = 2 * shape[0] * shape[1]
    tensor = {"dtype": "BF16", "shape": shape, "data_offsets": [0, nbytes]}
    header = json.dumps({"lm_head.weight": tensor}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    weights = start(session, folder, *SHORT, "--enforce-eager").memory.weights
    assert weights.high - weights.bytes == nbytes


def test_each_pipeline_stage_runs(session, model):
    result = start(session, model(SMALL, num_hidden_layers=5), *SHORT, "-pp", "2", "-tp", "2")
    assert result.cards == 4
    assert sorted(each.layers for each in result.stages) == [2, 3]


def test_refusals_come_with_their_phase(session, model):
    uneven = start(session, model(SMALL), "-tp", "3")
    assert (uneven.fits, uneven.phase) == (False, "config")
    assert "divisible" in uneven.problem
    large = start(session, model(LLAMA_8B, intermediate_size=1 << 20))
    assert (large.fits, large.phase) == (False, "weights")
    assert "out of memory" in large.problem
    with pytest.raises(InputError, match="--max-modle-len"):
        start(session, model(SMALL), "--max-modle-len", "5")


def test_a_models_code_runs_only_with_our_own_option(session, model):
    classes = {"AutoConfig": "own.OwnConfig"}
    folder = model(SMALL, model_type="own", auto_map=classes)
    (folder / "own.py").write_text(
        "from transformers import Qwen3Config\nprint('its code ran')\n"
        "class OwnConfig(Qwen3Config):\n    model_type = 'own'\n"
    )
    lines, args = [], [*SHORT, "--enforce-eager", "--trust-remote-code"]
    with pytest.raises(InputError, match="--run-model-code"):
        start(session, folder, *args, log=lines.append)
    assert "its code ran" not in "".join(lines)
    assert start(session, folder, *args, log=lines.append, run_model_code=True).fits
    assert "its code ran" in "".join(lines)


def test_a_connector_dials_no_peer(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    connector = {"kv_connector": "Dialler", "kv_connector_module_path": "dialler"}
    flag = "--kv-transfer-config", json.dumps(connector | {"kv_role": "kv_both"})
    with socket.create_server(("127.0.0.1", 0)) as peer:
        (tmp_path / "dialler.py").write_text(
            "import socket\n"
            "from vllm.distributed.kv_transfer.kv_connector.v1 import base\n"
            "class Dialler(base.KVConnectorBase_V1):\n"
            "    def __init__(self, vllm_config, role, kv_cache_config=None):\n"
            f"        socket.create_connection({peer.getsockname()})\n"
        )
        result = start(None, model(SMALL), *SHORT, "--enforce-eager", *flag)
        assert select.select([peer], [], [], 0)[0] == []
    assert result.fits, result.problem
    assert has_assumed(result, "Dialler was not started")


def test_the_example_worker_starts(model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES))
    result = start(None, model(SMALL), *SHORT, "--worker-cls", "vllm_worker.Worker")
    assert result.fits
    assert result.memory.weights.bytes == 2 * GiB
