"""The fake's side of a dry run."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from kvbudget.cards import Card
from kvbudget.planning.emulated import Remark
from kvbudget_fake._device import notices
from kvbudget_fake._emulation import borrow, emulate
from kvbudget_fake._emulation.runtime import Runtime
from kvbudget_fake._fake import FakeDevice
from kvbudget_fake._imports import on_import
from kvbudget_fake._recording.snapshots import start_history
from kvbudget_fake._simulating import loading

# Engines check that each rank of a node has a card, though only the first is ever used.
_CARDS = 72
_READ = re.compile(r"takes unknown values for \d at (?:.*/site-packages/)?(.*)")
_ASSUMED = re.compile(r"gives an assumed value")
_WITHOUT_EFFECT = re.compile(r"elapsed_time|sync debugging|profiler")


class Simulation:
    """It changes torch and the libraries around it for the rest of the process."""

    def __init__(self, card: Card) -> None:
        self.device = FakeDevice(
            card.total_bytes,
            allocator=card.allocator or "cuda",  # type: ignore[arg-type]
            card=card,
            count=_CARDS,
            values="assumed",
        )
        self._remarks: dict[Remark, None] = {}
        self._stack = ExitStack()
        self._communicator_callbacks: list[Callable[[], object]] = []
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Or torch imports a real backend.
        warnings.filterwarnings("ignore", "kvbudget:")
        notices.listeners.append(self._notice)
        is_npu = self.device.settings.device_type == "npu"
        loading.hide_drivers()
        self._stack.enter_context(emulate(self.device))

        from kvbudget_fake._simulating import ascend, host_memory, lone_rank, nvidia

        self._rank = lone_rank.LoneRank(self._made_communicator)
        for part in loading, host_memory, ascend if is_npu else nvidia:
            part.install(self)
        if card.overheads.multicast_bytes:
            self.on_import("torch.distributed._symmetric_memory", nvidia.add_multicast)

    @property
    def remarks(self) -> list[Remark]:
        return list(self._remarks)

    def remark(self, remark: Remark) -> None:
        self._remarks[remark] = None

    def on_communicator(self, callback: Callable[[], object]) -> None:
        self._communicator_callbacks.append(callback)

    def on_import(self, module: str, action: Callable[[Any], object]) -> None:
        def act() -> nullcontext[object]:
            return nullcontext(action(sys.modules[module]))

        self._stack.enter_context(on_import({module: act}))

    def add_rule(self, name: str, rule: Callable[..., Any]) -> None:
        from kvbudget_fake._simulating.named_rules import add_rule

        add_rule(name, rule)

    def borrow(self, tensor: Any) -> Any:
        return borrow(tensor)

    def forget(self, tensor: Any) -> None:
        from kvbudget_fake._emulation.tensors import forget, is_plain

        if is_plain(tensor):
            with sys.modules["torch"]._C.DisableTorchFunction():
                forget(tensor)

    @contextmanager
    def forking(self, ranks: Sequence[int] = ()) -> Iterator[None]:
        self._rank.link(ranks)
        yield
        Runtime.of(self.device.process)._user_pid = os.getpid()
        self.device.process.read_environment_afresh()

    def record_history(self) -> None:
        start_history(self.device)

    def history(self) -> dict[str, Any]:
        segments, events = self.device.controls.snapshot()
        return {"segments": segments, "device_traces": [events]}

    def _made_communicator(self) -> None:
        for callback in self._communicator_callbacks:
            callback()

    def _notice(self, message: str) -> None:
        if sys._getframe(1).f_code is notices.unsupported.__code__:
            self.remark(Remark("missing", message))
        elif found := _READ.search(message):
            self.remark(Remark("value", found[1]))
        elif _ASSUMED.search(message):
            self.remark(Remark("value", notices.calling_line().rpartition("/site-packages/")[2]))
        elif not _WITHOUT_EFFECT.search(message):
            self.remark(Remark("other", message))
