"""The generation of a card, by which vLLM chooses kernels."""

from kvbudget import MiB
from kvbudget.cards import Card


def cuda_generation(card: Card) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA card, where it is known."""
    return card.compute_capability if card.platform == "cuda" else None


def cuda_major(card: Card) -> int | None:
    generation = cuda_generation(card)
    return generation[0] if generation else None


def assumed_capability(card: Card) -> tuple[int, int]:
    """A bare size is planned with Hopper's kernels."""
    return card.compute_capability or (9, 0)


def blas_workspace_bytes(card: Card) -> int:
    """What torch gives cuBLAS for each stream."""
    return (32 if assumed_capability(card) >= (9, 0) else 8) * MiB
