"""A model's files, from a folder or from the Hub. Of the weights, only headers are read."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import attrs

from kvbudget._errors import InputError
from kvbudget.models._checkpoint import Checkpoint
from kvbudget.models._config import Config
from kvbudget.models._mistral_format import as_transformers_config
from kvbudget.models._quantization import (
    Quantization,
    quantization_in,
    read_module_formats,
    read_quantization,
)
from kvbudget.models._sources import DamagedCheckpointError, Folder, Source, read_json

_SHARD = re.compile(r"(.*)-\d+-of-(\d{1,6})\.safetensors")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CONFIG, _PARAMS = "config.json", "params.json"


class Location(NamedTuple):
    """A folder, a config file or a Hub id, and which of its files to take.

    ``config_format`` and ``weights_format`` are ``hf``, ``mistral``, or ``auto`` for Mistral's
    wherever its consolidated files are there.
    """

    model: str
    revision: str | None = None
    config_format: str = "auto"
    weights_format: str = "auto"


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class ModelFiles:
    """``side_quantization`` is what a file beside the config says, for a config that is silent."""

    config: dict[str, Any]
    side_quantization: Quantization | None = None
    checkpoint: Checkpoint | None = None
    warnings: tuple[str, ...] = ()
    quantization: Quantization | None = attrs.field(init=False)

    @quantization.default
    def _read_quantization(self) -> Quantization | None:
        return quantization_in(Config(self.config)) or self.side_quantization

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelFiles":
        """An override merges into a nested config, but replaces any other field."""
        if not overrides:
            return self
        nested = {
            key: self.config[key] | value
            for key, value in overrides.items()
            if key in ("text_config", "vision_config")
            and isinstance(value, dict)
            and isinstance(self.config.get(key), dict)
        }
        return attrs.evolve(self, config={**self.config, **overrides, **nested})


def read_files(location: Location) -> ModelFiles:
    """Read a model's configs and safetensors headers. A path that exists beats a Hub id."""
    model = location.model
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        if model and path.is_dir():
            return _read(Folder(path), location)
        if path.name == _PARAMS and path.exists():
            return _read(Folder(path.parent), location._replace(config_format="mistral"))
        if path.name == _CONFIG and path.exists():
            return _read(Folder(path.parent), location)
        if model and path.exists():  # Weights beside a config of another name need not be its own.
            return ModelFiles(config=read_json(path))
        if not _HUB_ID.fullmatch(model) or path.suffix == ".json":
            raise InputError(f"{model!r} does not exist; give a folder, a config.json or a Hub id")
        return _read_hub(location)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or model}: {error.strerror}") from None


def _read_hub(location: Location) -> ModelFiles:
    from kvbudget.models._hub import HubUnreachableError, Repository

    repository = Repository(location.model, location.revision)
    try:
        return _read(repository, location)
    except HubUnreachableError:
        cached = repository.cached_folder()
        if cached is None:
            raise
    files = _read(Folder(cached), location)
    stale = "The Hub cannot be reached, so the model's cached files were read; some may be missing."
    return attrs.evolve(files, warnings=(stale, *files.warnings))


def _read(source: Source, location: Location) -> ModelFiles:
    has_config = source.has(_CONFIG)
    has_params = source.has(_PARAMS)
    consolidated = has_params and _has_consolidated(source)
    chosen = location.config_format
    if chosen == "auto" and has_params and (consolidated or not has_config):
        chosen = "mistral"
    if chosen == "mistral":
        fallback = read_json(source.fetch(_CONFIG)) if has_config else {}
        config = as_transformers_config(read_json(source.fetch(_PARAMS)), fallback)
    else:
        config = read_json(source.fetch(_CONFIG))
    files = ModelFiles(config=config)
    if not files.quantization:
        files = attrs.evolve(files, side_quantization=_side_quantization(source))
    weights = location.weights_format
    mistral = weights == "mistral" or (weights == "auto" and consolidated)
    try:
        tensors = source.tensors(_weight_files(source, "consolidated" if mistral else "model"))
    except DamagedCheckpointError:
        damage = "the safetensors files are incomplete or damaged"
        return attrs.evolve(files, warnings=(f"Weights are counted from the config: {damage}.",))
    return attrs.evolve(files, checkpoint=Checkpoint(tensors)) if tensors else files


def _has_consolidated(source: Source) -> bool:
    return (
        source.has("consolidated.safetensors")
        or source.has("consolidated.safetensors.index.json")
        or any(name.startswith("consolidated") for name in source.safetensors())
    )


def _side_quantization(source: Source) -> Quantization | None:
    if source.has(name := "hf_quant_config.json"):
        return read_quantization(Config(read_json(source.fetch(name)), name=name))
    if source.has(name := "quant_model_description.json"):
        return read_module_formats(read_json(source.fetch(name)))
    return None


def _weight_files(source: Source, stem: str) -> list[str]:
    """The model's own files: those in its index, or its single file, or else its shards."""
    if source.has(index := f"{stem}.safetensors.index.json"):
        listed = _indexed_files(source.fetch(index))
        # An index is often fetched without its weights, which is no damage.
        return listed if any(map(source.has, listed[:1])) or source.safetensors() else []
    if source.has(single := f"{stem}.safetensors"):
        return [single]
    names = [
        name
        for name in source.safetensors()
        if not name.startswith("adapter") and name.startswith("consolidated") == (stem != "model")
    ]
    shards = [found for name in names if (found := _SHARD.fullmatch(name))]
    shards = [found for found in shards if found[1] == stem] or shards
    if any(int(found[2]) != len(shards) for found in shards):
        raise DamagedCheckpointError
    return [found[0] for found in shards] or names


def _indexed_files(index: Path) -> list[str]:
    try:
        paths = {PurePosixPath(name) for name in read_json(index)["weight_map"].values()}
    except (InputError, LookupError, TypeError, AttributeError):
        raise DamagedCheckpointError from None
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        raise DamagedCheckpointError
    return sorted(map(str, paths))
