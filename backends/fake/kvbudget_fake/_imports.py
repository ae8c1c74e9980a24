"""Acting once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], AbstractContextManager[object]]


class _Finder:
    """A module also counts as being imported while one of this package is importing it."""

    def __init__(
        self, actions: Mapping[str, Action], stack: ExitStack, provides: Collection[str]
    ) -> None:
        self._waiting, self._stack, self._provides = dict(actions), stack, provides
        self._under_way: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if "torch" in self._waiting and name in self._provides and not self._under_way:
            return ModuleSpec(name, _ThroughTorch())
        own = "torch" in self._waiting and name.startswith("kvbudget_fake.")
        if name not in self._waiting and not own:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._importing)  # type: ignore[assignment]
        return spec

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        self._under_way.append(name)
        try:
            yield
        finally:
            self._under_way.remove(name)
        if not any(each.startswith("kvbudget_fake.") for each in self._under_way):
            self.act()

    def act(self) -> None:
        for name in list(self._waiting):
            ready = sys.modules.get(name) and name not in self._under_way
            if ready and (action := self._waiting.pop(name, None)):
                self._stack.enter_context(action())


class _ThroughTorch(Loader):
    """Python's import returns whatever the action has put in ``sys.modules`` meanwhile."""

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        importlib.import_module("torch")
        spec = importlib.util.find_spec(module.__name__)  # Python holds its lock, so do the rest.
        assert spec is not None and spec.loader is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


class _Loader:
    def __init__(self, loader: Any, importing: Callable[[str], Any]) -> None:
        self._loader = loader
        self._importing = importing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._importing(module.__spec__.name):
            self._loader.exec_module(module)


@contextmanager
def on_import(actions: Mapping[str, Action], *, provides: Collection[str] = ()) -> Iterator[None]:
    """Enter each module's action now if it is loaded, or else once code in the block imports it.

    The actions end with the block. ``provides`` names modules that the action for torch supplies;
    importing one imports torch.
    """
    with ExitStack() as stack:
        finder = _Finder(actions, stack, provides)
        sys.meta_path.insert(0, finder)
        try:
            finder.act()
            yield
        finally:
            if finder in sys.meta_path:  # pytester puts an earlier list back.
                sys.meta_path.remove(finder)


@contextmanager
def patched(replacements: Mapping[str, object]) -> Iterator[None]:
    """Set attributes by their dotted paths, whether or not they exist, for the block.

    This runs in the middle of imports, perhaps of one that ``unittest.mock`` itself needs.
    """
    with ExitStack() as undo:
        for path, replacement in replacements.items():
            owner_path, _, name = path.rpartition(".")
            owner = _resolve(owner_path)
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, replacement)
        yield


def _resolve(path: str) -> Any:
    """A module that has only just been imported is not yet an attribute of its package."""
    parent, _, name = path.rpartition(".")
    return sys.modules.get(path) or getattr(_resolve(parent), name)
