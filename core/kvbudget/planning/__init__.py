"""Whether a model fits a card under vLLM, worked out without the card."""

from kvbudget.planning._models.config import config_fingerprint
from kvbudget.planning._plan import plan
from kvbudget.planning._records import Advice, Cache, Figure, Memory, Plan, Stage

__all__ = ["Advice", "Cache", "Figure", "Memory", "Plan", "Stage", "config_fingerprint", "plan"]
