"""SGLang as an engine for ``kvbudget plan``."""

from kvbudget_sglang._engine import SglangEngine
from kvbudget_sglang._releases import RELEASES

__all__ = ["engines"]

engines = tuple(map(SglangEngine, RELEASES))
