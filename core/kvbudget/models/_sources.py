"""Where a model's files come from."""

import json
from pathlib import Path
from typing import Any, Protocol

from kvbudget._errors import InputError
from kvbudget._units import MiB, format_size
from kvbudget.models._checkpoint import Tensor

# Configs that list every quantized tensor of a large model reach about 20 MiB.
_LARGEST_JSON = 64 * MiB


class DamagedCheckpointError(Exception):
    """A file of the checkpoint is missing or cannot be read."""


class Source(Protocol):
    def has(self, name: str) -> bool: ...

    def fetch(self, name: str) -> Path:
        """Give a local copy of a small file that the source has."""

    def safetensors(self) -> list[str]:
        """Name the safetensors files at the top."""

    def tensors(self, names: list[str]) -> list[Tensor]:
        """Read these files' headers, or raise ``DamagedCheckpointError``."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def has(self, name: str) -> bool:
        return (self._path / name).exists()

    def fetch(self, name: str) -> Path:
        return self._path / name

    def safetensors(self) -> list[str]:
        return sorted(path.name for path in self._path.glob("[!.]*.safetensors"))

    def tensors(self, names: list[str]) -> list[Tensor]:
        try:
            return [tensor for name in names for tensor in _header_tensors(self._path / name)]
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DamagedCheckpointError from None


def _header_tensors(path: Path) -> list[Tensor]:
    # The safetensors package opens a file only for a tensor framework, such as torch.
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length) if length <= _LARGEST_JSON else b"")
    header.pop("__metadata__", None)
    return [
        Tensor(
            name,
            entry["dtype"],
            tuple(map(int, entry["shape"])),
            int(entry["data_offsets"][1] - entry["data_offsets"][0]),
        )
        for name, entry in header.items()
    ]


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:  # A pipe has no size.
        text = file.read(min(path.stat().st_size or _LARGEST_JSON, _LARGEST_JSON) + 1)
    if len(text) > _LARGEST_JSON:
        raise InputError(
            f"{path} is over the limit of {format_size(_LARGEST_JSON)} for a config; "
            "give the model's folder or its config.json"
        )
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object; give the model's config.json")
    return fields
