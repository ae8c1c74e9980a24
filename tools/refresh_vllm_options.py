"""Record the installed vLLM's own lists of flags and variables in tests/planning/options/.

    python tools/refresh_vllm_options.py [--check] [--ascend]

``--ascend`` records the variables of the installed vllm-ascend instead, which adds no flags.
``--check`` compares instead of writing.
"""

import argparse
import ast
import importlib.metadata
import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

from _vllm_platform import install_platform

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "planning" / "options"
_TABLES = ("environment_variables", "env_variables")
# A few variables are read where they are used, and are not in the package's table.
_READ_IN_PLACE = re.compile(r"""(?:environ\.get\(|getenv\(|environ\[)\s*["'](VLLM_\w+)["']""")


def variables(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    root = Path(spec.origin).parent
    [table] = (
        node.value
        for node in ast.parse((root / "envs.py").read_text()).body
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in _TABLES
    )
    assert isinstance(table, ast.Dict)
    names = {ast.literal_eval(key) for key in table.keys if key}
    for path in root.rglob("*.py"):
        if path.name != "envs.py":
            names.update(_READ_IN_PLACE.findall(path.read_text()))
    return sorted(names)


def flags() -> dict[str, int | str | None]:
    """Each flag's spellings, the usual one first, and how many values it takes."""
    install_platform("h100-80gb")
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    try:
        from vllm.entrypoints.common.cli_args import make_arg_parser
    except ModuleNotFoundError:  # vLLM 0.23, on which vllm-ascend 0.23 sits
        from vllm.entrypoints.openai.cli_args import make_arg_parser

    found = {
        " ".join(sorted(action.option_strings, key=lambda name: name[:2] != "--")): action.nargs
        for action in make_arg_parser(FlexibleArgumentParser())._actions
        if action.option_strings
    }
    return dict(sorted(found.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="exit 1 if a list has changed")
    parser.add_argument("--ascend", action="store_true", help="read vllm-ascend")
    args = parser.parse_args()
    package = "vllm_ascend" if args.ascend else "vllm"
    lists: dict[str, Any] = {"variables": variables(package)}
    if not args.ascend:
        lists["flags"] = flags()
    version = ".".join(importlib.metadata.version(package).split(".")[:2])
    path = FOLDER / f"{package.replace('_', '-')}-{version}.json"
    if args.check:
        return int(json.loads(path.read_text()) != lists)
    path.write_text(json.dumps(lists, indent=0) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
