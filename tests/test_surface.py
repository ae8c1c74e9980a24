"""Pins what is public. Lines of surface.txt may be added, but a released one has to stay."""

import argparse
import enum
import importlib
import importlib.metadata
import inspect
import os
import re
import sys
from pathlib import Path

import attrs
import pytest

from kvbudget.cli._main import _COMMANDS
from kvbudget.planning import list_engines
from tools.write_reference import PAGE, packages, page, public_modules

PINNED = Path(__file__).with_name("surface.txt")
MODEL = Path(__file__).resolve().parents[1] / "examples" / "models" / "qwen3-8b"
ALLOCATE = "import kvbudget; kvbudget.open_device().allocate(1 << 30)"
JSON_RUNS = {
    "devices": [["devices"]],
    "check": [["check", "fake:0"]],
    "plan": [["plan", MODEL, "--device", card] for card in ("h100-80gb", "l4", "l4,l40s")],
    "fit": [["fit", "--device", "fake:l4", "--", sys.executable, "-c", ALLOCATE]],
    "profile": [["profile", MODEL, "--device", "fake:h100-80gb", "--max-num-batched-tokens", 256]],
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(bare)))


def members(owner):
    for base in owner.__mro__:
        if base.__module__.startswith("kvbudget"):
            yield from vars(base)
    yield from (field.name for field in attrs.fields(owner)) if attrs.has(owner) else ()


def describe(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif not inspect.isclass(value):
        yield name
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    else:
        own_init = inspect.isfunction(value.__init__) and "typing" not in value.__init__.__module__
        yield name + (signature(value.__init__) if own_init else "")
        for member in sorted({each for each in members(value) if not each.startswith("_")}):
            found = getattr(value, member, None)
            yield f"{name}.{member}" + (
                signature(found) if inspect.isroutine(found) and callable(found) else ""
            )


def names():
    for package in packages():
        for module in public_modules(package):
            for name in getattr(module, "__all__", ()):
                yield from describe(f"python {module.__name__}.{name}", getattr(module, name))
    for point in importlib.metadata.distribution("kvbudget").entry_points:
        yield f"entry-point {point.group} {point.name}"


def options(add_arguments):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return {flag for action in parser._actions[1:] for flag in action.option_strings}


def flags():
    """An engine's flags, which several commands share, are listed once for all its releases."""
    for engine in list_engines():
        yield from (f"flag {engine.name.partition('-')[0]} {flag}" for flag in engine.flags.names())
    for command in _COMMANDS:
        own = options(
            importlib.import_module(f"kvbudget.cli._{command.replace('-', '_')}").add_arguments
        )
        yield from (f"flag {command} {flag}" for flag in own)


def keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            # Each of several plans has the keys of a single one.
            yield from keys(item[0]) if key == "plans" else keys(item, f"{path}.{key}")


def check(prefix, found):
    lines = set(PINNED.read_text().splitlines())
    pinned = {line for line in lines if line.startswith(prefix)}
    if os.environ.get("UPDATE_SURFACE"):
        PINNED.write_text("".join(f"{line}\n" for line in sorted(lines - pinned | set(found))))
        pytest.skip(f"{PINNED.name} was rewritten; read its diff")
    assert sorted(pinned - set(found)) == [], "these were public, and are gone"
    added = "\n".join(sorted(set(found) - pinned))
    assert not added, f"make these private, or add them to {PINNED.name}:\n{added}"


def test_names_and_signatures():
    check(("python ", "entry-point "), list(names()))


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run tools/write_reference.py"


def test_flags():
    check("flag ", list(flags()))


@pytest.mark.parametrize("command", JSON_RUNS)
def test_json_keys(command, cli):
    if command == "profile":
        pytest.importorskip("transformers")
    results = [cli(name, "--json", *rest).json for name, *rest in JSON_RUNS[command]]
    check(f"json {command} ", [f"json {command} {key}" for each in results for key in keys(each)])
