"""Choosing a backend for each sort of layer, and a block size that suits them all."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvbudget import InputError, UnsupportedError
from kvbudget.cards import Card
from kvbudget.models import Attention, LatentAttention, Model, Quantization
from kvbudget_vllm._attention.backend import Backend, Backends, Blocks, Layer, Workspace, head_size
from kvbudget_vllm._dtypes import Dtypes
from kvbudget_vllm._hardware import assumed_capability
from kvbudget_vllm._quirks import attends_within_images, has_sinks, tower_quirks
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings


class Kernels(NamedTuple):
    """``blocks`` are those that each attention part's backend takes.

    ``fault`` says how a chosen backend fails once it runs. ``classes`` has the blocks of each
    backend, apart for chunked layers.
    """

    names: tuple[str, ...]
    blocks: tuple[tuple[object, Blocks], ...]
    block_size: int
    workspace_bytes: int
    own_layouts: bool
    fault: str | None
    classes: tuple[tuple[tuple[str, bool], Blocks], ...]

    def blocks_of(self, part: object) -> Blocks:
        return dict(self.blocks).get(part, Blocks())


def choose_kernels(
    model: Model,
    quantization: Quantization | None,
    dtypes: Dtypes,
    settings: Settings,
    release: Release,
    card: Card,
    workspace: Workspace,
) -> Kernels:
    """Raises ``InputError`` where no backend serves a layer."""
    block_size = settings.block_size
    if release.block_size_is_forced and (
        settings.caches_prefixes or settings.enable_chunked_prefill
    ):
        block_size = release.block_size
    layers = _layers(model, quantization, dtypes, settings, release, card, block_size)
    chosen = {layer: _backend(layer, release, card) for layer in layers}
    blocks = {layer.part: backend.blocks(layer) for layer, backend in chosen.items()}
    # Chunked layers have a backend class of their own.
    classes = {(row.name, _is_chunked(layer)): blocks[layer.part] for layer, row in chosen.items()}
    faults = (
        f"{row.name.upper()} {fault}; {_remedy(layer, release.backends)}"
        for layer, row in chosen.items()
        if (fault := row.fault(layer))
    )
    return Kernels(
        names=tuple(sorted({name for name, _ in classes})),
        blocks=tuple(blocks.items()),
        block_size=block_size or _usual_block_size(list(classes.values()), release),
        workspace_bytes=max(row.workspace_bytes(layer, workspace) for layer, row in chosen.items()),
        fault=next(faults, None),
        own_layouts=any(row.own_layouts(layer) for layer, row in chosen.items()),
        classes=tuple(classes.items()),
    )


def together(main: Kernels, further: Kernels, settings: Settings, release: Release) -> Kernels:
    """The backends of further layers, such as a draft's, have their say in the block size."""
    classes = dict(further.classes) | dict(main.classes)
    settled = settings.block_size or release.block_size_is_forced or classes == dict(main.classes)
    usual = main.block_size if settled else _usual_block_size(list(classes.values()), release)
    return main._replace(
        names=tuple(dict.fromkeys(main.names + further.names)),
        block_size=usual,
        workspace_bytes=max(main.workspace_bytes, further.workspace_bytes),
        fault=main.fault or further.fault,
    )


def _layers(
    model: Model,
    quantization: Quantization | None,
    dtypes: Dtypes,
    settings: Settings,
    release: Release,
    card: Card,
    block_size: int | None,
) -> Iterator[Layer]:
    parts = [part for part in model.parts if isinstance(part, Attention | LatentAttention)]
    sizes = set(map(head_size, parts))
    ranks, images = settings.tensor_parallel_size, attends_within_images(model)
    windows_only = release.image_prefix_by_layer and tower_quirks(model).prefix_in_windows_only
    for part in parts:
        plain = part if isinstance(part, Attention) else None
        windowed = plain is not None and plain.kind == "sliding"
        yield Layer(
            part=part,
            heads=part.heads // ranks,
            kv_heads=max(1, plain.kv_heads // ranks) if plain else 1,
            capability=assumed_capability(card),
            architecture=card.architecture,
            dtype=dtypes.model,
            cache_dtype=dtypes.cache if dtypes.quantized_cache else None,
            scales_per_head=bool(quantization and quantization.cache_scales_per_head),
            block_size=block_size,
            sinks=has_sinks(model, windowed),
            soft_cap=bool(model.config.get("attn_logit_softcapping")),
            image_prefix=images and (windowed or not windows_only),
            has_images=images,
            model_head_size=max(sizes),
            mixed_heads=len(sizes) > 1,
            named_backend=settings.attention_backend,
        )


def _backend(layer: Layer, release: Release, card: Card) -> Backend:
    backends = release.backends
    names = backends.order(layer)
    if missing := [name for name in names if name not in backends.rows]:
        raise UnsupportedError(
            f"--attention-backend {missing[0]!r:.60} is not modelled for {release.name} on "
            f"{card.name}; choose from {', '.join(sorted(backends.rows))}"
        )
    if backend := _chosen(layer, backends):
        return backend
    reasons = "; ".join(f"{name.upper()} {backends.rows[name].objection(layer)}" for name in names)
    raise InputError(
        f"{release.name} has no attention backend for this model on {card.name} ({reasons}); "
        f"{_remedy(layer, backends)}"
    )


def _chosen(layer: Layer, backends: Backends) -> Backend | None:
    rows = (backends.rows[name] for name in backends.order(layer))
    return next((row for row in rows if not row.objection(layer)), None)


def _remedy(layer: Layer, backends: Backends) -> str:
    """The fewest changes of flags with which a backend would serve."""
    changes: dict[str, dict[str, Any]] = {
        "drop --block-size": {"block_size": None},
        "drop --attention-backend": {"named_backend": "auto"},
        f"pass --kv-cache-dtype {layer.dtype.replace('float32', 'auto')}": {"cache_dtype": None},
        "pass --dtype auto": {"dtype": "float16"},
        "pass --language-model-only": {"image_prefix": False, "has_images": False},
    }
    for count in (1, 2, 3):
        for some in itertools.combinations(changes, count):
            fields = {key: value for each in some for key, value in changes[each].items()}
            changed = layer._replace(**fields)
            if (backend := _chosen(changed, backends)) and not backend.fault(changed):
                return " and ".join(some)
    return "use another card"


def _is_chunked(layer: Layer) -> bool:
    return isinstance(layer.part, Attention) and layer.part.kind == "chunked"


def _usual_block_size(kernels: list[Blocks], release: Release) -> int:
    """The size that they prefer, or else the default, or else the smallest that all take."""
    default = release.block_size
    preferred = {each.preferred or default for each in kernels}
    if all(each.take(default) for each in kernels):
        heard = len(kernels) == 1 or (release.backends_share_a_preference and len(preferred) == 1)
        return preferred.pop() if heard else default
    combinations = itertools.product(*(each.sizes for each in kernels))
    return min(itertools.starmap(math.lcm, combinations))
