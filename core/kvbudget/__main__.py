"""The `kvbudget` process."""

import gc
import sys


def main() -> int:
    # Collecting garbage while modules load, and again at exit, takes a tenth of a plan's time.
    # Other commands run users' code, whose memory depends on when it is collected.
    planning = sys.argv[1:2] == ["plan"]
    if planning:
        gc.set_threshold(100_000)
    from kvbudget.cli._main import main as run_command

    status = run_command()
    if planning:
        gc.freeze()
    return status


if __name__ == "__main__":
    raise SystemExit(main())
