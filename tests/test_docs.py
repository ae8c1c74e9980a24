"""Every example in the docs runs. docs/development.md has the conventions."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?P<notes>(?:<!--.*?-->\n+)*)```(?P<language>\w*)\n(?P<text>[\s\S]*?)^```", re.MULTILINE
)
COMMAND = re.compile(r"^\$ (kvbudget (?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def note(block, name):
    return re.findall(rf"<!-- {name}: (.*?) -->", block["notes"])


def can_run(block):
    needs = [need for each in note(block, "needs") for need in re.split(r"[, ]+", each)]
    return all(need not in ("hardware", "hub") and importlib.util.find_spec(need) for need in needs)


def run(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "COLUMNS": "100"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, shell=True, env=env, text=True, **output)


def check_console(text):
    for command, shown in COMMAND.findall(text):
        result = run(command)
        assert "Traceback" not in result.stdout, result.stdout
        assert shown.strip() or result.returncode == 0, result.stdout
        printed = "".join(result.stdout.split())
        for part in re.split(r"\n|\.\.\.", shown):
            assert "".join(part.split()) in printed, f"$ {command}\n{result.stdout}"


def check_tests(source):
    Path("test_example.py").write_text(source)
    result = run("pytest -q test_example.py")
    assert result.returncode == 0, result.stdout


@pages
def test_examples_run(page, tmp_path, monkeypatch, quick_gc):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KVBUDGET_LOCK_DIR", str(tmp_path / "locks"))
    namespace, tests = {"__name__": "example"}, False
    sources = []
    for block in filter(can_run, BLOCK.finditer(page.read_text(encoding="utf-8"))):
        if names := note(block, "file"):
            Path(names[0]).parent.mkdir(parents=True, exist_ok=True)
            Path(names[0]).write_text(block["text"])
        elif block["language"] == "python":
            exec(compile(block["text"], str(page), "exec"), namespace)
            sources.append(block["text"])
            tests = tests or re.search(r"^(def test_|class Test)", block["text"], re.MULTILINE)
        elif block["language"] == "console":
            check_console(block["text"])
    if tests:
        check_tests("\n".join(sources))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
