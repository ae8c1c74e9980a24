"""`kvbudget profile`, on the fake."""

import gc
import json
import os
import subprocess
import sys

import pytest

import kvbudget
from kvbudget import GiB, MiB, Profile
from kvbudget.profiling import profile_function, profile_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DENSE = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
EXPERTS = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
EXPERTS |= {"num_local_experts": 8, "num_experts_per_tok": 2}
TINY = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
L4 = "--device", "fake:l4"


@pytest.fixture(autouse=True)
def quick_collections():
    """Each reading collects garbage, which is slow among torch's and transformers' objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def model(tmp_path):
    def write(name="model", **changes):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(DENSE | changes))
        return tmp_path / name

    return write


def sizes(result):
    return {name: figure["bytes"] for name, figure in result.json["memory"].items()}


def check_weights_against_plan(cli, name, device):
    measured = cli("profile", name, "--device", device, "--json")
    planned = cli("plan", name, "--device", device, "--json")
    assert measured.code == planned.code == 0
    assert sizes(measured)["weights"] == pytest.approx(sizes(planned)["weights"], rel=0.01)
    assert measured.json["cache"]["block_bytes"] == planned.json["cache"]["block_bytes"]


@pytest.mark.parametrize("device", ["fake:l4", "fake:ascend-910b-64gb"])
@pytest.mark.parametrize("changes", [{}, EXPERTS], ids=["dense", "experts"])
def test_weights_agree_with_the_plan(cli, model, changes, device):
    check_weights_against_plan(cli, model(**changes), device)


@pytest.mark.parametrize("name", ["meta-llama--Meta-Llama-3.1-70B", "Qwen--Qwen3-30B-A3B"])
def test_weights_of_large_real_configs_agree_with_the_plan(cli, shared, name):
    check_weights_against_plan(cli, shared / "data" / "models" / name, "fake:256GiB")


@pytest.mark.hub
def test_a_hub_model_is_loaded_and_agrees_with_the_plan(cli):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    planned = cli("plan", name, *L4, "--json")
    if planned.code == 2:
        pytest.skip(planned.err)
    loaded = cli("profile", name, *L4, "--load-format", "safetensors", "--json")
    # The plan's weights also have vLLM's buffers, which in so small a model are over 1%.
    [stage] = planned.json["stages"]
    assert sizes(loaded)["weights"] == pytest.approx(stage["parameter_bytes"], rel=0.001)


def test_the_figures_add_up_and_the_blocks_fill_the_budget(cli, model):
    result = cli("profile", model(), *L4, "--gpu-memory-utilization", "0.5", "--json")
    memory, cache = sizes(result), result.json["cache"]
    total, requested = memory.pop("total"), memory.pop("requested")
    assert sum(memory.values()) == requested == pytest.approx(total / 2, abs=1)
    assert cache["num_blocks"] == memory["kv_cache"] // cache["block_bytes"]
    assert "loading dummy weights" in result.err
    shown = cli("profile", model(), *L4, "--gpu-memory-utilization", "0.5")
    assert f"{cache['num_blocks']:,} blocks of {cache['block_size']} tokens" in shown.out


def test_activations_follow_the_batch_whether_or_not_requests_divide_it(cli, model):
    def activations(tokens, requests):
        batch = "--max-num-batched-tokens", tokens, "--max-num-seqs", requests
        return sizes(cli("profile", model(), *L4, *batch, "--json"))["activations"]

    for requests in 3, 100:
        assert activations(8192, requests) == pytest.approx(activations(8192, 1), rel=0.02)
    assert activations(4097, 1) == pytest.approx(activations(4096, 1), rel=0.02)
    assert activations(8192, 1) == pytest.approx(2 * activations(4096, 1), rel=0.05)


def test_a_checkpoint_takes_what_dummy_weights_take(cli, model):
    folder = model(**TINY, tie_word_embeddings=True)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    real, dummy = (
        cli("profile", folder / "config.json", *L4, "--load-format", kind, "--json")
        for kind in ("safetensors", "dummy")
    )
    assert sizes(real)["weights"] == sizes(dummy)["weights"] > 0
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused = cli("profile", folder, *L4, "--load-format", "safetensors")
    assert refused.code == 2 and "could not load the weights" in refused.err


def test_plan_reads_a_saved_profile_only_for_the_same_model_and_batch(cli, model, tmp_path):
    file = tmp_path / "saved.json"
    measured = cli("profile", model(), *L4, "--save", file, "--json")
    planned = cli("plan", model(), *L4, "--profile", file, "--json")
    for name in "weights", "activations", "non_torch":
        assert sizes(planned)[name] == sizes(measured)[name]
    assert "from a fake device" in planned.err and "tower" not in planned.err
    for other in [
        [model("other", num_hidden_layers=3)],
        [model("fewer heads", num_key_value_heads=4)],
        [model(), "--quantization", "fp8"],
        [model(), "--max-num-batched-tokens", 4096],
        [model(), "--max-num-seqs", 7],
        [model(), "--dtype", "float16"],
        [model(), "--tensor-parallel-size", 2],
    ]:
        refused = cli("plan", *other, *L4, "--profile", file)
        assert refused.code == 2 and "the profile was measured" in refused.err


@pytest.mark.parametrize(
    ("device", "flags", "problem"),
    [
        ("fake:1GiB", [], "out of memory"),
        ("fake:4GiB", ["--gpu-memory-utilization", "0.25"], "Nothing is left"),
        ("fake:4GiB", ["--hf-overrides", '{"max_position_embeddings": 1000000}'], "the longest"),
    ],
)
def test_not_fitting_is_a_result(cli, model, device, flags, problem):
    result = cli("profile", model(), "--device", device, *flags, "--json")
    assert (result.code, result.json["fits"]) == (1, False)
    assert problem in result.json["problem"]
    assert problem in " ".join(cli("profile", model(), "--device", device, *flags).out.split())


def test_a_model_that_only_transformers_knows_gets_a_budget_without_blocks(cli, model):
    folder = model(model_type="mamba", architectures=["MambaForCausalLM"], **TINY)
    result = cli("profile", folder, *L4, "--max-num-batched-tokens", 512, "--json")
    assert (result.code, result.json["cache"]) == (0, None)
    assert sizes(result)["kv_cache"] > 19 * GiB and "blocks are not counted" in result.err


def test_a_limit_on_images_is_refused_only_if_it_would_drop_the_tower(cli, shared):
    folder = shared / "data" / "models" / "Qwen--Qwen3-VL-2B-Instruct"
    flags = "--device", "fake:h100-80gb", "--limit-mm-per-prompt"
    assert cli("profile", folder, *flags, '{"video": 0}').code == 0
    refused = cli("profile", folder, *flags, '{"image": 0, "video": 0}')
    assert refused.code == 2 and "leave out the vision tower" in refused.err


def test_plan_knows_that_a_profile_holds_a_tower_and_did_not_run_it(cli, shared, tmp_path):
    flags = shared / "data" / "models" / "Qwen--Qwen3-VL-2B-Instruct", "--device", "fake:h100-80gb"
    file = tmp_path / "saved.json"
    cli("profile", *flags, "--save", file)
    assert "vision tower's activations" in cli("plan", *flags, "--profile", file).err
    refused = cli("plan", *flags, "--profile", file, "--language-model-only")
    assert refused.code == 2 and "include a vision tower" in refused.err


def test_a_mistyped_flag_gets_this_commands_own(cli, model):
    assert "did you mean --save?" in cli("profile", model(), *L4, "--sav", "file").err


def test_a_repositorys_own_code_and_kernels_are_left_alone(cli, model):
    own = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "attn_implementation": "some/kernel"}
    (model() / "own.py").write_text("raise SystemExit('it ran')")
    assert cli("profile", model(**own), *L4).code == 0
    refused = cli("profile", model(**own, model_type="own"), *L4)
    assert refused.code == 2 and "own code is never run" in refused.err


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({}, ["-tp", "2"], "--tensor-parallel-size cannot be profiled"),
        ({}, ["--gpu-memory-utilization", "90"], "--gpu-memory-utilization"),
        ({}, ["--save", "missing/saved.json"], "folder that exists"),
        ({"architectures": ["LlamaForSequenceClassification"]}, [], "not a causal language model"),
        ({}, ["extra"], "name one model"),
        ({}, ["--device", "fake:nonesuch"], "unknown card"),
        ({"quantization_config": {"quant_method": "fp8"}}, [], "quantized"),
        ({"model_type": "mamba", "num_hidden_layers": 10**8}, [], "4,096"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_loading(cli, model, changes, flags, cause):
    result = cli("profile", model(**changes), *L4, *flags)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


WORKLOADS = """
import torch, kvbudget

MiB = 1 << 20
table = torch.empty(16 * MiB, device="cuda")

def spike():
    print("running")
    torch.empty(256 * MiB, device="cuda")

def load(device):
    weights = torch.empty(128 * MiB, device=device)
    return lambda: (weights * 2, kvbudget.open_device().malloc(32 * MiB))

def broken():
    return {}["key"]

def branches():
    assert torch.randn(16 * MiB, device="cuda").sum() > 0

async def served():
    spike()

class Runner:
    def __init__(self, size=128 * MiB, *, device="cpu"):
        self.weights = torch.empty(size, device=device)

    def __call__(self):
        return self.weights * 2

def reloads():
    global table
    del table
    table = torch.empty(16 * MiB, device="cuda")
    __import__("own_workloads")

def noisy():
    import argparse, ctypes, os
    argparse.ArgumentParser().parse_args()
    os.system("echo child")
    ctypes.CDLL(None).puts(b"library")
    os.chdir("..")

def too_large_in_a_thread():
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool:
        pool.submit(too_large)

def too_large():
    torch.empty(1 << 40, device="cuda")
"""


@pytest.fixture
def workloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_workloads.py").write_text(WORKLOADS)
    yield
    sys.modules.pop("own_workloads", None)


@pytest.mark.parametrize("source", ["own_workloads", "own_workloads.py"])
def test_a_function_is_the_batch_and_its_modules_tensors_are_weights(cli, workloads, source):
    result = cli("profile", f"{source}:spike", *L4, "--json", "--save", "saved.json")
    assert (sizes(result)["weights"], sizes(result)["activations"]) == (64 * MiB, GiB)
    assert Profile.load("saved.json").transient_bytes == GiB


def test_a_function_that_returns_a_function_is_a_loader(cli, workloads):
    memory = sizes(cli("profile", "own_workloads:load", *L4, "--json"))
    expected = {"weights": 576 * MiB, "activations": 512 * MiB, "non_torch": 32 * MiB}
    assert {name: memory[name] for name in expected} == expected


def test_a_callable_object_is_a_batch_and_the_device_is_passed_by_name(cli, workloads):
    memory = sizes(cli("profile", "own_workloads:Runner", *L4, "--json"))
    assert (memory["weights"], memory["activations"]) == (576 * MiB, 512 * MiB)


def test_a_files_tensors_are_held_once(cli, workloads):
    memory = sizes(cli("profile", "own_workloads.py:reloads", *L4, "--json"))
    assert (memory["weights"], memory["activations"]) == (64 * MiB, 0)


@pytest.mark.parametrize(
    ("place", "remark"), [("'cpu'", "took no memory on cuda:0"), ("device", "loaded no weights")]
)
def test_a_function_that_measures_too_little_is_remarked_on(
    cli, workloads, tmp_path, place, remark
):
    code = f"import torch\ndef load(device): return torch.nn.Linear(8, 8, device={place})"
    (tmp_path / "own_workloads.py").write_text(code)
    result = cli("profile", "own_workloads.py:load", *L4)
    assert result.code == 0 and remark in result.err


def test_a_script_disturbs_neither_the_json_nor_the_saved_file(workloads, tmp_path):
    command = [sys.executable, "-m", "kvbudget", "profile", "own_workloads.py:noisy", *L4]
    result = subprocess.run(
        [*command, "--json", "--save", "saved.json"], capture_output=True, text=True, check=True
    )
    assert json.loads(result.stdout)["fits"] and (tmp_path / "saved.json").exists()
    assert "child" in result.stderr and "library" in result.stderr


def test_a_run_that_saves_nothing_says_so(cli, workloads):
    result = cli("profile", "own_workloads:too_large", *L4, "--save", "saved.json")
    assert result.code == 1 and "saved.json was not written" in result.err


def test_running_out_in_another_thread_is_not_a_fit(cli, workloads):
    result = cli("profile", "own_workloads:too_large_in_a_thread", *L4, "--json")
    assert result.code == 1 and "another thread" in result.json["problem"]


def test_a_file_that_is_not_a_profile_is_refused_before_the_run(cli, workloads, tmp_path):
    result = cli("profile", "own_workloads:spike", *L4, "--save", "own_workloads.py")
    assert result.code == 2 and "left alone" in result.err and "running" not in result.err
    assert (tmp_path / "own_workloads.py").read_text() == WORKLOADS


def test_python_gets_what_the_command_prints_and_the_device_back(cli, model):
    device, steps = kvbudget.open_device("fake:l4"), []
    for _ in range(2):
        report = profile_model(
            model(), device, max_num_seqs=4, on_progress=lambda *step: steps.append(step)
        )
        assert kvbudget.snapshot(device).allocated_bytes < 64 * MiB
    printed = cli("profile", model(), *L4, "--max-num-seqs", 4, "--json")
    assert profile_model(model(), "fake:l4", max_num_seqs=4).to_dict() == printed.json
    assert report.cache.num_blocks == report.budget.blocks(report.cache.block_bytes)
    assert steps[-1][1] == steps[-1][2] == pytest.approx(report.profile.weights_bytes, rel=0.01)


def test_python_can_pass_the_function_itself_with_its_weights_already_loaded():
    device = kvbudget.open_device("fake:24GiB")
    device.allocate(4 * GiB)
    report = profile_function(
        lambda: device.release(device.allocate(GiB)), device, gpu_memory_utilization=0.5
    )
    assert (report.fits, report.budget.available_bytes) == (True, 7 * GiB)
    with pytest.raises(kvbudget.InputError, match="MODULE:FUNCTION"):
        profile_function("a model", device)


def test_a_file_that_cannot_be_replaced_is_refused_before_the_run(cli, workloads, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not stop root.
    result = cli("profile", "own_workloads:spike", *L4, "--save", "saved.json")
    assert result.code == 2 and "running" not in result.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["own_workloads:broken"], "own_workloads.py:16 (KeyError: 'key')"),
        (["own_workloads:branches"], "own_workloads.py:19: a branch on a tensor"),
        (["own_workloads:served"], "so it did not run"),
        (["own_workloads:absent"], "no function named absent"),
        (["absent:run"], "No module named 'absent'"),
        (["own_workloads:spike", "--max-num-seqs", "4"], "no effect on your own function"),
    ],
)
def test_a_failing_function_is_reported_in_one_line(cli, workloads, words, cause):
    result = cli("profile", *words, *L4)
    assert (result.code, result.err.count("\n")) == (2, 1) and cause in result.err
