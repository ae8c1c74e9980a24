"""Running vLLM's ``EngineCore`` to the end of its start-up."""

import gc
import logging
import re
import traceback
from contextlib import chdir, suppress
from typing import Any

from vllm.v1.engine.core import EngineCore

from kvbudget import InputError, UnsupportedError
from kvbudget.planning import Verdict
from kvbudget.planning.emulated import Host, Job, Remark
from kvbudget_vllm._dry_run import configuring
from kvbudget_vllm._dry_run.failures import explain
from kvbudget_vllm._dry_run.pipeline import Pipeline
from kvbudget_vllm._dry_run.results import Outcome, verdict

_DISABLED = re.compile(r"(\w+) kernels are disabled: (.*)")


class _Core(EngineCore):  # type: ignore[misc]
    def _initialize_kv_caches(self, config: Any) -> Any:
        """The scheduler, which is made next, would start its half of a connector."""
        pool = super()._initialize_kv_caches(config)
        config.kv_transfer_config = None
        return pool


def start(host: Host, job: Job) -> Verdict:
    outcome = Outcome(host=host, job=job, messages=_listen(host))
    pipeline = None
    try:
        host.begin("flags")
        with chdir(job.working_folder):  # --config names a file.
            flags = configuring.read_flags(job)
        host.begin("config")
        outcome.config, outcome.cards = configuring.make_config(host, job, flags, outcome.warnings)
        # What exists by now holds none of a card's memory, so no collection need look at it again.
        gc.freeze()
        gc.freeze = gc.unfreeze = lambda: None
        pipeline = Pipeline(host, job, outcome.config)
        core = _Core(outcome.config, pipeline.executor_class(), False)
        outcome.pool = core.scheduler.kv_cache_config
    except Exception as error:
        traceback.print_exc()
        outcome.failure = failure = explain(host, error)
        if failure.kind in ("input", "shortfall"):
            raise (InputError if failure.kind == "input" else UnsupportedError)(
                failure.message
            ) from None
    if pipeline:
        outcome.reports = pipeline.reports(started=outcome.failure is None)
        outcome.worker_configs = pipeline.worker_configs
    return verdict(outcome)


def _listen(host: Host) -> list[str]:
    """Give a list that grows by each message that is logged, and note kernels that are off."""
    messages, make_record = [], logging.getLogRecordFactory()

    def and_keep(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with suppress(TypeError, ValueError):  # logging reports a bad format by itself.
            messages.append(message := record.getMessage())
            if found := _DISABLED.match(message):
                host.simulation.remark(Remark("library", f"{found[1]} ({found[2][:160]})"))
        return record

    logging.setLogRecordFactory(and_keep)
    return messages
