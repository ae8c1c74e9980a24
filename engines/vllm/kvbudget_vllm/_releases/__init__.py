"""The releases. Each file says what its release changed from the one before, and is found here."""

import importlib
import pkgutil

from kvbudget_vllm._release import Release


def _newest_first(prefix: str) -> tuple[Release, ...]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    versions = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    versions.sort(key=lambda version: list(map(int, version.split("_"))), reverse=True)
    return tuple(importlib.import_module(f"{__name__}.{prefix}{each}").RELEASE for each in versions)


RELEASES = _newest_first("v")
ASCEND_RELEASES = _newest_first("ascend_")
