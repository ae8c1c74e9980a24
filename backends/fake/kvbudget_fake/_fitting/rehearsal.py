"""The fake's side of `kvbudget fit`."""

from pathlib import Path

import attrs

from kvbudget.fitting import Recording
from kvbudget_fake._fitting.replay import read_recording
from kvbudget_fake._fitting.standing import inheritance
from kvbudget_fake._settings import Settings


@attrs.frozen
class Rehearsal:
    settings: Settings

    def environment(self, folder: Path, total_bytes: int) -> dict[str, str]:
        return inheritance(attrs.evolve(self.settings, total_bytes=total_bytes), folder)

    def recording(self, folder: Path, total_bytes: int) -> Recording | None:
        return read_recording(folder, total_bytes)
