"""Copies and fills by address. The values on a card are kept in torch's tensors."""

import ctypes
import importlib
from typing import Any

from kvbudget_fake._device.notices import warn
from kvbudget_fake._driver.ledger import LOWEST_CARD_ADDRESS


def _on_card(address: int, nbytes: int) -> Any:
    importlib.import_module("torch")
    from kvbudget_fake._emulation.foreign import bytes_at

    return bytes_at(address, nbytes)


def _store(address: int, nbytes: int, values: Any) -> None:
    import torch

    from kvbudget_fake._emulation.distributed.ranks import write
    from kvbudget_fake._emulation.session import current_emulation

    def step() -> None:
        with torch._C.DisableTorchFunction():
            write(target, [values(torch)])

    if target := _on_card(address, nbytes):
        current_emulation().queue(step)


def forget(address: int) -> None:
    """Make the values of the allocation at an address unknown."""
    _store(address, 1, lambda torch: None)


def fill(address: int, byte: int, nbytes: int) -> None:
    def values(torch: Any) -> Any:
        return torch.tensor(byte, dtype=torch.uint8).as_strided((nbytes,), (0,))

    _store(address, nbytes, values)


def copy(target: int, source: int, nbytes: int) -> None:
    def values(torch: Any) -> Any:
        if source < LOWEST_CARD_ADDRESS:
            host = (ctypes.c_char * nbytes).from_address(source)
            return torch.frombuffer(host, dtype=torch.uint8)
        operand = _on_card(source, nbytes)
        return operand.read().clone() if operand and operand.known else None

    if not nbytes:
        return
    if target >= LOWEST_CARD_ADDRESS:
        _store(target, nbytes, values)
    elif source < LOWEST_CARD_ADDRESS:
        ctypes.memmove(target, source, nbytes)
    elif (found := values(importlib.import_module("torch"))) is not None:
        ctypes.memmove(target, (found := found.contiguous()).data_ptr(), nbytes)
    else:
        warn("a copy of unknown values to the host gives NaN, or integers with every bit set")
        ctypes.memset(target, 0xFF, nbytes)
