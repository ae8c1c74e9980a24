"""A launch takes no memory, since its caller allocates. What it may write becomes unknown."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from kvbudget import KiB
from kvbudget_fake._driver.ledger import LOWEST_CARD_ADDRESS
from kvbudget_fake._emulation.foreign import find_contents
from kvbudget_fake._emulation.session import Session, current_emulation
from kvbudget_fake._emulation.tensors import forget, is_plain, operand
from kvbudget_fake._emulation.triton.writes import MADE_POINTER, written_arguments
from kvbudget_fake._imports import patched


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors(item)
    elif isinstance(base := getattr(value, "base", None), torch.Tensor):  # A descriptor.
        yield base


@functools.cache
def _signature(kernel: Any) -> inspect.Signature:
    return inspect.signature(kernel.fn)


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> "_Compiled":
    signature = _signature(kernel)
    call = signature.bind(*args, **{k: v for k, v in kwargs.items() if k in signature.parameters})
    call.apply_defaults()
    if not warmup:
        if callable(grid):
            grid = grid(dict(call.arguments))
        if all(grid):
            _launch(kernel, call.arguments)
    return _Compiled(kernel)


def _launch(kernel: Any, arguments: Mapping[str, Any]) -> None:
    for position, value in enumerate(arguments.values()):
        if any(each.is_cpu and each.numel() and not each.is_pinned() for each in _tensors(value)):
            raise ValueError(
                f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
            )
    written = written_arguments(kernel)
    with torch._C.DisableTorchFunction():
        if MADE_POINTER in written:
            current_emulation().queue(functools.partial(_forget_addressed, _addresses(arguments)))
        for tensor in _tensors([arguments[name] for name in written & arguments.keys()]):
            forget(tensor)


def _addresses(arguments: Mapping[str, Any]) -> list[Any]:
    """List the integers, and the tables of them, from which a kernel could make a pointer."""
    tables = [each for each in _tensors(list(arguments.values())) if is_plain(each)]
    wide = [operand(each) for each in tables if each.dtype in (torch.int64, torch.uint64)]
    return [*wide, *(each for each in arguments.values() if type(each) is int)]


def _forget_addressed(sources: list[Any]) -> None:
    numbers, tables = [each for each in sources if type(each) is int], []
    for table in (each for each in sources if type(each) is not int):
        tables.append(table)
        if table.known and table.small:
            values = table.read().view(torch.int64)
            numbers += values[values >= LOWEST_CARD_ADDRESS].unique().tolist()
    found = [find_contents(each) for each in numbers if each >= LOWEST_CARD_ADDRESS]
    targets = [each[0] for each in found if each]
    if not found and not all(each.known for each in tables):  # It could be any memory at all.
        devices = list(current_emulation().runtime.process.devices.values())
        targets = [each.contents for device in devices for each in list(device.controls.cached)]
    for contents in filter(None, targets):
        contents.become(None)


class _Compiled:
    """What a launch returns. Some callers size their grid by it, and launch it directly."""

    n_regs, n_spills, n_max_threads = 32, 0, 1024

    def __init__(self, kernel: Any) -> None:
        self._kernel, self.name = kernel, kernel.fn.__name__
        self.metadata = SimpleNamespace(name=self.name, shared=KiB, num_warps=4, num_ctas=1)
        self.asm: dict[str, str] = {}

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Any:
        names = self._kernel.arg_names
        return lambda *args, **_: _launch(self._kernel, dict(zip(names, args, strict=False)))


class _Driver:
    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _session(self, ordinal: int | None = None) -> Session:
        return current_emulation().session(ordinal)

    def _properties(self, ordinal: Any) -> dict[str, int]:
        card = vars(self._session(ordinal if type(ordinal) is int else None).card)
        return {
            "max_shared_mem": card["shared_memory_per_block_optin"],
            "max_num_regs": 64 * KiB,
            "multiprocessor_count": card["multi_processor_count"],
            "warpSize": 32,
            "sm_clock_rate": card["clock_rate"],
            "mem_clock_rate": card["memory_clock_rate"],
            "mem_bus_width": card["memory_bus_width"],
            "num_aicore": card.get("cube_core_num", 0),
            "num_vectorcore": card.get("vector_core_num", 0),
        }

    def get_current_target(self) -> Any:
        target = import_module("triton.backends.compiler").GPUTarget
        session = self._session()
        if session.device_type == "npu":
            return target("npu", session.card.name, 0)
        return target("cuda", session.card.major * 10 + session.card.minor, 32)

    def get_current_device(self) -> int:
        return self._session().ordinal

    def set_current_device(self, ordinal: int) -> None:
        current_emulation().runtime.select(ordinal)

    def get_current_stream(self, ordinal: int | None = None) -> int:
        return self._session(ordinal).thread.stream_id

    def get_active_torch_device(self) -> Any:
        return self._session().torch_device

    def get_device_interface(self) -> Any:
        return getattr(torch, current_emulation().device_type)

    def get_empty_cache_for_benchmark(self) -> Any:
        return torch.empty(0, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        pass

    def get_benchmarker(self) -> Any:
        return import_module("triton.testing").do_bench


@contextmanager
def installed() -> Iterator[None]:
    backends = import_module("triton.backends").backends
    driver = import_module("triton.runtime").driver
    patches: dict[str, object] = {
        "triton.runtime.jit.JITFunction.run": _run,
        # Every configuration is as fast as any other, so the first that is not pruned is chosen.
        "triton.runtime.autotuner.Autotuner._bench": lambda *_, **__: [1.0, 1.0, 1.0],
        "triton.runtime.autotuner.Autotuner.check_disk_cache": lambda *args: args[-1]() and False,
    }
    active = "nvidia" if "nvidia" in backends else next(iter(backends), None)
    for name, backend in backends.items():
        path = f"{backend.driver.__module__}.{backend.driver.__name__}.is_active"
        patches[path] = staticmethod(lambda answer=name == active: answer)
    before = dict(vars(driver))
    driver.set_active(_Driver())
    try:
        with patched(patches):
            yield
    finally:
        vars(driver).update(before)
