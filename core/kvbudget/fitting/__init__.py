"""What a simulated device supplies so that `kvbudget fit` can record a command and replay it."""

from kvbudget.fitting._rehearsal import Recording, Rehearsal

__all__ = ["Recording", "Rehearsal"]
