"""The rules as pytest tests."""

from typing import Any

from kvbudget.conformance._runner import RULES, resolve, run_rule
from kvbudget.conformance._trial import USUAL_SEQUENCES, Rule
from kvbudget.protocols import Device


class ConformanceSuite:
    """Subclass it as ``TestYourDevice``, with a ``device`` fixture that gives a device or a name.

    Each rule becomes one test. A rule is skipped only for a reason that the device itself gives.
    Raise ``sequences`` to play more generated sequences of calls.
    """

    sequences = USUAL_SEQUENCES

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "conformance_rule" in metafunc.fixturenames:
            metafunc.parametrize("conformance_rule", RULES, ids=[rule.name for rule in RULES])

    def test_rule(self, device: Device | str, conformance_rule: Rule) -> None:
        import pytest

        result = run_rule(conformance_rule, *resolve(device), self.sequences)
        if result.outcome == "skipped":
            pytest.skip(f"{result.rule}: {result.reason}")
        if result.outcome == "failed":
            pytest.fail(f"{result.rule}: {result.reason}", pytrace=False)
