import gc

import pytest

from kvbudget import GiB
from kvbudget_fake import FakeDevice, emulate


@pytest.fixture
def fake():
    """An emulated 16 GiB CUDA card without context overhead."""
    with emulate(FakeDevice(total_bytes=16 * GiB)) as device:
        yield device


@pytest.fixture
def ascend():
    with emulate(FakeDevice(total_bytes=16 * GiB, allocator="ascend")) as device:
        yield device


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.hardware)])
def gpu(request):
    """A CUDA card with nothing cached: the fake, or with `-m hardware` a real one."""
    import torch

    if request.param == "emulated":
        request.getfixturevalue("fake")
    elif torch.cuda.is_available():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    else:
        pytest.skip("there is no CUDA card")


@pytest.fixture
def cards():
    """Two emulated CUDA cards of 16 GiB."""
    with emulate(FakeDevice(total_bytes=16 * GiB, count=2)) as device:
        yield device.cards()


@pytest.fixture(params=["cuda", "npu"])
def kind(request):
    """The device type of two emulated cards of either vendor."""
    allocator = "ascend" if request.param == "npu" else "cuda"
    with emulate(FakeDevice(total_bytes=16 * GiB, count=2, allocator=allocator)):
        yield request.param
