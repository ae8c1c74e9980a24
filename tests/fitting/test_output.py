import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbudget.fitting._output import Outcome, OutputScanner


def failure(*chunks, own=()):
    scanner = OutputScanner(own)
    for chunk in chunks:
        scanner.feed(chunk)
    return scanner.failure


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "E       RuntimeError: NPU out of memory. Tried to allocate 258.00 MiB",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "EL0004: [PID: 14004] Failed to allocate memory.",
        "NPU function error: call aclnnMatmul failed, error code is 207001",
        "[Error]: Failed to apply for memory.",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "CUDADriverError: CUDA_ERROR_OUT_OF_MEMORY",
        "    CUDA out of memory",
        '  File "job.py", line 1\n    | torch.OutOfMemoryError: HIP out of memory.',
        "ValueError: Free memory on device cuda:0 (3.0/22.0 GiB) on startup is less than desired "
        "GPU memory utilization (0.92, 20.2 GiB).",
    ],
)
def test_a_refusing_device_is_recognised(line):
    assert failure(line.encode()) is Outcome.EXHAUSTED


@pytest.mark.parametrize(
    "line",
    [
        "(EngineCore pid=7) ValueError: No available memory for the cache blocks. Try increasing",
        "(4.0 GiB KV cache is needed, which is larger than the available KV cache memory (1.0 GiB)",
        "ValueError: Cannot auto-fit max_model_len: not enough GPU memory available",
    ],
)
def test_a_cache_too_small_for_vllm_is_recognised(line):
    assert failure(line.encode()) is Outcome.SHORTFALL


@pytest.mark.parametrize(
    "output",
    [
        "ModuleNotFoundError: No module named 'room'",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory",
        "Out of memory: Killed process 7 (python)",
        '== FAILURES ==\n        raise RuntimeError("need (at least) 4 GiB")\n>       1 / 0',
        '== ERRORS ==\n>       assert wrong, "CUDA out of memory" + suffix\nE       NameError',
        '  File "job.py", line 1\n    sys.exit("CUDA out of memory" + suffix)\nNameError: suffix',
    ],
)
def test_other_failures_and_quoted_source_are_inconclusive(output):
    stream = output.encode()
    for cut in range(len(stream)):
        chunks = stream[:cut], b"", stream[cut:]
        assert failure(*chunks, own=["need (at least)"]) is Outcome.INCONCLUSIVE


@given(st.binary(max_size=50), st.integers(0, 100), st.binary(max_size=50))
def test_a_message_is_found_wherever_the_stream_is_cut(before, cut, after):
    stream = before + "\nError: Need (at least) 4 GiB, größer\n".encode() + after
    own = ["need (at least) 4 gib, größer"]
    assert failure(stream[:cut], stream[cut:], own=own) is Outcome.SHORTFALL
