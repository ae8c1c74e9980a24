"""Running commands on a device: `fit` for the least memory they need, and `run` on fake cards.

Also what a simulated device supplies so that they can start, record and replay a command.
"""

from kvbudget.fitting._fit import fit
from kvbudget.fitting._rehearsal import Launcher, LaunchReport, Recording, Rehearsal, TestMemory
from kvbudget.fitting._result import FitResult
from kvbudget.fitting._run import RunResult, run

__all__ = [
    "FitResult",
    "LaunchReport",
    "Launcher",
    "Recording",
    "Rehearsal",
    "RunResult",
    "TestMemory",
    "fit",
    "run",
]
