import pytest

from kvbudget.conformance import ConformanceSuite


class TestHostMemory(ConformanceSuite):
    sequences = 2  # Touching every page is slow.

    @pytest.fixture
    def device(self):
        return "host:0"
