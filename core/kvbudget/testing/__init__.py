"""Memory checks for tests, on any backend. Nothing here needs pytest."""

from kvbudget.testing._guard import memory_guard
from kvbudget.testing._sections import memory_section
from kvbudget.testing._use import MemoryGuardError
from kvbudget.testing._watcher import MemoryChange, watch_memory

__all__ = ["MemoryChange", "MemoryGuardError", "memory_guard", "memory_section", "watch_memory"]
