"""Rules that take an operator's arguments by name, since releases add and reorder them."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kvbudget_fake._emulation.rules import register_rule


class Arguments(SimpleNamespace):
    """``call[0]`` is the first argument. One that this release's operator lacks is None."""

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, position: int) -> Any:
        return list(vars(self).values())[position]


@functools.cache
def _defaults(name: str) -> dict[str, Any]:
    namespace, _, operator = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), operator, None)
    parameters = getattr(packet, packet.overloads()[0])._schema.arguments if packet else ()
    return {each.name: each.default_value for each in parameters}


def add_rule(name: str, rule: Callable[[Any], Any]) -> None:
    def by_name(*args: Any, **kwargs: Any) -> Any:
        defaults = _defaults(name)
        names = [*defaults, *(f"_{position}" for position in range(len(args)))]
        return rule(Arguments(**defaults | dict(zip(names, args, strict=False)) | kwargs))

    register_rule(name, on_the_host=True)(by_name)
