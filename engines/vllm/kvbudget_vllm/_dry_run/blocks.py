"""The block pool that vLLM made, described with vLLM's own formula for a request's blocks."""

import bisect
import dataclasses
from typing import Any
from unittest import mock

from vllm.v1.core import kv_cache_utils

from kvbudget.planning import Cache

_NULL_BLOCKS = 1


def _specs(group: Any) -> list[Any]:
    """A group has a spec for each layer, one for all, or a bundle of them."""
    holder = getattr(group, "kv_cache_spec", group)
    by_layer = getattr(holder, "kv_cache_specs", None)
    return list(by_layer.values()) if by_layer is not None else [holder] * len(group.layer_names)


def block_bytes(worker_config: Any) -> int:
    """Groups overlay one another, so the widest sets a block's cost."""
    groups = [g for g in worker_config.kv_cache_groups if not getattr(g, "host_resident", False)]
    return max((sum(spec.page_size_bytes for spec in _specs(each)) for each in groups), default=0)


def describe(config: Any, pool: Any, block_cost: int, printed_tokens: int | None) -> Cache:
    """``pool`` is the scheduler's config of the cache."""
    model, blocks = config.model_config, pool.num_blocks

    def needed(length: int, groups: list[Any] = pool.kv_cache_groups) -> int:
        if not groups:
            return 0
        with mock.patch.object(model, "max_model_len", length):
            chosen = dataclasses.replace(pool, kv_cache_groups=groups)
            held: float = kv_cache_utils.get_max_concurrency_for_kv_cache_config(config, chosen)
        return round(int(blocks) / held)

    length = model.max_model_len
    admitted = needed(length)
    # Once its prompt has been read, a request has one token in flight.
    with mock.patch.object(config.scheduler_config, "max_num_batched_tokens", 1):
        held = needed(length)
    recurrent = [
        g for g in pool.kv_cache_groups if any("Mamba" in type(s).__name__ for s in _specs(g))
    ]
    others = [g for g in pool.kv_cache_groups if all(g is not each for each in recurrent)]
    sizes = [getattr(each, "kv_cache_spec", each).block_size for each in others]
    with mock.patch("vllm.config.model.logger"):  # It would log that this length is in use.
        longest = max(length, model.get_and_verify_max_len(None))
    concurrency, spare = blocks / admitted if admitted else 0.0, blocks - _NULL_BLOCKS - admitted
    return Cache(
        block_size=min(sizes, default=config.cache_config.block_size or 0),
        num_blocks=blocks,
        kv_tokens=int(concurrency * length) if printed_tokens is None else printed_tokens,
        max_concurrency=round(concurrency, 4),
        resident_requests=1 + max(0, spare) // held
        if held
        else config.scheduler_config.max_num_seqs,
        largest_model_len=max(
            length, bisect.bisect_right(range(1, longest + 1), blocks - _NULL_BLOCKS, key=needed)
        ),
        blocks_per_request=admitted,
        block_bytes=block_cost,
        state_bytes=block_cost * needed(length, recurrent),
    )
