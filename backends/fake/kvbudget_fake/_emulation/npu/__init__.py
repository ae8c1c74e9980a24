"""``torch.npu`` and the ``torch_npu`` package, with neither CANN nor torch_npu's own library."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvbudget_fake._emulation import autocast
from kvbudget_fake._emulation.npu import namespace, package
from kvbudget_fake._imports import on_import, patched


@contextmanager
def installed() -> Iterator[None]:
    with (
        patched(namespace.patches() | autocast.patches_for_npu()),
        package.importable(),
        on_import({"triton": package.for_triton}),
    ):
        yield
