import pytest

from kvbudget.conformance import ConformanceSuite


class TestHostMemory(ConformanceSuite):
    @pytest.fixture
    def device(self):
        return "host:0"
