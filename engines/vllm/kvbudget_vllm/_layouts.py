"""The ways in which vLLM can spread a model over cards."""

import itertools
from collections.abc import Mapping
from typing import Any

import attrs

from kvbudget import InputError
from kvbudget.models import Experts
from kvbudget.planning import Plan, Request
from kvbudget.planning.toolkit import LayoutSpace, Shape
from kvbudget_vllm._features import Features, read_model_files, settle
from kvbudget_vllm._implementations import as_configured
from kvbudget_vllm._parallel import stage_sections
from kvbudget_vllm._planner import solve
from kvbudget_vllm._rank import rank_tensors
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings

# Tensor parallelism needs the links inside a node, and pipeline stages may cross nodes.
_TENSOR_SIZES = (1, 2, 4, 8)
_PIPELINE_SIZES = (1, 2, 3, 4, 6, 8)
_DATA_SIZES = (1, 2, 4, 8, 16, 32)
_MOST_CARDS = 64


def layout_space(request: Request, release: Release, settings: Settings) -> LayoutSpace:
    if settings.max_model_len == -1:
        raise InputError("--requests needs a length; give --max-model-len a number of tokens")
    files = read_model_files(request, settings)
    routed = request.reuse(as_configured, files, release.implementations).model.has(Experts)
    fixed = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override or settings.kv_tokens

    def replan(asked: Request, changes: Mapping[str, Any]) -> Plan:
        return solve(asked, release, attrs.evolve(settings, **changes), files).plan

    def ceiling(asked: Request, changes: Mapping[str, Any]) -> int | None:
        if fixed or settings.cpu_offload_gb:
            return None
        features = settle(asked, release, attrs.evolve(settings, **changes), files)
        return _requests_beside_weights(asked, features)

    def replicate(count: int) -> dict[str, int] | None:
        """Data parallelism gives a dense model whole replicas, but shares out experts."""
        separate = routed or settings.data_parallel_size > 1
        return None if separate else {"data_parallel_size": count}

    return LayoutSpace(
        replan=replan,
        servers=_servers(settings, routed=routed),
        limit=lambda count: {} if settings.max_num_seqs else {"max_num_seqs": count},
        replicate=replicate,
        ceiling=ceiling,
        weights_add_up=not settings.cpu_offload_gb,
        lossy=[{"kv_cache_dtype": "fp8"}] if settings.kv_cache_dtype == "auto" else [],
    )


def _requests_beside_weights(request: Request, features: Features) -> int:
    """What the cache would hold if the parameters were all else that a card held."""
    usable = request.card.total_bytes - (request.card.context_bytes or 0)
    parallel, blocks = features.parallel, []
    for layers, cost in zip(parallel.stages, features.pool.costs(), strict=True):
        sections = stage_sections(features.model, features.built, layers)
        taken = sum(request.reuse(rank_tensors, features.weights, sections, parallel.split))
        if cost.block_bytes:
            blocks.append(max(0, usable - taken) // cost.block_bytes)
    return features.pool.resident_requests(min(blocks), features.context.length)


def _servers(settings: Settings, *, routed: bool) -> list[Shape]:
    """Simpler ones come first: no pipeline, no expert parallelism, and the narrowest layers."""
    choices = {
        "pipeline_parallel_size": _PIPELINE_SIZES,
        "data_parallel_size": _DATA_SIZES if routed else (1,),
        "enable_expert_parallel": (False, True) if routed else (False,),
        "tensor_parallel_size": _TENSOR_SIZES,
    }
    given = {name: getattr(settings, name) for name in choices}
    options = [
        (given[name],) if given[name] != usual[0] else usual for name, usual in choices.items()
    ]
    servers: list[Shape] = []
    for values in itertools.product(*options):
        stages, replicas, whole_experts, ranks = values
        changes = {
            name: value for name, value in zip(choices, values, strict=True) if value != given[name]
        }
        cards = stages * replicas * ranks
        pointless = whole_experts and replicas * ranks == 1
        # Replicas that share experts are searched only in their usual form.
        unusual = "data_parallel_size" in changes and (stages > 1 or not whole_experts)
        if not changes or not (pointless or unusual or cards > _MOST_CARDS):
            servers.append(Shape(dict(reversed(changes.items())), cards, replicas))
    return servers
