"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import importlib
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def test_the_page_shows_the_layers_that_are_enforced():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    for contract in settings["tool"]["importlinter"]["contracts"]:
        if contract["type"] == "layers":
            table = page.split(f"| `{contract['containers'][0]}` | Job |")[1].split("\n\n")[0]
            rows = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
            assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"]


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


def test_the_command_line_uses_only_public_names():
    for path in (ROOT / "core" / "kvbudget" / "cli").glob("*.py"):
        private = re.findall(r"from (kvbudget(?!\.cli)[\w.]*\._\w+)", path.read_text("utf-8"))
        assert private == [], path.name


def test_the_cores_logic_compares_with_no_vendors_or_engines_name():
    named = re.compile(r"cuda|rocm|nvidia|ascend|\bnpu|vllm|sglang", re.IGNORECASE)
    for path in (ROOT / "core" / "kvbudget").rglob("*.py"):
        if {"compat", "torch_backend"} & set(path.parts):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare | ast.MatchValue | ast.Subscript):
                assert not named.search(ast.unparse(node)), (path.name, ast.unparse(node))
