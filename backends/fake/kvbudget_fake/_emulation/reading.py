"""The policy for code that asks for values on the host."""

from collections.abc import Iterable

import torch

from kvbudget import UnsupportedError
from kvbudget_fake._device.notices import calling_line, warn
from kvbudget_fake._emulation.contents import ZERO, Operand
from kvbudget_fake._emulation.session import current_emulation

_WHY_UNKNOWN = (
    "the emulated device keeps no values for tensors above 4 MiB, beyond 256 MiB in all, written "
    "by a kernel that it cannot run, or computed from such tensors"
)


def require_values(operands: Iterable[Operand], purpose: str) -> None:
    emulation = current_emulation()
    emulation.refuse_while_capturing(purpose)
    for unknown in (each for each in operands if not each.known):
        if not emulation.assumes_values:
            raise UnsupportedError(
                f"{purpose} needs values that are unknown: {_WHY_UNKNOWN}; use smaller tensors "
                "here, keep this step off the device, or give the card the option values=assumed"
            )
        # A float that is read is often a scale, which must not be zero.
        is_float = unknown.layout.dtype.is_floating_point
        one = torch.ones((), device="cpu").to(unknown.layout.dtype)
        unknown.contents.become(one if is_float else ZERO)
        unknown.contents.assumed = True
        warn(f"{purpose} takes unknown values for {int(is_float)} at {calling_line()}")


def host_values(source: Operand, purpose: str) -> torch.Tensor:
    """Read an operand. Unless values are assumed, unknown floats are NaN, and others an error."""
    dtype, emulation, known = source.layout.dtype, current_emulation(), source.known
    if not (known or emulation.assumes_values) and (dtype.is_floating_point or dtype.is_complex):
        emulation.refuse_while_capturing(purpose)
        warn_of_nan(purpose)
        return torch.tensor(torch.nan).to(dtype).expand(source.layout.shape)
    require_values([source], purpose)
    if known and source.contents.assumed:
        warn(
            f"{purpose} gives an assumed value: unknown ones count as finite, and choices among "
            "them are made up"
        )
    return source.read()


def warn_of_nan(purpose: str, result: str = "NaN") -> None:
    warn(f"{purpose} gives {result}: {_WHY_UNKNOWN}")
