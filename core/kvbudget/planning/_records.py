"""What a plan says. The fields are also the keys of ``kvbudget plan --json``."""

from collections.abc import Mapping
from typing import Literal

import attrs

Basis = Literal["exact", "measured", "emulated", "estimated", "given"]


@attrs.frozen(kw_only=True)
class Figure:
    """A size, the range in which the real one is expected, and how it is known."""

    bytes: int
    low: int
    high: int
    basis: Basis


@attrs.frozen(kw_only=True)
class Memory:
    """One rank's card. The fields from ``context`` on add up to ``total``.

    ``context`` is in use before the engine's baseline, and so outside ``requested``.
    ``activations`` includes workspaces, and ``non_torch`` whatever else the engine holds.
    A negative ``kv_cache`` or ``headroom`` is a shortfall.
    """

    total: Figure
    requested: Figure
    context: Figure
    weights: Figure
    activations: Figure
    non_torch: Figure
    graphs: Figure
    kv_cache: Figure
    headroom: Figure


@attrs.frozen(kw_only=True)
class Cache:
    """The block pool. The first four fields are as the engine would print them.

    ``resident_requests`` counts the full-length requests that the pool really holds, and
    ``largest_model_len`` is the longest context with which it would hold one. ``state_bytes`` is
    what each request takes for recurrent state, however short it is.
    """

    block_size: int
    num_blocks: int
    kv_tokens: int
    max_concurrency: float
    resident_requests: int
    largest_model_len: int
    blocks_per_request: int
    block_bytes: int
    state_bytes: int


@attrs.frozen(kw_only=True)
class Stage:
    """One rank of a pipeline stage."""

    layers: int
    parameter_bytes: int
    block_bytes: int


@attrs.frozen(kw_only=True)
class Advice:
    """Flags to append, with which the model was planned again and did fit.

    ``marginal`` means that it would not fit at the low end of the estimates.
    """

    args: tuple[str, ...]
    summary: str
    marginal: bool


@attrs.frozen(kw_only=True)
class Assumption:
    """Something that a dry run could not know, and what it does to a figure of ``Memory``.

    It adds ``bytes`` to the figure, and widens its range by the other two.
    """

    text: str
    figure: str = "activations"
    bytes: int = 0
    below_bytes: int = 0
    above_bytes: int = 0


@attrs.frozen(kw_only=True)
class Verdict:
    """Whether an engine starts. ``memory`` and ``cache`` are None where it did not get that far.

    When it does not, ``problem`` says why and ``shortfall_bytes`` by how much, if that is known.
    When it does, ``pin_args`` are the flags that fix the cache at its present size. ``settings``
    has the engine's defaults filled in, and ``cards`` counts those of the whole deployment.

    Only a dry run has the ``phase`` in which the engine stopped, the ``backends`` that it chose,
    and ``assumptions``.
    """

    fits: bool
    marginal: bool = False
    device: str
    engine: str
    settings: Mapping[str, int | float | str] = attrs.field(factory=dict, hash=False)
    memory: Memory | None = None
    cache: Cache | None = None
    stages: tuple[Stage, ...] = ()
    problem: str | None = None
    shortfall_bytes: int = 0
    advice: tuple[Advice, ...] = ()
    pin_args: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    cards: int = 1
    phase: str | None = None
    backends: tuple[str, ...] = ()
    assumptions: tuple[Assumption, ...] = ()


@attrs.frozen(kw_only=True)
class Plan(Verdict):
    """A verdict with all its figures. ``memory`` is the tightest rank's."""

    memory: Memory
    cache: Cache
