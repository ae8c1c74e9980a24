"""What SGLang asks of a card."""

from typing import NamedTuple

from kvbudget import InputError, MiB
from kvbudget.cards import Card


class Hardware(NamedTuple):
    """``generation`` is an NVIDIA card's major compute capability, and 0 for AMD's."""

    amd: bool
    gfx950: bool
    generation: int
    board_mib: float

    @property
    def hopper(self) -> bool:
        return self.generation == 9

    @property
    def sm100(self) -> bool:
        """Blackwell's data-centre cards, whose kernels the other Blackwell cards lack."""
        return self.generation == 10

    @property
    def blackwell(self) -> bool:
        return self.generation >= 10


def hardware_of(card: Card) -> Hardware:
    """A bare size is planned with Hopper's kernels."""
    amd = card.platform == "rocm"
    if not amd and (card.compute_capability or (9, 0)) < (7, 5):
        raise InputError(f"SGLang needs compute capability 7.5 or above, which {card.name} lacks")
    return Hardware(
        amd=amd,
        gfx950=card.architecture == "gfx950",
        generation=0 if amd else (card.compute_capability or (9, 0))[0],
        board_mib=round(max(card.board_bytes or 0, card.total_bytes) / MiB),
    )
