"""What an engine is asked, and what it owes in return."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, cast

import attrs

from kvbudget._cards import Card
from kvbudget._profile import Profile
from kvbudget.planning._flags import Flags
from kvbudget.planning._records import Plan

_Result = TypeVar("_Result")


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Request:
    """All of a question but the engine's own settings.

    ``model`` is a folder, a config file or a Hub id. ``measured`` means that ``card`` was read from
    a real device, whose ``context_bytes`` then include other processes. ``offline``, ``cold``,
    ``profile`` and ``advice`` are as for ``plan``. ``correction_bytes`` is how much more a log
    shows a rank to take than the estimates do; ``divide_card`` adds it.
    """

    model: str
    card: Card
    measured: bool = False
    environment: Mapping[str, str] = attrs.field(factory=dict)
    offline: bool = False
    cold: bool = True
    profile: Profile | None = None
    advice: bool = True
    correction_bytes: int = 0
    _results: dict[Hashable, Any] = attrs.field(factory=dict)

    def reuse(self, function: Callable[..., _Result], *arguments: Hashable) -> _Result:
        """Call a pure function once for these arguments, however many settings are tried."""
        key = function, arguments
        if key not in self._results:
            self._results[key] = function(*arguments)
        return cast(_Result, self._results[key])


class Engine(Protocol):
    """One release of an inference engine.

    An entry point in ``kvbudget.engines.v1`` names one, or a sequence of them with the newest
    first. Each one's ``name`` is the entry point's, or that with a hyphen and a version.

    To offer a dry run, it also has ``dry_run_platforms``, and a ``dry_runner`` that names a
    ``kvbudget.planning.emulated.Runner`` as ``"module:attribute"``.
    """

    @property
    def name(self) -> str: ...

    @property
    def title(self) -> str:
        """What the engine is called in a sentence."""

    @property
    def platforms(self) -> Sequence[str]:
        """The values of ``Card.platform`` that it serves. A bare size is of the first."""

    @property
    def flags(self) -> Flags: ...

    def defaults(self, card: Card, /) -> Mapping[str, Any]:
        """Give what a profile run takes on this card, whatever the model.

        The keys are ``gpu_memory_utilization``, ``max_num_batched_tokens`` and ``max_num_seqs``.
        Only ``kvbudget profile`` asks, so an engine that has no profile run may leave this out.
        """

    def plan(self, request: Request, settings: Any, /) -> Plan:
        """Plan with ``settings``, an instance of ``flags.settings``.

        A model that does not fit is a result. Raise ``InputError`` for what the engine would
        refuse, and ``UnsupportedError`` for what is not modelled. The plan's ``settings`` must
        have ``max_model_len`` and ``gpu_memory_utilization``, whatever the engine calls them.
        """
