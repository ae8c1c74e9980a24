"""Sizes as vLLM's logs print them: a bare number, with at most two decimals."""

from kvbudget._units import GiB, KiB, MiB


def format_kib(b: float) -> str:
    return str(round(b / KiB, 2))


def format_mib(b: float) -> str:
    return str(round(b / MiB, 2))


def format_gib(b: float) -> str:
    return str(round(b / GiB, 2))
