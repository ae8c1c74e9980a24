"""Write docs/reference.md from the public modules' names and docstrings."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference.md"
OPENING = """# Python reference

Every public name, with the first line of its docstring; `help()` gives the rest, and its signature.
`python tools/write_reference.py` writes this page.
"""


def packages() -> list[str]:
    roots = [ROOT / "core", *sorted(ROOT.glob("backends/*")), *sorted(ROOT.glob("engines/*"))]
    return [path.parent.name for root in roots for path in root.glob("*/py.typed")]


def public_modules(name: str) -> Iterator[ModuleType]:
    module = importlib.import_module(name)
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from public_modules(f"{name}.{child.name}")


def summary(value: object) -> str:
    described = inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)
    line = (value.__doc__ or "").strip().partition("\n")[0] if described else ""
    # A NamedTuple without a docstring is given its signature as one.
    generated = line.startswith(f"{getattr(value, '__name__', '')}(")
    return "" if generated else line.replace("``", "`")


def section(module: ModuleType) -> Iterator[str]:
    yield f"\n## `{module.__name__}`\n\n{summary(module)}\n"
    summaries = {name: summary(getattr(module, name)) for name in module.__all__}
    if any(summaries.values()):
        yield "| Name | What it is |\n|---|---|"
        yield from (f"| `{name}` | {text} |" for name, text in summaries.items() if text)
        yield ""
    if rest := [f"`{name}`" for name, text in summaries.items() if not text]:
        yield f"{'Also ' if any(summaries.values()) else ''}{', '.join(rest)}."


def page() -> str:
    modules = (module for name in packages() for module in public_modules(name))
    lines = [line for module in modules if hasattr(module, "__all__") for line in section(module)]
    return (OPENING + "\n".join(lines).rstrip() + "\n").replace("\n\n\n", "\n\n")


if __name__ == "__main__":
    sys.exit(not PAGE.write_text(page(), encoding="utf-8"))
