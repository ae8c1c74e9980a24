"""What engines are built from: flags, estimates, budgets and the search for advice."""

from kvbudget.planning._estimates import (
    added,
    around,
    estimate_communicator,
    estimate_context,
    estimate_graphs,
    estimate_multicast,
    estimate_non_torch,
    known,
)
from kvbudget.planning._flags import Flags, Harmless, ServeCommand, opposite_flags, pasted_words
from kvbudget.planning._layouts import LayoutSpace, Shape
from kvbudget.planning._logged import LoggedStart
from kvbudget.planning._played import profile_on_fake
from kvbudget.planning._saved_profile import check_profile, profile_warnings
from kvbudget.planning._search import Option, Search
from kvbudget.planning._settings import (
    as_args,
    flag,
    read_choice,
    read_count,
    read_fraction,
    read_object,
    read_size,
    read_switch,
    setting,
)
from kvbudget.planning._sizing import BudgetRule, Estimates, Usage, divide_card

__all__ = [
    "BudgetRule",
    "Estimates",
    "Flags",
    "Harmless",
    "LayoutSpace",
    "LoggedStart",
    "Option",
    "Search",
    "ServeCommand",
    "Shape",
    "Usage",
    "added",
    "around",
    "as_args",
    "check_profile",
    "divide_card",
    "estimate_communicator",
    "estimate_context",
    "estimate_graphs",
    "estimate_multicast",
    "estimate_non_torch",
    "flag",
    "known",
    "opposite_flags",
    "pasted_words",
    "profile_on_fake",
    "profile_warnings",
    "read_choice",
    "read_count",
    "read_fraction",
    "read_object",
    "read_size",
    "read_switch",
    "setting",
]
