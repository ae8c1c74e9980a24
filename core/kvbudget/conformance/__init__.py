"""The backend contract as executable rules, for `kvbudget check` and for a plugin's own tests."""

from kvbudget.conformance._runner import RuleResult, check_device
from kvbudget.conformance._suite import ConformanceSuite

__all__ = ["ConformanceSuite", "RuleResult", "check_device"]
