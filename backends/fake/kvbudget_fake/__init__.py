"""A deterministic twin of an accelerator, which uses no memory for what it allocates.

PYTEST_DONT_REWRITE, or pytest warns when `kvbudget fit` has imported this package before it.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvbudget_fake._backend import backend
    from kvbudget_fake._emulation import borrow, emulate
    from kvbudget_fake._emulation.rules import register_rule
    from kvbudget_fake._fake import FakeDevice

__all__ = ["FakeDevice", "backend", "borrow", "emulate", "register_rule"]

_MODULES = {
    "FakeDevice": "_fake",
    "backend": "_backend",
    "borrow": "_emulation",
    "emulate": "_emulation",
    "register_rule": "_emulation.rules",
}


def __getattr__(name: str) -> object:
    # pytest imports this package on every start, for its plugin, so the rest loads on demand.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
