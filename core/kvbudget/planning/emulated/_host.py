"""What an engine's runner is given in its own process."""

import json
import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from kvbudget._cards import Card
from kvbudget._errors import InputError
from kvbudget._profile import Profile
from kvbudget._units import GiB, MiB
from kvbudget.planning._records import Assumption
from kvbudget.planning.emulated._confinement import end_with_parent
from kvbudget.planning.emulated._contract import ModelFolder, Simulation
from kvbudget.planning.emulated._wire import send

_MOST_NAMED = 4
# How each kind of remark is worded, and how far it may raise the activations.
_REMARKS = {
    "value": ("Unknown values were read as 0, or as 1 if floats, in {}.", 32 * MiB),
    "size": ("Sizes that only compiled code knows were read as 0: {}.", 256 * MiB),
    "scratch": ("What these kernels allocate for themselves is not counted: {}.", GiB),
    "workspace": ("These kernels' workspaces were worked out from shapes: {}.", 256 * MiB),
    "library": ("The engine may have chosen other kernels, as these did not load: {}.", GiB),
    "other": ("{}.", 32 * MiB),
}


class Host:
    """``engine`` is the name and release of the one that is installed.

    ``measured`` is as for ``Request``, and ``folder`` is emptied after the session.
    """

    def __init__(
        self,
        *,
        engine: str,
        card: Card,
        measured: bool,
        simulation: Simulation,
        folder: Path,
        pipes: tuple[IO[str], IO[str]],
    ) -> None:
        self.engine, self.card, self.measured = engine, card, measured
        self.simulation, self.folder = simulation, folder
        self.phase = "import"
        self._orders, self._replies = pipes
        self._assumptions: dict[Assumption, None] = {}

    def begin(self, phase: str) -> None:
        if phase != self.phase:
            self.phase = phase
            send(self._replies, phase=phase)

    def fetch_model(self, name: str, revision: str | None = None) -> ModelFolder:
        """Ask for a folder, a config file or a Hub id, since this process reaches no network."""
        send(self._replies, fetch=[name, revision])
        answer = json.loads(self._orders.readline())
        if "error" in answer:
            raise InputError(answer["error"])
        return ModelFolder(**answer["folder"])

    def assume(self, assumption: Assumption) -> None:
        self._assumptions[assumption] = None

    def assumptions(self) -> tuple[Assumption, ...]:
        """Give the runner's own, and the simulation's."""
        return (*self._assumptions, *self._remarked())

    def fork(self, ranks: Sequence[int]) -> int:
        """Become one process for each rank, each on a card of its own. Return this one's place."""
        with self.simulation.forking(ranks):
            for place in range(1, len(ranks)):
                if os.fork() == 0:
                    end_with_parent()
                    self._replies = Path(os.devnull).open("w")  # noqa: SIM115
                    return place
        return 0

    def keep(self, profile: Profile | None, histories: Sequence[dict[str, Any]]) -> None:
        """Hand over what ``save`` and ``snapshot`` ask for. Each history becomes one device's."""
        if profile:
            send(self._replies, profile=profile.to_json())
        if histories:
            segments = [
                segment | {"device": index}
                for index, history in enumerate(histories)
                for segment in history["segments"]
            ]
            traces = [history["device_traces"][0] for history in histories]
            whole = {"segments": segments, "device_traces": traces}
            (self.folder / "snapshot").write_bytes(pickle.dumps(whole))

    def _remarked(self) -> Iterator[Assumption]:
        for kind, (wording, above_bytes) in _REMARKS.items():
            subjects = [each.subject for each in self.simulation.remarks if each.kind == kind]
            if rest := subjects[_MOST_NAMED:]:
                subjects[_MOST_NAMED:] = [f"and {len(rest)} more"]
            if subjects:
                text = wording.format("; ".join(subjects))
                yield Assumption(text=text[0].upper() + text[1:], above_bytes=above_bytes)
