"""What the allocator cannot see, from a card's overheads, and how far each estimate may be out."""

from kvbudget._cards import Card
from kvbudget._units import MiB
from kvbudget.planning._contract import Request
from kvbudget.planning._records import Basis, Figure

_CONTEXT_BYTES = 512 * MiB
_LIBRARY_ERROR_BYTES = 192 * MiB
# Neither takes more than one part in so many of a card.
_COMMUNICATOR_SHARE, _STACK_SHARE = 48, 336


def known(nbytes: int, basis: Basis) -> Figure:
    return Figure(bytes=nbytes, low=nbytes, high=nbytes, basis=basis)


def around(nbytes: int, below: float, above: float) -> Figure:
    """An estimate that may be so many bytes lower or higher."""
    low, high = max(0, nbytes - int(below)), nbytes + int(above)
    return Figure(bytes=nbytes, low=min(low, nbytes), high=high, basis="estimated")


def added(*figures: Figure) -> Figure:
    bases = {figure.basis for figure in figures}
    return Figure(
        bytes=sum(figure.bytes for figure in figures),
        low=sum(figure.low for figure in figures),
        high=sum(figure.high for figure in figures),
        basis="estimated" if "estimated" in bases else figures[0].basis,
    )


def estimate_context(request: Request, ranks: int, communicators: int = 1) -> Figure:
    """What is in use when an engine takes its baseline: a context, and any communicators."""
    card = request.card
    used = card.context_bytes
    if used is None:  # It grows with the card's multiprocessors.
        used = min(_CONTEXT_BYTES, card.total_bytes // 64)
    alone = known(used, "measured") if request.measured else around(used, used // 4, used // 4)
    joined = [estimate_communicator(card, first=not n) for n in range(communicators * (ranks > 1))]
    return added(alone, *(each for each in joined if each.bytes))


def estimate_communicator(card: Card, *, first: bool) -> Figure:
    """A rank's first one also loads the library's kernels."""
    nbytes = min(card.overheads.communicator_bytes, card.total_bytes // _COMMUNICATOR_SHARE)
    nbytes //= 1 if first else 2
    return around(nbytes, nbytes / 2, nbytes / 2)


def estimate_non_torch(card: Card, ranks: int) -> Figure:
    """What kernels, library handles and collectives take after the baseline."""
    overheads = card.overheads
    collectives = overheads.collective_bytes * (ranks - 1).bit_length()
    # Each resident thread has a stack, and a smaller card has fewer threads.
    stacks = min(overheads.stack_bytes, card.total_bytes // _STACK_SHARE) * (ranks == 1)
    error = _LIBRARY_ERROR_BYTES + collectives + overheads.host_bytes
    nbytes = overheads.library_bytes + stacks + collectives + overheads.host_bytes
    return around(nbytes, error, error + collectives)


def estimate_multicast(card: Card, buffers: int) -> Figure:
    """What so many buffers for all-reduce take. Cards with no switch between them make none."""
    size = card.overheads.multicast_bytes
    return around(buffers * size, buffers * size, size) if buffers * size else known(0, "exact")


def estimate_graphs(card: Card, *, graphs: int, layers: int, sequences: int) -> Figure:
    """What so many captured graphs take. ``sequences`` is the batch of any that cover attention."""
    if not graphs:
        return known(0, "exact")
    overheads = card.overheads
    nbytes = overheads.graph_base_bytes + overheads.graph_layer_bytes * layers * graphs
    nbytes += overheads.graph_sequence_bytes * sequences
    low, high = overheads.graph_range
    return around(nbytes, (1 - low) * nbytes, (high - 1) * nbytes)
