"""Acting once torch has been imported, without importing it."""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    """Waits for torch, and for any module of this package that is importing it at the time."""

    def __init__(self, action: Callable[[], object], provides: str | None) -> None:
        self._action = action
        self._provides = provides
        self._imports_under_way = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == self._provides and not self._imports_under_way:
            return ModuleSpec(name, _ThroughTorch())
        if name != "torch" and not name.startswith("kvbudget_fake."):
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._importing)  # type: ignore[assignment]
        return spec

    @contextmanager
    def _importing(self) -> Iterator[None]:
        self._imports_under_way += 1
        try:
            yield
        finally:
            self._imports_under_way -= 1
        if not self._imports_under_way and sys.modules.get("torch") and self.withdraw():
            self._action()

    def withdraw(self) -> bool:
        waiting = self in sys.meta_path
        if waiting:
            sys.meta_path.remove(self)
        return waiting


class _ThroughTorch(Loader):
    """Python's import returns whatever the action has put in ``sys.modules`` meanwhile."""

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        importlib.import_module("torch")


class _Loader:
    def __init__(self, loader: Any, importing: Callable[[], Any]) -> None:
        self._loader = loader
        self._importing = importing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._importing():
            self._loader.exec_module(module)


@contextmanager
def on_torch_import(action: Callable[[], object], provides: str | None = None) -> Iterator[None]:
    """Call ``action`` now if torch is loaded, or else when code in the block has imported it.

    ``provides`` names a module that the action supplies; importing that imports torch.
    """
    finder = _Finder(action, provides)
    if sys.modules.get("torch"):
        action()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.withdraw()
