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
