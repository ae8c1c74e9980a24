"""torch's calls that look inside the caching allocator, or change how it behaves."""

from operator import itemgetter
from typing import Any

from kvbudget_fake._allocator.config import UNLIMITED
from kvbudget_fake._device.device import Device
from kvbudget_fake._device.history import History
from kvbudget_fake._emulation.session import Emulation


class Allocator:
    def __init__(self, emulation: Emulation) -> None:
        self._emulation, self._process = emulation, emulation.runtime.process

    def _device(self, ordinal: int) -> Device:
        return self._emulation.session(ordinal).device

    def _devices(self) -> list[Device]:
        return [self._device(each) for each in range(len(self._emulation.runtime.start()))]

    def statistics(self, ordinal: int) -> dict[str, Any]:
        return self._device(ordinal).statistics()

    def reset_peaks(self, ordinal: int) -> None:
        self._device(ordinal).reset_peaks()

    def reset_totals(self, ordinal: int) -> None:
        self._device(ordinal).controls.reset_totals()

    def empty_cache(self) -> None:
        for device in list(self._process.devices.values()):
            if device.context.is_open:
                device.empty_cache()

    def fraction(self, ordinal: int) -> float:
        return self._device(ordinal).context.allocator.config.fraction

    def set_fraction(self, fraction: float, ordinal: int) -> None:
        self._device(ordinal).controls.set_fraction(fraction)

    def backend(self) -> str:
        self._process.read_environment(for_good=False)
        return self._process.config.backend

    def settings(self) -> str:
        self._process.read_environment()
        return self._process.config.text

    def raw_allocate(self, nbytes: int, stream_id: int) -> int:
        session = self._emulation.session()
        if handle := session.allocate(nbytes, stream_id):
            session.raw_blocks[handle.address] = handle
        return int(handle.address) if handle else 0

    def raw_release(self, address: int) -> None:
        for session in self._emulation.sessions.values():
            if address in session.raw_blocks:
                return session.release(session.raw_blocks.pop(address))
        if address:
            raise RuntimeError(f"invalid device pointer: {address:#x}")
        return None

    def record_history(
        self,
        enabled: str | None,
        context: str | None,
        stacks: str,
        most: int,
        clear: bool = False,
        *_: object,
    ) -> None:
        if enabled not in (None, "state", "all") or context not in (None, "state", "alloc", "all"):
            raise RuntimeError(f"unknown history options {enabled!r} and {context!r}")
        for controls in (device.controls for device in self._devices()):
            earlier = controls.history
            if earlier and earlier.is_permanent:
                continue
            history = History(most, traces=enabled == "all", stacks=context) if enabled else None
            if history and earlier and not clear:
                history.continue_from(earlier)
            controls.record_history(history)

    def record_history_legacy(
        self, enabled: bool, context: bool, most: int, in_traces: bool, *_: object
    ) -> None:
        stacks = ("alloc" if in_traces else "state") if context else None
        self.record_history("all" if enabled else None, stacks, "python", most)

    def is_recording(self) -> bool:
        return self._emulation.session().device.controls.history is not None

    def metadata(self) -> str:
        history = self._emulation.session().device.controls.history
        return history.metadata if history else ""

    def set_metadata(self, text: str) -> None:
        for history in filter(None, (device.controls.history for device in self._devices())):
            history.metadata = text

    def snapshot(self, wanted: tuple[int, ...] | None = None) -> dict[str, Any]:
        pool = tuple(wanted[:2]) if wanted and any(wanted[:2]) else None
        parts = [device.controls.snapshot() for device in self._devices()]
        segments = [
            segment | {"device": ordinal}
            for ordinal, (own, _) in enumerate(parts)
            for segment in own
            if pool in (None, segment["segment_pool_id"])
        ]
        config = self._process.config
        limit = config.max_split_size
        return {
            "segments": sorted(segments, key=itemgetter("address")),
            "device_traces": [events for _, events in parts],
            "allocator_settings": {
                "PYTORCH_CUDA_ALLOC_CONF": config.text,
                "max_split_size": -1 if limit == UNLIMITED else limit,
                "garbage_collection_threshold": config.collection_threshold,
                "expandable_segments": config.expandable,
            },
            "external_annotations": [],
        }
