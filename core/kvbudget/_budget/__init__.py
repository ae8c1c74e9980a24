"""From a profile to a budget. Nothing here touches a device."""

from kvbudget._budget.record import Budget
from kvbudget._budget.sizing import kv_budget
from kvbudget._budget.terms import Rule

__all__ = ["Budget", "Rule", "kv_budget"]
