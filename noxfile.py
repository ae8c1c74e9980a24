"""Test environments. Plain `nox` runs what CI runs; `nox --list` shows the rest."""

import nox

nox.needs_version = ">=2026.12.24"
nox.options.sessions = ["lint", "tests", "ascend", "dry_run"]
nox.options.parallel = 2
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

TORCH = "torch==2.13.0"
TORCH_CUDA = "torch==2.14.1"
TORCH_NPU = ("torch_npu==2.13.0", "numpy", "pyyaml")
TRITON = "triton==3.8.0"  # The CPU build of torch does not bring it, and it needs no driver.
PYTEST = ("pytest", "pytest-timeout", "hypothesis")
# Installed without their dependencies, which would bring a CUDA build of torch.
VLLM = ("compressed-tensors==0.20.1", "xgrammar==0.2.8", "apache-tvm-ffi==0.1.11", "loguru", TRITON)
VLLM_RELEASES = ("0.36.0", "0.35.0")
VLLM_IMPORTS = """
    aiohttp blake3 cachetools cbor2 cloudpickle einops fastapi<0.137 ijson jsonschema
    llguidance>=1.7,<1.8 mistral_common msgspec openai orjson oss-harmony partial-json-parser pillow
    prometheus_client protobuf py-cpuinfo pybase64 pydantic python-json-logger pyyaml pyzmq regex
    requests sentencepiece setproctitle tiktoken tqdm transformers>=5.18,<5.21 uvloop
    anthropic model-hosting-container-standards prometheus-fastapi-instrumentator watchfiles
"""
SGLANG_RELEASES = ("1.0.1", "0.5.23")
SGLANG = ("compressed-tensors==0.18.0", "xgrammar==0.2.9")
SGLANG_IMPORTS = """
    IPython aiohttp apache-tvm-ffi==0.1.11 blake3 dill einops fastapi gguf jsonschema loguru
    meteorjson msgspec openai orjson partial_json_parser pillow prometheus-client psutil pybase64
    pydantic python-multipart pyzmq requests scipy sentencepiece setproctitle tiktoken
    transformers==5.19.0 triton uvicorn uvloop xxhash
"""
# Without these, vLLM looks for its own address and reports usage over the network.
VLLM_OFFLINE = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


@nox.session(allow_parallel=True)
def lint(session):
    """Style, types and import rules."""
    session.install("-e", ".[lint]", "pytest")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(allow_parallel=True)
def tests(session):
    """Everything that needs no accelerator and no vendor runtime."""
    _install(session, TORCH, TRITON, "hatchling", "-e", ".[test]")
    session.run("pytest", *session.posargs)


@nox.session(allow_parallel=True)
def ascend(session):
    """The real torch_npu over a stand-in CANN. Needs gcc and the CPU build of torch."""
    _install(session, TORCH, *TORCH_NPU, *PYTEST, "-e", ".")
    if "+cpu" not in session.run("python", "-m", "pip", "show", "torch", silent=True):
        session.skip("torch_npu cannot run beside a CUDA build; let pip find torch 2.13.0+cpu")
    _test_over_standin(session, "ascend")


@nox.session
def cuda(session):
    """The real torch.cuda over a stand-in driver. Needs gcc and 5 GB of disk."""
    _install(session, TORCH_CUDA, "-e", ".[cuda,test]")
    _test_over_standin(session, "cuda")
    session.run("pytest", "tests/emulation", *session.posargs)


@nox.session(venv_backend="none")
def hardware(session):
    """Test the accelerator that the active environment drives, and record its readings."""
    session.run("python", "-m", "tests.hardware.record")
    session.run("python", "-m", "pytest", "-m", "hardware", *_VENDOR_TESTS, *session.posargs)
    session.run("python", "-m", "pytest", "tests/hardware/test_replay.py")


@nox.session
@nox.parametrize("release", VLLM_RELEASES, ids=VLLM_RELEASES)
def vllm(session, release):
    """Comparisons with vLLM's own planning code. Needs 3 GB of disk for each release."""
    _install_vllm(session, release)
    session.run("pytest", "-m", "vllm", *session.posargs, env=VLLM_OFFLINE)


@nox.session
@nox.parametrize("release", SGLANG_RELEASES, ids=SGLANG_RELEASES)
def sglang(session, release):
    """Ask SGLang's own sizing code again. `-- --check` only compares. Needs 3 GB a release."""
    _install(session, TORCH, *SGLANG_IMPORTS.split())
    _install(session, "--no-deps", f"sglang=={release}", *SGLANG)
    session.run("python", "tools/refresh_sglang_cases.py", *session.posargs)


@nox.session(allow_parallel=True)
def dry_run(session):
    """vllm-ascend's own start-up, from a base install. It builds 3 GB in kvbudget's cache."""
    _install(session, *PYTEST, "-e", ".")
    session.run("pytest", "-m", "dry_run", "-k", "ascend", _ENGINE_TESTS, *session.posargs)


@nox.session
def dry_run_all(session):
    """Six releases' start-ups, their errors against logs, and their cost. Needs 45 GB of disk."""
    _install(session, *PYTEST, "-e", ".")
    session.run("pytest", "-m", "dry_run", "-rP", "tests/dry_run", *session.posargs)
    session.run("python", "-m", "benchmarks", "dry_run")


@nox.session
def benchmarks(session):
    """Every speed and memory ratio."""
    if not session.posargs or "snapshot" in session.posargs:
        session.notify("benchmark_snapshot")
    _install_vllm(session)
    session.run("python", "-m", "benchmarks", *session.posargs, env=VLLM_OFFLINE)


@nox.session
def benchmark_snapshot(session):
    """The ratio that needs torch_npu, beside which transformers and vLLM cannot be imported."""
    _install(session, TORCH, *TORCH_NPU, "-e", ".")
    session.run("python", "-m", "benchmarks", "snapshot")


_ENGINE_TESTS = "tests/dry_run/test_engines.py"
_VENDOR_TESTS = ("tests/backends", "tests/hardware")


def _install(session, *arguments):
    # Compiling all of torch takes a minute, and compiling it in every child process far longer.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install("--no-compile", *arguments)


def _test_over_standin(session, vendor):
    pytest = ("-m", "pytest", "-m", f"{vendor}_standin", *_VENDOR_TESTS, *session.posargs)
    session.run("python", "-m", "tests.standins", vendor, *pytest)


def _install_vllm(session, release=VLLM_RELEASES[0]):
    _install(session, TORCH, *VLLM_IMPORTS.split(), "-e", ".[test]")
    _install(session, "--no-deps", f"vllm=={release}", *VLLM)
