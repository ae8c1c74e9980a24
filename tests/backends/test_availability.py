"""Each way in which a torch backend cannot run comes back as a reason."""

import os
import sys
from importlib.metadata import PackageNotFoundError, version

import pytest

import kvbudget
from kvbudget.torch_backend import TorchBackend, TorchDevice
from tests.backends.vendors import reasons_beside_a_working_fake


def test_without_torch():
    found = reasons_beside_a_working_fake("sys.modules['torch'] = None")
    assert (found["cuda"], found["ascend"]) == ("torch is not installed",) * 2


def test_with_a_cpu_build_of_torch():
    try:
        if not version("torch").endswith("+cpu"):
            pytest.skip("torch is not a CPU build")
    except PackageNotFoundError:
        pytest.skip("torch is not installed")
    found = reasons_beside_a_working_fake("sys.modules['torch_npu'] = None")
    assert found["cuda"].startswith(f"torch {version('torch')} is built without CUDA")
    assert found["ascend"] == "torch_npu is not installed"


class Unusable(TorchDevice):
    device_type = "unusable"

    @classmethod
    def check_installed(cls):
        pass


class Aborting(Unusable):
    @classmethod
    def load_runtime(cls):
        print("two accelerators cannot share a process", file=sys.stderr, flush=True)
        os._exit(134)


class MissingALibrary(Unusable):
    @classmethod
    def load_runtime(cls):
        raise RuntimeError("an extension failed") from OSError("libvendor.so: no such file\nHint")


@pytest.mark.parametrize(
    ("device_class", "reason"),
    [
        (Aborting, "status 134: two accelerators cannot share a process$"),
        (MissingALibrary, "^torch.unusable cannot load: libvendor.so: no such file$"),
    ],
)
def test_runtime_that_fails_to_load_gives_its_cause(device_class, reason):
    with pytest.raises(kvbudget.BackendUnavailableError, match=reason):
        TorchBackend(device_class).devices()
