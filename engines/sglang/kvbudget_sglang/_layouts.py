"""The ways in which SGLang can spread a model over cards."""

import itertools
from collections.abc import Mapping
from typing import Any

import attrs

from kvbudget.models import Experts
from kvbudget.planning import Plan, Request
from kvbudget.planning.toolkit import LayoutSpace, Shape
from kvbudget_sglang._model import load
from kvbudget_sglang._planner import solve
from kvbudget_sglang._releases import Release
from kvbudget_sglang._settings import Settings

# Tensor parallelism needs the links inside a node. Pipeline stages may cross nodes, and so may
# attention groups, which only exchange tokens for their experts.
_TENSOR_SIZES = (1, 2, 4, 8)
_PIPELINE_SIZES = (1, 2, 3, 4, 6, 8)
_GROUPED_SIZES = (2, 4, 8, 16, 32)


def layout_space(request: Request, release: Release, given: Settings) -> LayoutSpace:
    settings = given.current()
    routed = load(request, settings).model.has(Experts)

    def replan(asked: Request, changes: Mapping[str, Any]) -> Plan:
        return solve(asked, release, attrs.evolve(settings, **changes)).plan

    return LayoutSpace(
        replan=replan,
        servers=_servers(settings, routed=routed),
        limit=lambda count: (
            {} if settings.max_running_requests else {"max_running_requests": count}
        ),
        lossy=[{"kv_cache_dtype": "fp8_e4m3"}] if settings.kv_cache_dtype == "auto" else [],
        # With no prefixes to keep, state slots and window pools are made for the limit.
        limit_sizes_cache=settings.disable_radix_cache,
    )


def _servers(settings: Settings, *, routed: bool) -> list[Shape]:
    """Simpler ones come first: no pipeline, no groups, no whole experts, the narrowest layers."""
    names = ("tp_size", "ep_size", "attn_dp_size", "pp_size")
    sizes = [
        (ranks, ranks if whole else 1, 1, stages)
        for stages, whole, ranks in itertools.product(
            _PIPELINE_SIZES, (False, True)[: 1 + routed], _TENSOR_SIZES
        )
    ]
    grouped = [(ranks, whole, ranks, 1) for ranks in _GROUPED_SIZES for whole in (1, ranks)]
    sizes[2 * len(_TENSOR_SIZES) : 0] = grouped if routed and settings.dp_size == 1 else []
    given = [getattr(settings, name) for name in names]
    shapes = {}
    for each in sizes:
        chosen = tuple(own if own > 1 else size for own, size in zip(given, each, strict=True))
        ranks, _, groups, stages = chosen
        changes = {
            n: size for n, size, own in zip(names, chosen, given, strict=True) if size != own
        }
        copies = settings.dp_size
        shapes[chosen] = Shape(changes, ranks * stages * copies, groups * copies, groups > 1)
    return list(shapes.values())
