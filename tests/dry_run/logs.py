"""The public start-up logs of the reference data, as questions for `plan` and `dry_run`."""

import json
import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from kvbudget import GiB, KVBudgetError
from kvbudget.cards import find_card, list_cards
from kvbudget.planning import dry_run
from kvbudget.planning.emulated import Session
from kvbudget_fake import FakeDevice

# Logs that name no card of the catalogue, by their totals in GiB, with one of the same generation.
LIKE = {6.0: "l4", 7.65: "a10", 8.0: "a10", 23.55: "rtx-3090", 47.4: "rtx-a6000"}
LIKE |= {61.27: "ascend-910b-64gb", 95.01: "rtx-pro-6000"}


class Log(NamedTuple):
    """``figures`` are in GiB. ``source`` is the repository, or else the logs' one machine."""

    name: str
    source: str
    engine: str
    release: tuple
    model: str
    card: object
    total_gib: float | None
    args: list
    variables: dict
    options: dict
    figures: dict

    @property
    def kv_gib(self):
        return self.figures["final_kv_gib"] or self.figures["kv_gib"]

    def device(self, card=None):
        card = card or self.card
        total = int(self.total_gib * GiB) if self.total_gib else card.total_bytes
        context = min(card.context_bytes or 0, total // 16)
        return FakeDevice(
            total, allocator=card.allocator or "cuda", card=card, context_bytes=context
        )


def read_logs(shared, folder):
    """Configs that the logs carry, and stand-in processors, are written under ``folder``."""
    files = "startup-logs.jsonl", "startup-logs-many-releases.jsonl"
    rows = [json.loads(line) for name in files for line in (shared / "data" / name).open()]
    return [_log(row, shared, Path(folder, row["id"])) for row in rows]


def _log(row, shared, folder):
    row = row | {"note": row["note"] or ""}
    version = row["version"] or re.search(r"0\.\d+[.\d]*", row["note"] + " 0.30")[0].rstrip(".")
    args, variables = list(row["args"]), {}
    if "FlashInfer sampler off" in row["note"]:
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    if "fuse_allreduce_rms=False" in row["note"] and "--enforce-eager" not in args:
        args += ["--compilation-config", '{"pass_config": {"fuse_allreduce_rms": false}}']
    machine = f"{version} on {row['device_total_gib']:.0f} GiB" if "config" in row else None
    return Log(
        name=row["id"],
        source=machine or row["source"]["repo"],
        engine=row["engine"],
        release=tuple(map(int, re.match(r"[\d.]*\d", version)[0].split(".")))[:3],
        model=str(_model(row, shared, folder)),
        card=_card(row),
        total_gib=row["device_total_gib"],
        args=args,
        variables=variables,
        options={
            "offline": row["entry"] == "offline",
            "compile_cache": row["compile_cache"] or "cold",
        },
        figures=row,
    )


def _card(row):
    total = row["device_total_gib"]
    if name := row.get("card") or LIKE.get(total):
        return find_card("h100-pcie" if "H100 PCIe" in row["note"] else name)
    if "H100" in (row.get("device") or ""):
        return find_card("h100-80gb")
    return min(list_cards(), key=lambda card: abs(card.total_bytes - total * GiB))


def _model(row, shared, folder):
    if "config" in row:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(row["config"]))
        return folder
    return with_processor(shared, shared / "data" / row["model"], folder)


def with_processor(shared, model, folder):
    """The reference data has no processor files, but scripts that make them for some families."""
    kind = json.loads((model / "config.json").read_text())["model_type"]
    makers = {
        "gemma3": "engine-on-fake",
        "qwen3_5": "engine-on-fake",
        "qwen2_5_vl": "ascend-on-fake",
    }
    if kind not in makers:
        return model
    script = shared / "prototypes" / makers[kind] / "stub_processor.py"
    if not (folder / "tokenizer.json").exists():
        with mock.patch.object(sys, "argv", [str(script), str(model), str(folder)]):
            runpy.run_path(str(script))
    return folder


def engine_for(log):
    """Of the releases that the tests build, give the nearest to the log's; None if none serves."""
    if log.card.platform == "ascend":
        return f"vllm-ascend-{'0.21.0rc1' if log.release < (0, 30) else '0.35.0rc1'}"
    if log.card.platform != "cuda" or log.release < (0, 17) or "--speculative-config" in log.args:
        return None
    return f"vllm-0.{19 if log.release < (0, 23) else 32 if log.release < (0, 33) else 36}.0"


def is_own_release(log):
    return engine_for(log) == "vllm-{}.{}.{}".format(*log.release, 0)


def variables_for(log):
    """Have a neighbouring release do as the log's did."""
    variables, figures = dict(log.variables), log.figures
    if is_own_release(log):
        return variables
    if figures.get("runner") == "V1" and log.release >= (0, 23):
        variables["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    if (
        log.card.platform == "cuda"
        and (charged := figures.get("graphs_charged")) is not None
        and "--enforce-eager" not in log.args
    ):
        variables["VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"] = str(int(charged))
    if log.engine == "vllm-ascend" and log.release < (0, 21):
        variables["VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"] = "0"
    if log.release >= (0, 33):  # Up to 0.35, the peak of compiling is charged.
        variables["VLLM_USE_AOT_COMPILE"] = "0"
    return variables


def dry_runs(logs):
    """Yield each log with its verdict or error, and the engine's output, in few imports."""

    def setup(log):
        return engine_for(log), log.card.key, log.total_gib or 0, sorted(variables_for(log).items())

    with Session() as session:
        for log in sorted(filter(engine_for, logs), key=setup):
            lines = []
            try:
                result = dry_run(
                    log.model,
                    log.device(),
                    engine=engine_for(log),
                    args=log.args,
                    environment=variables_for(log),
                    log=lines.append,
                    session=session,
                    **log.options,
                )
            except KVBudgetError as error:
                result = error
            yield log, result, "\n".join(lines)
