"""Pieces of ordinary torch code whose memory is recorded on a GPU and compared with the emulation.

A case is a function that builds its inputs on "cuda" and returns the step to be measured.
"""

from tests.emulation.cases import models, operators
from tests.emulation.cases.defining import CASES, measure

__all__ = ["CASES", "measure", "models", "operators"]
