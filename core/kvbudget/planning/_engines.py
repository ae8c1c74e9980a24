"""Finding engines through their entry points."""

from collections.abc import Sequence
from contextlib import suppress

from kvbudget._cards import Card
from kvbudget._errors import BackendUnavailableError, InputError, UnsupportedError
from kvbudget._registry.catalogue import list_cards
from kvbudget._registry.plugins import ENGINES
from kvbudget.planning._cards import read_card
from kvbudget.planning._contract import Engine
from kvbudget.protocols import Device

_MEMBERS = ("name", "title", "platforms", "flags", "plan")


def list_engines() -> list[Engine]:
    """Give every release of every engine that loads, each engine's newest first."""
    return [engine for releases in engines_by_plugin().values() for engine in releases]


def choose_engine(name: str | None, device: str | Device | None = None) -> Engine:
    """Give the engine of that name, or with no name the one that suits the device."""
    return engine_and_card(name, device)[0] if name is None else _named(name)


def engine_and_card(
    engine: str | Engine | None, device: str | Device | None
) -> tuple[Engine, Card, bool]:
    """Settle both, and say whether the card was measured."""
    if engine is None:
        card, measured = read_card(device)
        return _default(card), card, measured
    if isinstance(engine, str):
        engine = _named(engine)
    card, measured = read_card(device, engine.platforms[0])
    if card.platform not in engine.platforms:
        others = " or ".join(_serving(card.platform))
        raise UnsupportedError(
            f"{engine.name} does not serve {card.name}, whose platform is {card.platform}; "
            + (f"choose --engine {others}" if others else "install an engine plugin that does")
        )
    return engine, card, measured


def _releases(plugin: str) -> Sequence[Engine]:
    try:
        loaded = ENGINES.load(plugin)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"the engine {plugin} cannot load: {error}") from error
    releases = loaded if isinstance(loaded, Sequence) else [loaded]
    if not releases or not all(_has(each, name) for each in releases for name in _MEMBERS):
        raise BackendUnavailableError(
            f"the plugin {plugin} is not an engine, which has {', '.join(_MEMBERS)}"
        )
    return releases


def _has(engine: object, name: str) -> bool:
    """A property is not evaluated, since an engine may build its flags only when they are read."""
    return hasattr(type(engine), name) or hasattr(engine, name)


def engines_by_plugin() -> dict[str, Sequence[Engine]]:
    found = {}
    for plugin in ENGINES.names():
        with suppress(BackendUnavailableError):  # Its reason is given when it is asked for.
            found[plugin] = _releases(plugin)
    return found


def _named(name: str) -> Engine:
    wanted = name.strip().lower()
    plugins = [each for each in ENGINES.names() if f"{wanted}-".startswith(f"{each}-")]
    if plugins:
        releases = _releases(plugin := max(plugins, key=len))
        for engine in releases:
            if wanted in (plugin, engine.name.lower()):
                return engine
    known = ", ".join(engine.name for engine in list_engines())
    raise InputError(f"unknown engine {name!r:.60}; choose from {known}")


def _serving(platform: str) -> list[str]:
    return [
        name for name, (newest, *_) in engines_by_plugin().items() if platform in newest.platforms
    ]


def _default(card: Card) -> Engine:
    if card.engine:
        return _named(card.engine)
    match _serving(card.platform):
        case [only]:
            return _named(only)
        case []:
            broken = ", ".join(sorted(set(ENGINES.names()) - set(engines_by_plugin())))
            raise UnsupportedError(
                f"no engine serves {card.name}, whose platform is {card.platform}; install an "
                "engine plugin that does"
                + (
                    f", or name {broken} with --engine to see why it does not load"
                    if broken
                    else ""
                )
            )
        case several:
            usual = {each.engine for each in list_cards() if each.platform == card.platform}
            if len(usual := usual - {None}) == 1:
                return _named(str(usual.pop()))
            raise InputError(f"{' and '.join(several)} serve {card.name}; name one with --engine")
