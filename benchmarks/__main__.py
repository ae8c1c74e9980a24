"""Print each ratio: `python -m benchmarks [NAME...]`. Exits 1 if a target is missed."""

import argparse
import importlib
import operator
import subprocess
import sys
from pathlib import Path

NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt}


def report(name: str) -> int:
    missed = 0
    for label, ratio, target in importlib.import_module(f"benchmarks.bench_{name}").measure():
        verdict = ""
        if target:
            comparison, bound = target.split()
            met = COMPARISONS[comparison](ratio, float(bound))
            verdict = f"  (target {target}: {'met' if met else 'MISSED'})"
            missed += not met
        print(f"{ratio:9.2f}  {label}{verdict}", flush=True)
    return int(missed > 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    if len(names) == 1:
        return report(names[0])
    # A process each, so that one's imports do not slow another's garbage collection.
    return max(subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in names)


if __name__ == "__main__":
    sys.exit(main())
