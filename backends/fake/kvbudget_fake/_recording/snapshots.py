"""One memory snapshot of a whole run, from a part that each process saves as it exits."""

import os
import pickle
from operator import itemgetter
from pathlib import Path
from typing import Any

from kvbudget_fake._device.device import Device
from kvbudget_fake._device.history import History
from kvbudget_fake._device.process import Process

MOST_EVENTS = 500_000
_PROCESS_SPAN = 1 << 46


def start_history(device: Device) -> None:
    history = History(MOST_EVENTS, traces=True, stacks="all")
    history.is_permanent = True
    device.controls.record_history(history)


def save_part(process: Process, folder: Path) -> None:
    cards = {
        index: device.controls.snapshot()
        for index, device in process.devices.items()
        if device.context.is_open
    }
    if cards:
        part = folder / f"unfinished-{os.getpid()}"
        part.write_bytes(pickle.dumps(cards))
        part.rename(folder / f"snapshot-{os.getpid()}")


def merge_parts(folder: Path, count: int) -> dict[str, Any]:
    """Each process has the same addresses, so those that share a card are moved apart."""
    segments: list[dict[str, Any]] = []
    traces: list[list[dict[str, Any]]] = [[] for _ in range(count)]
    sharers = [0] * count
    for part in sorted(folder.glob("snapshot-*")):
        for index, (own_segments, events) in pickle.loads(part.read_bytes()).items():
            blocks = [block for segment in own_segments for block in segment["blocks"]]
            for record in (*own_segments, *blocks, *events):
                for key in record.keys() & {"address", "addr"}:
                    record[key] += sharers[index] * _PROCESS_SPAN
            sharers[index] += 1
            segments += [segment | {"device": index} for segment in own_segments]
            traces[index] += events
    return {
        "segments": sorted(segments, key=itemgetter("address")),
        "device_traces": [sorted(events, key=itemgetter("time_us")) for events in traces],
    }
