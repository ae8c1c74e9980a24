"""What each process of a command tells `kvbudget fit` or `kvbudget run`."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from kvbudget_fake._device import notices
from kvbudget_fake._device.process import Process, device_listeners
from kvbudget_fake._launching.handover import Handover
from kvbudget_fake._recording import snapshots
from kvbudget_fake._recording.trace import Trace


class Reporter:
    def __init__(self, folder: Path, process: Process, handover: Handover) -> None:
        self.trace = Trace(folder)
        self.recorder = None
        self._process, self._takes_snapshot = process, handover.snapshots
        self._note_process()
        os.register_at_fork(after_in_child=self._note_process)
        notices.listeners.append(functools.cache(self.trace.add_warning))
        if handover.records:
            from kvbudget_fake._recording.recorder import Recorder

            self.recorder = Recorder(self.trace, process.machine)
            device_listeners.append(self.recorder.follow)
        if handover.snapshots:
            process.on_open.append(snapshots.start_history)

    def _note_process(self) -> None:
        self.trace.add_process(os.getpid())

    def finish(self) -> None:
        if self.recorder:
            self.recorder.stop()  # What the interpreter frees as it ends was left behind.
        if self._takes_snapshot:
            with suppress(FileNotFoundError):  # The run is over.
                snapshots.save_part(self._process, self.trace.folder)
