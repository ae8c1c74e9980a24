"""One server's start, and the values that its file leaves open."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

import attrs

from kvbudget._errors import InputError
from kvbudget.launches._secrets import hide, secrets_in
from kvbudget.planning._logged import LoggedStart

# No argument or variable can hold a NUL, so that marks a value which is not known.
_UNRESOLVED = re.compile("\0([^\0]*)\0")


def unresolved(name: str) -> str:
    return f"\0{name}\0"


def unresolved_in(text: str) -> list[str]:
    return _UNRESOLVED.findall(text)


def unresolved_error(names: Sequence[str]) -> InputError:
    return InputError(
        f"cannot tell the value of {', '.join(dict.fromkeys(names))}; set it before `kvbudget`, or "
        "write the value into the file"
    )


def left_out(source: str) -> str:
    return f"The variables of {source} are left out, as it is not here."


class Variables(Mapping[str, str]):
    """An environment in which a value that is not known is an error only once it is read."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        if names := unresolved_in(self._values[name]):
            raise unresolved_error(names)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Launch:
    """``words`` are the model and the flags, and ``variables`` those that the command sets.

    ``engines`` are the plugins that it could mean, and ``release`` the version that its image or
    log gives; either may be unknown. A server in a ``container`` has no other variables, and sees
    the host's paths through ``mounts``. ``files`` has the text of those that its file writes.
    ``cards`` is how many the server is granted, and ``card_ids`` names those that it holds while
    the file's other servers run.
    """

    name: str = ""
    words: tuple[str, ...]
    variables: Mapping[str, str] = attrs.field(factory=dict)
    engines: tuple[str, ...] = ()
    release: str | None = None
    device: str | None = None
    cards: int | None = None
    card_ids: tuple[str, ...] = ()
    container: bool = False
    image: str = ""
    mounts: Mapping[str, str] = attrs.field(factory=dict)
    files: Mapping[str, str] = attrs.field(factory=dict)
    folder: str = ""
    logged: LoggedStart | None = None
    notes: tuple[str, ...] = ()

    def environment(self, host: Mapping[str, str]) -> Mapping[str, str]:
        return Variables(self.variables if self.container else {**host, **self.variables})

    def without_secrets(self, text: str) -> str:
        return hide(text, secrets_in([*self.words, *self.files.values()], self.variables))

    def on_host(self, path: str) -> str:
        """Follow a path in the container to the host, if it is mounted."""
        inside = PurePosixPath(path)
        for target in sorted(self.mounts, key=len, reverse=True):
            if inside.is_relative_to(target) and not unresolved_in(self.mounts[target]):
                return str(self.mounts[target] / inside.relative_to(target))
        return path
