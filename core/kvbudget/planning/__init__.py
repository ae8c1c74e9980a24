"""Whether a model fits a card under an inference engine, worked out without the card."""

# Private records go without eq and repr, since generating those is a tenth of the command's time.

from kvbudget.models._fingerprint import config_fingerprint
from kvbudget.planning._contract import Engine, Request
from kvbudget.planning._dry_run import dry_run
from kvbudget.planning._engines import choose_engine, list_engines
from kvbudget.planning._layouts import Layout, find_layouts
from kvbudget.planning._plan import plan
from kvbudget.planning._records import (
    Advice,
    Assumption,
    Cache,
    Figure,
    Memory,
    Plan,
    Stage,
    Verdict,
)

__all__ = [
    "Advice",
    "Assumption",
    "Cache",
    "Engine",
    "Figure",
    "Layout",
    "Memory",
    "Plan",
    "Request",
    "Stage",
    "Verdict",
    "choose_engine",
    "config_fingerprint",
    "dry_run",
    "find_layouts",
    "list_engines",
    "plan",
]
