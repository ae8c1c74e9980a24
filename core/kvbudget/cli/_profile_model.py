"""Profiling a model. The planner settles its batch beforehand, and counts its blocks afterwards."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvbudget._capabilities import require
from kvbudget._errors import InputError, UnsupportedError
from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
from kvbudget._workloads.language_model import OWN_WORKLOAD, LanguageModel, OnProgress
from kvbudget.cli._output import console, warn
from kvbudget.models import Location, read_files
from kvbudget.planning import Cache, Engine, Plan, config_fingerprint, plan
from kvbudget.planning._cards import read_card
from kvbudget.protocols import Capability


class ModelRun:
    """``default_batch`` has the tokens and requests for a model that the planner does not know."""

    def __init__(
        self,
        name: str,
        device: Any,
        engine: Engine,
        given: Mapping[str, Any],
        default_batch: tuple[int, int],
        load_format: str,
        *,
        emulated: bool,
    ) -> None:
        require(device, Capability.TORCH)
        self._name, self._device, self._chosen = name, device, engine.flags.read(given)
        files = read_files(Location(name, self._chosen.revision, "hf", "hf"))
        files = files.overridden(self._chosen.hf_overrides or {})
        if files.quantization:
            raise UnsupportedError(
                "the model is quantized, and transformers does not hold quantized weights as an "
                f"engine does; use `kvbudget plan`, or {OWN_WORKLOAD}"
            )
        if load_format == "auto":  # A fake keeps no values, so a download would change nothing.
            load_format = "safetensors" if files.checkpoint and not emulated else "dummy"
        self._plan = functools.partial(plan, name, device, engine=engine, advice=False, **given)
        self._planned: Plan | None = None
        try:
            self._planned = self._plan()
        except UnsupportedError as error:
            self._unplanned = f"blocks are not counted, as {error}"
        if self._leaves_out_a_tower():
            raise UnsupportedError(
                "this --limit-mm-per-prompt cannot be profiled: an engine would leave out the "
                "vision tower, but the whole model is loaded; drop it, or use `kvbudget plan`"
            )
        batch = self._batch(default_batch)
        self._model = LanguageModel(files.config, batch["dtype"])
        self._labels = {
            "model": config_fingerprint(files.config),
            "quantization": "None",
            "device": read_card(device)[0].name,
            "emulated": str(emulated),
            "idle_tower": str(bool(files.config.get("vision_config"))),
        }
        self.settings = {**batch, "dtype": self._model.dtype, "load_format": load_format}

    def _leaves_out_a_tower(self) -> bool:
        if not (self._planned and self._chosen.limit_mm_per_prompt):
            return False
        whole = self._plan(limit_mm_per_prompt=None, skip_mm_profiling=True)
        return self._planned.stages[0].parameter_bytes < whole.stages[0].parameter_bytes

    def _batch(self, defaults: tuple[int, int]) -> dict[str, Any]:
        if self._planned:
            names = "dtype", "max_num_batched_tokens", "max_num_seqs"
            return {name: self._planned.settings[name] for name in names}
        chosen = self._chosen
        tokens = chosen.max_num_batched_tokens or defaults[0]
        requests = chosen.max_num_seqs or min(defaults[1], tokens)
        if requests > tokens:
            raise InputError(f"--max-num-seqs {requests} is above the {tokens} batched tokens")
        return {"dtype": chosen.dtype, "max_num_batched_tokens": tokens, "max_num_seqs": requests}

    def profile(self) -> Profile:
        settings, model = self.settings, self._model
        tokens, requests = settings["max_num_batched_tokens"], settings["max_num_seqs"]
        labels = self._labels | settings
        with self._device.torch_device() as torch_device:
            baseline = snapshot(self._device)
            self._load(torch_device)
            warn(f"running {tokens:,} tokens of {requests:,} requests")
            batch = functools.partial(model.run, tokens, requests)
            return profile(self._device, batch, baseline=baseline, labels=labels)

    def _load(self, torch_device: str) -> None:
        dummy = self.settings["load_format"] == "dummy"
        warn(f"loading {'dummy weights' if dummy else 'the checkpoint'} on {torch_device}")
        total = self._planned.stages[0].parameter_bytes if self._planned else None
        with _progress(total) as advance:
            if dummy:
                self._model.load_dummy(torch_device, advance)
            else:
                path = Path(self._name).expanduser()
                source = str(path.parent if path.is_file() else path)
                self._model.load(source, self._chosen.revision, torch_device, advance)

    def cache_within(self, nbytes: int) -> tuple[Cache | None, str | None]:
        """Lay out so many bytes of cache, and give the reason if one request does not fit them."""
        if self._planned is None:
            warn(self._unplanned)
            return None, None
        laid_out = self._plan(kv_cache_memory_bytes=max(nbytes, 1), enable_extensible_kv_cache=None)
        cache, length = laid_out.cache, laid_out.settings["max_model_len"]
        if cache.resident_requests:
            return cache, None
        return cache, (
            f"One request of {length:,} tokens does not fit; "
            f"the longest that does has {cache.largest_model_len:,} (--max-model-len)."
        )


@contextmanager
def _progress(total_bytes: int | None) -> Iterator[OnProgress]:
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn()
    errors = console(stderr=True)
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        yield functools.partial(bar.advance, bar.add_task("", total=total_bytes))
