"""The policy for code that asks for values on the host."""

from collections.abc import Iterable

import torch

from kvbudget import UnsupportedError
from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation.contents import Operand
from kvbudget_fake._emulation.session import current_emulation

_WHY_UNKNOWN = (
    "the emulated device keeps no values for tensors above 4 MiB, beyond 256 MiB in all, or "
    "computed from such tensors"
)


def require_values(operands: Iterable[Operand], purpose: str) -> None:
    current_emulation().refuse_while_capturing(purpose)
    if not all(each.known for each in operands):
        raise UnsupportedError(
            f"{purpose} needs values that are unknown: {_WHY_UNKNOWN}; use smaller tensors here, "
            "or keep this step off the device"
        )


def host_values(source: Operand, purpose: str) -> torch.Tensor:
    """Read an operand. Unknown floats are NaN, with a warning; other unknowns are an error."""
    dtype = source.layout.dtype
    if not source.known and (dtype.is_floating_point or dtype.is_complex):
        current_emulation().refuse_while_capturing(purpose)
        warn_of_nan(purpose)
        return torch.tensor(torch.nan).to(dtype).expand(source.layout.shape)
    require_values([source], purpose)
    if source.contents.assumed:
        warn(
            f"{purpose} gives an assumed value: unknown ones count as finite, and choices among "
            "them are made up"
        )
    return source.read()


def warn_of_nan(purpose: str, result: str = "NaN") -> None:
    warn(f"{purpose} gives {result}: {_WHY_UNKNOWN}")
