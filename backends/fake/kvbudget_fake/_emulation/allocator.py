"""torch's calls that look inside the caching allocator, or change how it behaves."""

import os
import re
from typing import Any

from kvbudget import MiB, UnsupportedError
from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._emulation.naming import check_index
from kvbudget_fake._emulation.reading import warn
from kvbudget_fake._emulation.session import Session

_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"


class Allocator:
    def __init__(self, session: Session) -> None:
        self._session, self._device = session, session.device

    def statistics(self, index: int) -> dict[str, Any]:
        check_index(index)
        return self._device.statistics()

    def reset_peaks(self, index: int) -> None:
        check_index(index)
        self._device.reset_peaks()

    def reset_totals(self, index: int) -> None:
        check_index(index)
        with self._device._turns:
            if self._device._statistics:
                self._device._statistics.reset_totals()

    def set_fraction(self, fraction: float, index: int) -> None:
        check_index(index)
        self._session.fraction = fraction
        limit = int(fraction * self._device.mem_get_info()[1])
        self._device._allocator.most_reserved = limit if fraction < 1 else None

    def raw_allocate(self, nbytes: int, stream_id: int) -> int:
        if handle := self._session.allocate(nbytes, stream_id):
            self._session.raw_blocks[handle.address] = handle
        return int(handle.address) if handle else 0

    def raw_release(self, address: int) -> None:
        if address and address not in self._session.raw_blocks:
            raise RuntimeError(f"invalid device pointer: {address:#x}")
        self._session.release(self._session.raw_blocks.pop(address, None))

    def snapshot(self, pool_id: tuple[int, ...] | None = None) -> dict[str, Any]:
        if pool_id and any(pool_id[:2]):
            raise UnsupportedError("a snapshot of one pool is not emulated; take a whole one")
        device = self._device
        with device._turns:
            requested = {block: handle.nbytes for handle, block in device._cached.items()}
            streams = {
                pool: stream
                for pools in device._allocator.pool_sets()
                for (stream, _), pool in pools.items()
            }
            runs: list[list[Block]] = []
            for block in (each for each in device._allocator.blocks() if each.mapped):
                if not (block.previous and block.previous.mapped):
                    runs.append([])
                runs[-1].append(block)
            segments = [_segment(run, streams[run[0].pool], requested) for run in runs]
        return {"segments": sorted(segments, key=lambda s: s["address"]), "device_traces": [[]]}

    def check_settings(self, text: str) -> None:
        """The fake's rules are fixed when it is made, so say where torch is asked for others."""
        settings = self._device.settings
        followed = {
            "backend": "native",
            "expandable_segments": str(settings.expandable_segments),
            "max_split_size_mb": str((settings.max_split_size_bytes or 0) // MiB),
        }
        for name, value in re.findall(r"(\w+)\s*:\s*(\[.*?\]|[^,\s]+)", text):
            if followed.get(name) != value and not name.startswith("pinned_"):
                warn(
                    f"the allocator setting {name}:{value} is ignored under emulation; a fake "
                    "takes its own, as in fake:l4,expandable_segments=true,max_split_size=128MiB"
                )

    def check_environment(self) -> None:
        self.check_settings(",".join(os.environ.get(name, "") for name in _VARIABLES))


def _segment(blocks: list[Block], stream: int, requested: dict[Any, int]) -> dict[str, Any]:
    used = sum(block.size for block in blocks if block.used)
    return {
        "device": 0,
        "address": blocks[0].address,
        "stream": stream,
        "segment_type": "small" if blocks[0].pool.small else "large",
        "total_size": sum(block.size for block in blocks),
        "allocated_size": used,
        "active_size": used,
        "requested_size": sum(requested.get(block, 0) for block in blocks),
        "frames": [],
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": requested.get(block, 0),
                "state": "active_allocated" if block.used else "inactive",
                "frames": [],
            }
            for block in blocks
        ],
    }
