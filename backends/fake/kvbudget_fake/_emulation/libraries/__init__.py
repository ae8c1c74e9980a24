"""The vendors' C libraries, answered from the fake for callers that load them through ctypes."""

from contextlib import AbstractContextManager

from kvbudget_fake._imports import on_import


def answering() -> AbstractContextManager[None]:
    def install() -> AbstractContextManager[None]:
        from kvbudget_fake._emulation.libraries import loading

        return loading.installed()

    return on_import({"ctypes": install})
