"""What a dry run asks of an engine, and of the backend that stands in for its cards."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import attrs

from kvbudget._cards import Card
from kvbudget.planning._records import Verdict

if TYPE_CHECKING:
    from kvbudget.planning.emulated._environments import Installer
    from kvbudget.planning.emulated._host import Host


@attrs.frozen(kw_only=True)
class ModelFolder:
    """A folder that the engine can read as a model. Its weights may be only their headers."""

    path: str
    warnings: Sequence[str] = ()


@attrs.frozen(kw_only=True)
class Job:
    """One start-up. ``args`` are the engine's flags, and the rest is as for ``dry_run``.

    Paths among the flags are relative to ``working_folder``, which is not the engine's.
    """

    model: str
    args: Sequence[str]
    working_folder: str
    offline: bool
    cold: bool
    advice: bool
    run_model_code: bool
    all_graphs: bool
    snapshot: bool


class Runner(Protocol):
    """An engine's side of a dry run. Importing its module must not import the engine."""

    @property
    def distribution(self) -> str:
        """The package whose version is the engine's release."""

    def check_card(self, card: Card, /) -> None:
        """Raise ``UnsupportedError`` for a card whose platform has no stand-ins."""

    def disk_bytes(self, release: str, /) -> int:
        """Say about how large an environment is. Raise for a release that cannot run."""

    def install(self, installer: "Installer", release: str, /) -> None:
        """Fill an empty environment with that release."""

    def variables(self, given: Mapping[str, str], /) -> Mapping[str, str]:
        """Give the variables to set on top of the user's."""

    def load(self, host: "Host", /, *, for_many: bool) -> None:
        """In the engine's process, import it; ``for_many`` jobs, also what most of them would."""

    def start(self, host: "Host", job: Job, /) -> Verdict:
        """Start it. The process ends afterwards, so nothing needs to be undone."""


class Remark(NamedTuple):
    """Where a simulation departed from a real card.

    It read a ``value`` that it did not know, took a ``size`` for zero, or left out a kernel's own
    ``scratch`` memory. It worked out a kernel's ``workspace`` from shapes. A ``library`` failed to
    load, or an operator was ``missing``.
    """

    kind: Literal["value", "size", "scratch", "workspace", "library", "missing", "other"]
    subject: str


class Simulation(Protocol):
    """What a backend's ``simulate(card)`` returns, having made this process one rank for good."""

    @property
    def device(self) -> Any:
        """The rank's card."""

    @property
    def remarks(self) -> Sequence[Remark]: ...

    def remark(self, remark: Remark, /) -> None: ...

    def on_communicator(self, callback: Callable[[], object], /) -> None:
        """Call back whenever a real rank would make a communicator."""

    def on_import(self, module: str, action: Callable[[Any], object], /) -> None:
        """Give a module to ``action`` as soon as it has been imported."""

    def add_rule(self, name: str, rule: Callable[..., Any], /) -> None:
        """Have ``rule`` stand for a compiled operator. It gets the arguments as attributes."""

    def borrow(self, tensor: Any, /) -> Any:
        """Give a tensor on the card over another's memory."""

    def forget(self, tensor: Any, /) -> None:
        """Make a tensor's values unknown."""

    def forking(self, ranks: Sequence[int] = (), /) -> AbstractContextManager[None]:
        """Let processes forked in the block use the card, each as a copy of its own.

        Like spawned workers, all then take the allocator's settings from the present variables.
        Those that become these ``ranks`` can send host tensors to one another.
        """

    def record_history(self) -> None: ...

    def history(self) -> dict[str, Any]:
        """Give the allocator's history, as torch's memory viewer takes it."""
