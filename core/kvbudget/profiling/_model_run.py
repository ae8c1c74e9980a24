"""Profiling a model. The planner settles its batch beforehand, and counts its blocks afterwards."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import attrs

from kvbudget._capabilities import require, supports
from kvbudget._errors import InputError, UnsupportedError
from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
from kvbudget.models import Location, read_files
from kvbudget.planning import Cache, Engine, Plan, config_fingerprint, plan
from kvbudget.planning._cards import read_card
from kvbudget.planning.toolkit import flag
from kvbudget.profiling._language_model import OWN_WORKLOAD, LanguageModel
from kvbudget.protocols import Capability

LoadFormat = Literal["auto", "safetensors", "dummy"]
OnProgress = Callable[[str, int, int | None], object]

# These change the weights or replace the budget, so a measurement would not be of what was asked.
_FOR_PLANS_ONLY = (
    *("tensor_parallel_size", "pipeline_parallel_size", "quantization", "language_model_only"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override", "kv_tokens"),
)


class ModelRun:
    """``unplanned`` is the reason if the engine has no plan for the model, and so no layout.

    ``defaults``, the engine's own, then settle the batch.
    """

    def __init__(
        self,
        name: str,
        device: Any,
        engine: Engine,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        load_format: LoadFormat,
    ) -> None:
        if load_format not in get_args(LoadFormat):
            choices = ", ".join(get_args(LoadFormat))
            raise InputError(f"unknown load format {load_format!r}; choose from {choices}")
        self._name, self._device, self._chosen = name, device, engine.flags.read(given)
        _refuse_plan_settings(self._chosen, engine.flags.read({}))
        require(device, Capability.TORCH)
        emulated = supports(device, Capability.SIMULATED)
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
        self.unplanned: str | None = None
        try:
            self._planned = self._plan()
        except UnsupportedError as error:
            self.unplanned = str(error)
        if self._leaves_out_a_tower():
            raise UnsupportedError(
                "this --limit-mm-per-prompt cannot be profiled: an engine would leave out the "
                "vision tower, but the whole model is loaded; drop it, or use `kvbudget plan`"
            )
        batch = self._batch(defaults)
        self._model = LanguageModel(files.config, batch["dtype"])
        self._labels = {
            "model": config_fingerprint(files.config),
            "quantization": "None",
            "device": read_card(device)[0].name,
            "emulated": str(emulated),
            "idle_tower": str(bool(files.config.get("vision_config"))),
        }
        batch |= {"dtype": self._model.dtype, "load_format": load_format}
        self._labels |= batch
        utilization = self._chosen.gpu_memory_utilization or defaults["gpu_memory_utilization"]
        self.settings = batch | {"gpu_memory_utilization": utilization}

    def _leaves_out_a_tower(self) -> bool:
        if not (self._planned and self._chosen.limit_mm_per_prompt):
            return False
        whole = self._plan(limit_mm_per_prompt=None, skip_mm_profiling=True)
        return self._planned.stages[0].parameter_bytes < whole.stages[0].parameter_bytes

    def _batch(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        if self._planned:
            names = "dtype", "max_num_batched_tokens", "max_num_seqs"
            return {name: self._planned.settings[name] for name in names}
        chosen = self._chosen
        tokens = chosen.max_num_batched_tokens or defaults["max_num_batched_tokens"]
        requests = chosen.max_num_seqs or min(defaults["max_num_seqs"], tokens)
        if requests > tokens:
            raise InputError(f"--max-num-seqs {requests} is above the {tokens} batched tokens")
        return {"dtype": chosen.dtype, "max_num_batched_tokens": tokens, "max_num_seqs": requests}

    def profile(self, on_progress: OnProgress | None) -> Profile:
        tokens, requests = self.settings["max_num_batched_tokens"], self.settings["max_num_seqs"]
        dummy = self.settings["load_format"] == "dummy"
        total = self._planned.stages[0].parameter_bytes if self._planned else None
        loaded = 0

        def advance(step: str, nbytes: int = 0) -> None:
            nonlocal loaded
            loaded += nbytes
            if on_progress:
                on_progress(step, loaded, total)

        with self._device.torch_device() as torch_device:
            baseline = snapshot(self._device)
            step = f"loading {'dummy weights' if dummy else 'the checkpoint'} on {torch_device}"
            advance(step)
            on_loaded = functools.partial(advance, step)
            if dummy:
                self._model.load_dummy(torch_device, on_loaded)
            else:
                path = Path(self._name).expanduser()
                source = str(path.parent if path.is_file() else path)
                self._model.load(source, self._chosen.revision, torch_device, on_loaded)
            try:
                advance(f"running {tokens:,} tokens of {requests:,} requests")
                batch = functools.partial(self._model.run, tokens, requests)
                return profile(self._device, batch, baseline=baseline, labels=self._labels)
            finally:
                self._model.unload()

    def cache_within(self, nbytes: int) -> tuple[Cache, str | None]:
        """Lay out so many bytes of cache, and give the reason if one request does not fit them."""
        laid_out = self._plan(kv_cache_memory_bytes=max(nbytes, 1), enable_extensible_kv_cache=None)
        cache, length = laid_out.cache, laid_out.settings["max_model_len"]
        if cache.resident_requests:
            return cache, None
        return cache, (
            f"One request of {length:,} tokens does not fit; "
            f"the longest that does has {cache.largest_model_len:,} (--max-model-len)."
        )


def _refuse_plan_settings(chosen: Any, defaults: Any) -> None:
    for name, value in attrs.asdict(chosen).items():
        if name in _FOR_PLANS_ONLY and value != getattr(defaults, name):
            raise UnsupportedError(
                f"{flag(name)} cannot be profiled: the whole model is loaded on one device, and "
                "the cache gets what is left; drop it, or use `kvbudget plan`"
            )
