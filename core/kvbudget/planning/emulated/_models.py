"""A folder that an engine can read for each model that it names. Weights are never fetched."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from kvbudget._errors import InputError
from kvbudget.models._checkpoint import Tensor
from kvbudget.models._sources import DamagedCheckpointError, read_json
from kvbudget.planning.emulated._contract import ModelFolder

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CONFIGS = "config.json", "params.json"


class ModelStore:
    """``with_code`` also fetches a repository's Python files."""

    def __init__(self, folder: Path, *, with_code: bool, progress: Callable[[str], object]) -> None:
        self._folder, self._with_code, self._progress = folder, with_code, progress
        self._fetched: dict[tuple[str, str | None], ModelFolder] = {}

    def fetch(self, name: str, revision: str | None) -> ModelFolder:
        if (name, revision) not in self._fetched:
            try:
                self._fetched[name, revision] = self._find(name, revision)
            except OSError as error:
                raise InputError(
                    f"cannot read {error.filename or name}: {error.strerror}"
                ) from None
        return self._fetched[name, revision]

    def _find(self, name: str, revision: str | None) -> ModelFolder:
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (it keeps an unknown ~name)
        if name and path.is_dir():
            configs = [path / each for each in _CONFIGS if (path / each).exists()]
            if not self._fetched:  # A later folder may hold only a tokenizer.
                read_json(next(iter(configs), path / _CONFIGS[0]))
            return ModelFolder(path=str(path))
        if name and path.exists():
            config = read_json(path)
            if path.name in _CONFIGS:
                return ModelFolder(path=str(path.parent))
            folder = self._new_folder(path.stem)
            (folder / _CONFIGS[0]).write_text(json.dumps(config))
            return ModelFolder(path=str(folder))
        if not _HUB_ID.fullmatch(name) or path.suffix == ".json":
            raise InputError(f"{name!r} does not exist; give a folder, a config.json or a Hub id")
        self._progress(f"fetch {name}")
        return self._from_hub(name, revision)

    def _new_folder(self, name: str) -> Path:
        """Engines tell some kinds of model by their names, so the folder keeps the name."""
        folder = self._folder / str(len(self._fetched)) / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _from_hub(self, name: str, revision: str | None) -> ModelFolder:
        from kvbudget.models._files import _weight_files
        from kvbudget.models._hub import HubUnreachableError
        from kvbudget.planning.emulated._hub import SmallFiles

        repository = SmallFiles(name, revision)
        try:
            files = repository.download(with_code=self._with_code)
        except HubUnreachableError:
            if (cached := repository.cached_folder()) is None:
                raise
            stale = "The Hub cannot be reached, so cached files were read; some may be missing."
            return ModelFolder(path=str(cached), warnings=[stale])
        folder = self._new_folder(name)
        for file, source in files.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).symlink_to(source)
        try:
            for stem in ("model", "consolidated") if "params.json" in files else ("model",):
                if tensors := repository.tensors(_weight_files(repository, stem)):
                    _write_header(folder / f"{stem}.safetensors", tensors)
        except DamagedCheckpointError:
            damage = "The checkpoint's headers were not read: they are incomplete or damaged."
            return ModelFolder(path=str(folder), warnings=[damage])
        return ModelFolder(path=str(folder))


def _write_header(path: Path, tensors: Iterable[Tensor]) -> None:
    """Engines read dtypes and quantized layers' names from headers. No data follows this one."""
    entries, end = {}, 0
    for each in tensors:
        span = [end, end := end + each.nbytes]
        entries[each.name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
