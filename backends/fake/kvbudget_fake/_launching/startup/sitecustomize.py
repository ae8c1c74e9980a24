"""Put on PYTHONPATH, this starts any Python process on the fake machine that its parent chose."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_hidden_sitecustomize()
# A command may also run other interpreters, which have no kvbudget and need no card.
if importlib.util.find_spec("kvbudget_fake") is not None:
    from kvbudget_fake._startup import join_inherited_run

    join_inherited_run()
