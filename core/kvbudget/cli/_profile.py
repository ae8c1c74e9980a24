"""`kvbudget profile`."""

import argparse
import ctypes
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs

from kvbudget._budget import kv_budget
from kvbudget._capabilities import supports
from kvbudget._errors import InputError, InsufficientMemoryError, UnsupportedError
from kvbudget._profile import Profile
from kvbudget._registry.devices import open_device, use_device
from kvbudget._workloads.user_function import names_a_function, profile_function
from kvbudget.cli._output import print_json, warn
from kvbudget.cli._profile_model import ModelRun
from kvbudget.cli._profile_report import Report, memory_figures, show_report
from kvbudget.cli._serve_command import NewParser, own_flags, usual_engine, warn_of_ignored
from kvbudget.planning import Engine, choose_engine
from kvbudget.planning._cards import read_card
from kvbudget.planning.toolkit import flag
from kvbudget.protocols import Capability

# These change the weights or replace the budget, so a measurement would not be of what was asked.
_FOR_PLANS_ONLY = (
    *("tensor_parallel_size", "pipeline_parallel_size", "quantization", "language_model_only"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override", "kv_tokens"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kvbudget profile MODEL [--device DEVICE] [options] [the engine's flags]"
    parser.epilog = "Exit status: 0 if a full-length request fits, 1 if not, 2 if refused."
    parser.description = (
        f"{parser.description}. MODEL is a folder, a config.json or a Hub id; or your own "
        "workload, as MODULE:FUNCTION."
    )
    parser.add_argument(
        "--device", help="cuda:0, ascend:0 or a fake such as fake:h100-80gb; detected by default"
    )
    parser.add_argument("--save", metavar="FILE", help="write a profile for `plan --profile`")
    parser.add_argument(
        "--load-format",
        choices=["auto", "safetensors", "dummy"],
        default="auto",
        help="auto reads the checkpoint if there is one and the device is real",
    )


def main(new_parser: NewParser, words: Sequence[str]) -> int:
    args = own_flags(new_parser, words)
    with _printing_to_stderr(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: warn(str(message).removeprefix("kvbudget: "))
        device = open_device(args.device)
        try:
            engine = choose_engine(None, device)
        except UnsupportedError:
            engine = usual_engine()
        command = engine.flags.parse(new_parser(), words)
        target = _target(command.words)
        _check_settings(target, engine, command.settings)
        if args.save is not None:
            args.save = _destination(args.save)
        warn_of_ignored(command)
        report = _measure(target, device, engine, command.settings, args)
    if args.json:
        print_json(attrs.asdict(report))
    else:
        show_report(target, report)
    return 0 if report.fits else 1


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Vendor libraries and users' functions print as they go, from C and child processes too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


def _measure(
    target: str, device: Any, engine: Engine, given: Mapping[str, Any], args: argparse.Namespace
) -> Report:
    card, _ = read_card(device)
    defaults = engine.defaults(card)
    chosen = engine.flags.read(given).gpu_memory_utilization
    utilization = chosen or defaults["gpu_memory_utilization"]
    emulated = supports(device, Capability.SIMULATED)
    model = None
    if not names_a_function(target):
        batch = defaults["max_num_batched_tokens"], defaults["max_num_seqs"]
        model = ModelRun(target, device, engine, given, batch, args.load_format, emulated=emulated)
    report = Report(
        device=card.name,
        emulated=emulated,
        settings={**(model.settings if model else {}), "gpu_memory_utilization": utilization},
    )
    measured = None
    try:
        measured = model.profile() if model else _profile_function(target, device)
        if args.save is not None:
            measured.save(args.save)
        budget = kv_budget(measured, utilization)
    except InsufficientMemoryError as error:
        if measured is None and args.save is not None:
            warn(f"{args.save} was not written, as the run did not finish")
        return attrs.evolve(report, problem=str(error))
    if emulated:
        warn("a fake has no GPU libraries, whose own memory a real device would add to non-torch")
    cache, problem = model.cache_within(budget.available_bytes) if model else (None, None)
    if budget.available_bytes <= 0:
        problem = f"Nothing is left for the cache: {budget}."
    memory = memory_figures(measured, budget)
    return attrs.evolve(report, fits=problem is None, memory=memory, cache=cache, problem=problem)


def _profile_function(target: str, device: Any) -> Profile:
    has_torch = supports(device, Capability.TORCH) and find_spec("torch")
    with use_device(device), device.torch_device() if has_torch else nullcontext() as name:
        measured = profile_function(target, device, name)
    if not (measured.consumed_bytes or measured.peak_increase_bytes):
        warn(f"{target} took no memory on {name or 'the device'}; check that it runs there")
    elif not measured.weights_bytes:
        warn(
            f"{target} loaded no weights before its batch; if it loads a model, "
            "have it return a function that runs the batch"
        )
    return measured


def _target(words: list[str]) -> str:
    if len(words) != 1:
        raise InputError("name one model (a folder, a config.json or a Hub id) or MODULE:FUNCTION")
    return words[0]


def _check_settings(target: str, engine: Engine, given: Mapping[str, Any]) -> None:
    chosen, defaults = (attrs.asdict(engine.flags.read(each)) for each in (given, {}))
    for name in (name for name, value in chosen.items() if value != defaults[name]):
        if names_a_function(target) and name != "gpu_memory_utilization":
            raise InputError(f"{flag(name)} has no effect on your own function; drop it")
        if name in _FOR_PLANS_ONLY:
            raise UnsupportedError(
                f"{flag(name)} cannot be profiled: the whole model is loaded on one device, and "
                "the cache gets what is left; drop it, or use `kvbudget plan`"
            )


def _destination(name: str) -> Path:
    """Loading can take minutes, so a path that cannot be written is refused before it."""
    path = Path(os.path.realpath(name))  # The workload may change directory.
    with suppress(OSError):
        # A file is replaced through its folder, and only a pipe or a device is written in place.
        in_place = path.exists() and not path.is_file()
        replaceable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
        if not path.is_dir() and (in_place or replaceable):
            return path
    raise InputError(
        f"cannot write {name!r}; give --save a file in a folder that exists and is writable"
    )
