"""Whether a model fits a card under vLLM, worked out without the card."""

# Private records go without eq and repr, since generating those is a tenth of the command's time.

from kvbudget.planning._models.config import config_fingerprint
from kvbudget.planning._plan import plan
from kvbudget.planning._records import Advice, Cache, Figure, Memory, Plan, Stage

__all__ = ["Advice", "Cache", "Figure", "Memory", "Plan", "Stage", "config_fingerprint", "plan"]
