"""A model's files, from a folder or from the Hub. Of the weights, only headers are read."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from kvbudget._errors import InputError
from kvbudget._units import MiB, format_size
from kvbudget.planning._models.checkpoint import Checkpoint, Tensor
from kvbudget.planning._models.config import Config
from kvbudget.planning._models.quantization import (
    Quantization,
    read_module_formats,
    read_quantization,
)

# Configs that list every quantized tensor of a large model reach about 20 MiB.
_LARGEST_JSON = 64 * MiB
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ModelFiles:
    config: dict[str, Any]
    quantization: Quantization | None
    checkpoint: Checkpoint | None
    warnings: tuple[str, ...]


def read_files(model: str, revision: str | None, overrides: Mapping[str, Any]) -> ModelFiles:
    """Read a folder, a config file or a Hub id. A path that exists beats a Hub id."""
    path = Path(model).expanduser()
    try:
        if model and path.exists():
            return _read_local(path / "config.json" if path.is_dir() else path, overrides)
        if not _HUB_ID.fullmatch(model) or path.suffix == ".json":
            raise InputError(f"{model!r} does not exist; give a folder, a config.json or a Hub id")
        return _read_hub(model, revision, overrides)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or model}: {error.strerror}") from None


def _read_local(config: Path, overrides: Mapping[str, Any]) -> ModelFiles:
    # Weights that lie beside a config of another name need not be that model's.
    beside = config.parent if config.name == "config.json" else None
    return _assemble(
        _overridden(_read_json(config), overrides),
        lambda name: beside / name if beside and (beside / name).exists() else None,
        lambda: _local_tensors(beside) if beside else iter(()),
    )


def _read_hub(name: str, revision: str | None, overrides: Mapping[str, Any]) -> ModelFiles:
    from kvbudget.planning._hub import Repository

    repository = Repository(name, revision)
    if cached := repository.offline_config():
        files = _read_local(cached, overrides)
        stale = "The Hub did not serve this model, so its cached files were read."
        return attrs.evolve(files, warnings=(stale, *files.warnings))
    config = _overridden(_read_json(repository.config()), overrides)
    return _assemble(config, repository.optional_file, repository.tensors)


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, an override merges into a nested config but replaces any other field."""
    nested = {
        key: config[key] | value
        for key, value in overrides.items()
        if key in ("text_config", "vision_config")
        and isinstance(value, dict)
        and isinstance(config.get(key), dict)
    }
    return {**config, **overrides, **nested}


def _assemble(
    fields: dict[str, Any],
    find: Callable[[str], Path | None],
    tensors: Callable[[], Iterator[Tensor]],
) -> ModelFiles:
    config = Config(fields)
    quantization = (
        read_quantization(config.section("quantization_config"))
        or read_quantization(config.section("compression_config"))
        or read_quantization(config.section("text_config").section("quantization_config"))
    )
    if not quantization and (path := find("hf_quant_config.json")):
        quantization = read_quantization(Config(_read_json(path), name=path.name))
    if not quantization and (path := find("quant_model_description.json")):
        quantization = read_module_formats(_read_json(path))
    warnings: tuple[str, ...] = ()
    try:
        found = list(tensors())
    except OSError as error:
        found = []
        warnings = (f"Weights are counted from the config: {error}.",)
    checkpoint = Checkpoint(found) if found else None
    return ModelFiles(
        config=fields, quantization=quantization, checkpoint=checkpoint, warnings=warnings
    )


def _read_json(path: Path) -> dict[str, Any]:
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


def _local_tensors(folder: Path) -> Iterator[Tensor]:
    """Raises ``OSError`` if a file of the checkpoint is missing or damaged."""
    index = folder / "model.safetensors.index.json"
    paths = sorted(folder.glob("*.safetensors"))
    try:
        if paths and index.exists():
            paths = sorted({folder / name for name in _read_json(index)["weight_map"].values()})
        elif folder / "model.safetensors" in paths:
            paths = [folder / "model.safetensors"]
        else:
            paths = _one_copy(paths)
        for path in paths:
            yield from _header_tensors(path)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise OSError(f"the safetensors files in {folder} are incomplete or damaged") from None


def _one_copy(paths: list[Path]) -> list[Path]:
    """The files of a folder with no index. Raises ``ValueError`` unless they are one whole set."""
    # Mistral's repositories hold the weights a second time, in its own format.
    paths = [path for path in paths if not path.name.startswith("consolidated")] or paths
    totals = {int(found[1]) for path in paths if (found := _SHARD.search(path.name))}
    if totals - {len(paths)}:
        raise ValueError
    return paths


def _header_tensors(path: Path) -> Iterator[Tensor]:
    # The safetensors package opens a file only for a tensor framework, such as torch.
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length) if length <= _LARGEST_JSON else b"")
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield Tensor(name, entry["dtype"], tuple(map(int, entry["shape"])), int(end - start))
