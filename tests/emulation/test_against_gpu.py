"""The emulation against what an H100 80GB allocated for the same code, under torch 2.11."""

import json
from pathlib import Path

import pytest

import kvbudget
from kvbudget import KiB

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.emulation.cases import CASES, measure  # noqa: E402
from tests.emulation.record import READINGS  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:kvbudget", "ignore::FutureWarning")

SOURCE, *LINES = map(json.loads, READINGS.read_text().splitlines())
RECORDED = {line["case"]: line for line in LINES}
MODELS = "app_", "llama_", "moe_", "gpt2_", "gemma_"
# cuSOLVER's and cuDNN's workspaces, which are left out or only estimated.
UNDERCOUNTED = "inverse", "singular_values", "recurrent", "decode_attention", "convolution_backward"
CARD = "fake:h100-80gb,tie_break=address"


def require_the_recorded_transformers():
    if transformers.__version__.split(".")[:2] != SOURCE["transformers"].split(".")[:2]:
        pytest.skip(f"models were recorded with transformers {SOURCE['transformers']}")


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setenv("TORCH_CUBLASLT_UNIFIED_WORKSPACE", "0")  # The default of torch 2.11.
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)

    def run(name):
        if name.startswith(MODELS):
            require_the_recorded_transformers()
        with kvbudget.open_device(CARD).torch_device():
            return measure(CASES[name])

    return run


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNDERCOUNTED])
def test_memory_is_what_the_gpu_took(emulated, name):
    ours, real = emulated(name), RECORDED[name]
    for reading in "peak", "kept":
        assert ours[reading] == pytest.approx(real[reading], rel=0.02, abs=128 * KiB)
    if "reserved" in real:  # Which of two equal blocks is reused hangs on the driver's addresses.
        assert ours["reserved"] == pytest.approx(real["reserved"], rel=0.25)


@pytest.mark.parametrize("name", UNDERCOUNTED)
def test_the_listed_exceptions_still_take_less_than_on_the_gpu(emulated, name):
    assert emulated(name)["peak"] < 0.98 * RECORDED[name]["peak"]


def test_profile_gives_the_weights_and_activations_that_it_gave_on_the_gpu(cli):
    require_the_recorded_transformers()
    model = Path(__file__).parents[2] / "examples" / "models" / "qwen3-8b"
    memory = cli("profile", model, "--device", CARD, "--json").json["memory"]
    assert (memory["weights"]["bytes"], memory["activations"]["bytes"]) == (16383587328, 967647232)
