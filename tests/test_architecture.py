"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import importlib
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def test_the_page_shows_the_layers_that_are_enforced():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    section = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Imports")[1]
    rows = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == layers


def test_plugins_use_only_the_cores_public_names():
    imports = [
        (node.module, alias.name)
        for folder in ("backends", "engines")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "kvbudget"
        for alias in node.names
    ]
    assert imports
    for module, name in imports:
        assert "._" not in module
        assert name in importlib.import_module(module).__all__, (module, name)
