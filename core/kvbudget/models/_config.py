"""Checked access to the fields of a ``config.json``."""

from collections.abc import Collection, Mapping
from typing import Any

from kvbudget._errors import InputError

MOST_LAYERS = 4096
_LARGEST_FIELD = 1 << 27


class Config:
    """One section of a config. A null field counts as absent unless a reader says otherwise.

    ``aliases`` gives other spellings of a field, and ``ignored`` spellings count as absent. The
    keys that were asked for collect in ``read``.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        *,
        name: str = "config.json",
        defaults: Mapping[str, Any] | None = None,
        aliases: Mapping[str, tuple[str, ...]] | None = None,
        ignored: Collection[str] = (),
    ) -> None:
        self.fields = fields
        self.name = name
        self.read: set[str] = set()
        self._defaults = defaults or {}
        self._aliases = aliases or {}
        self._ignored = ignored

    def get(self, key: str) -> Any:
        spellings = (key, *self._aliases.get(key, ()))
        self.read.update(spellings)
        for spelling in spellings:
            if self.fields.get(spelling) is not None and spelling not in self._ignored:
                return self.fields[spelling]
        return self._defaults.get(key)

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key)
        if value is not None:
            return self.checked_size(key, value, least=least)
        if default is None:
            raise InputError(f"{self.name} has no {key!r}; use the model's complete config")
        return default

    def optional_size(self, key: str) -> int | None:
        """A size that null or zero switches off, even where the family has a default."""
        value = self.get(key)
        if not value or self.fields.get(key, value) is None:
            return None
        return self.checked_size(key, value)

    def checked_size(self, key: str, value: object, *, least: int = 1) -> int:
        most = MOST_LAYERS if key == "num_hidden_layers" else _LARGEST_FIELD
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, value, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST_FIELD:
            raise self.invalid(key, value, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value not in (None, True, False):
            raise self.invalid(key, value, "true or false")
        return bool(value)

    def text(self, key: str) -> str:
        return str(self._typed(key, str, "a string") or "")

    def items(self, key: str) -> list[Any]:
        """A list of names or numbers, empty if absent."""
        values = self._typed(key, list, "a list") or []
        if not all(isinstance(value, str | int) for value in values):
            raise self.invalid(key, values, "a list of names or whole numbers")
        return list(values)

    def per_layer(self, key: str, layer_count: int) -> list[Any]:
        """A list with an entry for each layer, empty if absent."""
        values = self.items(key)
        if values and len(values) < layer_count:
            raise InputError(
                f"{self.name} lists {len(values)} layers in {key!r} but has {layer_count}; "
                "make the two agree"
            )
        return values[:layer_count]

    def section(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Config":
        fields = self._typed(key, dict, "an object") or {}
        return Config(fields, name=f"{key} in {self.name}", defaults=defaults)

    def invalid(self, key: str, value: object, expected: str) -> InputError:
        return InputError(f"{key!r} in {self.name} must be {expected}, not {value!r:.60}")

    def _typed(self, key: str, kind: type, expected: str) -> Any:
        value = self.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.invalid(key, value, expected)
        return value
