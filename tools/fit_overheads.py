"""Fit the cards' overheads to public start-up logs, and leave each source out in turn.

    python tools/fit_overheads.py REFERENCE_FOLDER KEPT_FOLDER

Each log is dry-run once, and the result kept. Its figures are linear in the overheads, so the fit
needs no further run. It minimises the absolute errors of the cache, the context and the graphs.
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np

from kvbudget import GiB, MiB
from kvbudget.cards import Overheads
from kvbudget.planning.toolkit import estimate_non_torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.dry_run.logs import dry_runs, is_own_release, read_logs

_BY_SUBJECT = {"communicators": "communicator_bytes", "all-reduce buffers": "multicast_bytes"}
_AFTER_BASELINE = "library_bytes", "stack_bytes", "collective_bytes", "host_bytes"
_FIXED = "graph_base_bytes"  # The logs cannot tell it from the term for each layer.
_PRINTED_GIB = 0.005


class Row(NamedTuple):
    """A logged figure is ``bare`` plus each constant times its ``terms``, in GiB.

    ``slip`` is the part of a cache's error that comes from the weights, which is not fitted.
    """

    log: object
    figure: str
    logged: float
    bare: float
    terms: dict
    slip: float = 0

    def error(self, constants):
        fitted = sum(times * _value(constants, key) for key, times in self.terms.items())
        return self.bare + fitted - self.logged


def _value(constants, key):
    """A kind of card that no other source has gets its platform's usual value."""
    kin = [each for each in constants if each[:2] == key[:2]]
    return constants.get(key, statistics.median([constants[each] for each in kin] or [0]))


def _shares(log, kept, figures):
    """Give the bytes that each constant added to these figures."""
    used, shares = kept["overheads"], {}
    for each in kept["result"]["assumptions"]:
        subject = each["text"].removeprefix("Estimated for ").partition(":")[0]
        parts = {}
        if subject in _BY_SUBJECT:
            parts = {_BY_SUBJECT[subject]: each["bytes"]}
        elif subject == "the driver's records of graphs":
            parts = {"graph_layer_bytes": each["bytes"] - used[_FIXED]}
        elif subject == "kernels and libraries":
            for name in _AFTER_BASELINE:
                alone = Overheads(**{name: used[name]})
                total = kept["result"]["memory"]["total"]["bytes"]
                card = attrs.evolve(log.card, total_bytes=total, overheads=alone)
                parts[name] = estimate_non_torch(card, kept["result"]["cards"]).bytes
        for name, nbytes in parts.items() if each["figure"] in figures else ():
            shares[name] = shares.get(name, 0) + nbytes
    return {name: nbytes for name, nbytes in shares.items() if nbytes}


def _rows(log, kept):
    def row(figure, logged, emulated, shares, sign=1, slip=0):
        used, own = kept["overheads"], attrs.asdict(log.card.overheads)
        terms = {(log.card.platform, n, own[n]): sign * b / used[n] for n, b in shares.items()}
        return Row(log, figure, logged, emulated - sign * sum(shares.values()) / GiB, terms, slip)

    if not (memory := kept["result"].get("memory")):
        return
    gib, logged = {name: each["bytes"] / GiB for name, each in memory.items()}, log.figures
    if log.kv_gib:
        spread = {name: each["high"] - each["bytes"] for name, each in memory.items()}
        uncharged = sum(spread[name] for name in ("weights", "activations", "non_torch"))
        charges_graphs = memory["kv_cache"]["bytes"] - memory["kv_cache"]["low"] > uncharged
        shares = _shares(log, kept, ["non_torch", *["graphs"] * charges_graphs])
        if log.release < (0, 33):  # Its estimate of the graphs leaves out what warm-up takes.
            shares |= {"multicast_bytes": _shares(log, kept, ["non_torch"]).get("multicast_bytes")}
        slip = (logged["weights_gib"] or gib["weights"]) - gib["weights"]
        shares = {name: nbytes for name, nbytes in shares.items() if nbytes}
        yield row("cache", log.kv_gib, gib["kv_cache"], shares, -1, slip)
    if logged["free_at_start_gib"] and (shares := _shares(log, kept, ["context"])):
        yield row("context", log.total_gib - logged["free_at_start_gib"], gib["context"], shares)
    records = _shares(log, kept, ["graphs"]).get("graph_layer_bytes")
    if logged["graph_gib"] and kept["pool_gib"] is not None and records:
        unseen = [
            each["bytes"] for each in kept["result"]["assumptions"] if "graph" in each["text"]
        ]
        emulated = kept["pool_gib"] + sum(unseen) / GiB
        yield row("graphs", logged["graph_gib"], emulated, {"graph_layer_bytes": records})


def fit(rows, zero=()):
    """Least absolute errors, by reweighted least squares from no first guess."""
    keys = sorted({key for row in rows for key in row.terms} - set(zero))
    terms = np.array([[row.terms.get(key, 0) for key in keys] for row in rows])
    wanted = np.array([row.logged + row.slip - row.bare for row in rows])
    weights = np.ones(len(rows))
    for _ in range(200):
        values = np.linalg.lstsq(terms * weights[:, None], wanted * weights)[0]
        weights = np.maximum(abs(terms @ values - wanted), _PRINTED_GIB) ** -0.5
    if values.min() < 0:
        return fit(rows, [*zero, keys[values.argmin()]])
    return dict(zip(keys, values, strict=True)) | dict.fromkeys(zero, 0)


def _keep_runs(logs, folder):
    missing = [log for log in logs if not (folder / f"{log.name}.json").exists()]
    for log, result, output in dry_runs(missing):
        pools = re.findall(r"Graph capturing finished.* took (\S+) GiB", output)
        kept = {
            "result": attrs.asdict(result) if attrs.has(type(result)) else {"problem": str(result)},
            "pool_gib": float(pools[-1]) if pools else None,
            "overheads": attrs.asdict(log.card.overheads),
        }
        (folder / f"{log.name}.json").write_text(json.dumps(kept))
        print(log.name, kept["result"]["problem"] or "", file=sys.stderr, flush=True)


def _report(rows):
    fitted = fit(rows)
    for key, value in fitted.items():
        sources = len({row.log.source for row in rows if key in row.terms})
        platform, name, now = key
        print(f"{platform} {name}: {value * GiB / MiB:.2f} MiB, now {now / MiB:.2f}; {sources=}")
    without = {
        source: fit([row for row in rows if row.log.source != source])
        for source in {row.log.source for row in rows}
    }
    present = {key: key[2] / GiB for key in fitted}
    groups = {
        "of 0.19.0 and 0.32.0": is_own_release,
        "of other releases": lambda log: log.card.platform == "cuda" and not is_own_release(log),
        "of vllm-ascend": lambda log: log.card.platform == "ascend",
    }
    for title, belongs in groups.items():
        for figure in "cache", "graphs":
            chosen = [row for row in rows if row.figure == figure and belongs(row.log)]
            for how, constants in ("now", lambda _: present), ("left out", without.get):
                errors = {r.log.name: abs(r.error(constants(r.log.source))) for r in chosen}
                if worst := max(errors, key=errors.get, default=None):
                    print(
                        f"{figure} in {len(errors)} logs {title}, {how}: median "
                        f"{statistics.median(errors.values()):.3f} GiB, worst "
                        f"{errors[worst]:.2f} ({worst})"
                    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("reference", type=Path, help="the folder that holds data/")
    parser.add_argument("kept", type=Path, help="where the dry runs' results stay")
    parser.add_argument("--kept-only", action="store_true", help="start no engine")
    args = parser.parse_args()
    args.kept.mkdir(parents=True, exist_ok=True)
    logs = read_logs(args.reference, args.kept / "models")
    _keep_runs([] if args.kept_only else logs, args.kept)
    paths = [(log, args.kept / f"{log.name}.json") for log in logs]
    runs = [(log, json.loads(path.read_text())) for log, path in paths if path.exists()]
    rows = [row for log, kept in runs for row in _rows(log, kept)]
    # A config that gives other weights is not that of the logged checkpoint.
    mistaken = {row.log.name for row in rows if abs(row.slip) > 1}
    _report([row for row in rows if row.log.name not in mistaken])


if __name__ == "__main__":
    main()
