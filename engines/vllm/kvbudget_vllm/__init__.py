"""vLLM and vllm-ascend as engines for ``kvbudget plan``."""

from kvbudget_vllm._engine import VllmEngine
from kvbudget_vllm._releases import ASCEND_RELEASES, RELEASES

__all__ = ["VllmEngine", "ascend_engines", "engines"]

engines = tuple(map(VllmEngine, RELEASES))
ascend_engines = tuple(map(VllmEngine, ASCEND_RELEASES))
