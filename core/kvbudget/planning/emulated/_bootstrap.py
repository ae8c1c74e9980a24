"""The script that the engine's Python runs. It lends that Python kvbudget, which it need not have.

Any Python 3 must be able to read this file, so as to say that it is too old.
"""

import importlib._bootstrap_external as bytecode
import importlib.machinery
import importlib.metadata
import json
import os
import sys
from pathlib import Path
from typing import Any


class Lender:
    """Finds some packages, and their entry points, in another environment."""

    def __init__(self, packages: "dict[str, str]", metadata: "list[str]") -> None:
        self._packages, self._metadata = packages, metadata

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._packages:
            return importlib.machinery.PathFinder.find_spec(name, [self._packages[name]])
        return None

    def find_distributions(self, context: Any) -> "list[Any]":
        found = [importlib.metadata.Distribution.at(each) for each in self._metadata]
        return [each for each in found if context.name in (None, each.metadata["Name"])]


def keep_bytecode_in(folder: str) -> None:
    """Python's own ``pycache_prefix`` would ignore what the installer has already compiled."""
    beside_source = bytecode.cache_from_source

    def cache_from_source(source: Any, *args: Any, **kwargs: Any) -> str:
        path = beside_source(source, *args, **kwargs)
        try:  # This runs for each of 10,000 modules, for which pathlib is too slow.
            if os.stat(path).st_mtime >= os.stat(source).st_mtime:  # noqa: PTH116
                return path
        except OSError:
            pass
        return folder + os.path.abspath(path)  # noqa: PTH100

    vars(bytecode)["cache_from_source"] = cache_from_source
    sys.dont_write_bytecode = False


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("a dry run needs Python 3.11 or later, and this is " + sys.version.split()[0])
    orders, replies = os.fdopen(int(sys.argv[1])), os.fdopen(int(sys.argv[2]), "w")
    setup = json.loads(orders.readline())
    keep_bytecode_in(setup["bytecode"])
    sys.path[:] = [str(Path(each).absolute()) for each in sys.path[1:]]
    sys.meta_path.insert(0, Lender(setup["own_packages"], setup["metadata"]))
    sys.meta_path.append(Lender(setup["spare_packages"], []))

    from kvbudget.planning.emulated._child import serve

    serve(setup, orders, replies)


if __name__ == "__main__":
    main()
