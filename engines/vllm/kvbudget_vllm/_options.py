"""A release's flags or variables, each marked harmless or given to a feature that moves memory.

A name is written ``name[/count][~][=pattern]``, without a flag's hyphens:

- ``/0`` is a switch, ``/+`` takes several values and ``/?`` at most one.
- A feature's name is refused until it is modelled, by a field of ``Settings`` or ``Variables``.
- ``=pattern`` matches the values with which it changes nothing. A switch changes nothing when off.
- ``~`` only tunes its feature, and so changes nothing until a part of that feature is modelled.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import attrs

_WORD = re.compile(r"([\w-]+)(?:/([0+?]))?(~)?(?:=(.*))?")


class Option(NamedTuple):
    """``nargs`` counts values as argparse does. A harmless option has no ``feature``."""

    nargs: int | str | None
    feature: str | None
    neutral: str | None
    only_tunes: bool


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Options:
    """What a release adds to an ``earlier`` one's names, or marks anew, and what it ``drops``."""

    earlier: "Options | None" = None
    harmless: str = ""
    features: Mapping[str, str] = attrs.field(factory=dict)
    drops: str = ""

    def revised(
        self, *, harmless: str = "", features: Mapping[str, str] | None = None, drops: str = ""
    ) -> "Options":
        return Options(earlier=self, harmless=harmless, features=features or {}, drops=drops)

    @functools.cached_property
    def known(self) -> dict[str, Option]:
        """This release's names, and those that it or an earlier one dropped."""
        return (self.earlier.known if self.earlier else {}) | self._own

    @functools.cached_property
    def dropped(self) -> set[str]:
        before = self.earlier.dropped - self._own.keys() if self.earlier else set()
        return before | set(self.drops.split())

    @functools.cached_property
    def _own(self) -> dict[str, Option]:
        lists = [(None, self.harmless), *self.features.items()]
        return dict(each for feature, words in lists for each in _read(words, feature))

    def has(self, name: str) -> bool:
        return name in self.known and name not in self.dropped

    def unmodelled(self, modelled: Collection[str]) -> dict[str, Option]:
        """The other names. One that tunes a feature of which nothing is modelled is harmless."""
        started = {self.known[name].feature for name in modelled if name in self.known}
        return {
            name: option._replace(feature=None)
            if option.only_tunes and option.feature not in started
            else option
            for name, option in self.known.items()
            if name not in modelled
        }


def _read(words: str, feature: str | None) -> Iterator[tuple[str, Option]]:
    for name, count, tunes, neutral in _WORD.findall("\n".join(words.split())):
        nargs = 0 if count == "0" else count or None
        yield name, Option(nargs, feature, neutral or None, bool(tunes))
