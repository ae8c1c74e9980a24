"""``FakeDevice``: a device, joined to the layers that are built on it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kvbudget import DeviceInfo
from kvbudget.cards import Card
from kvbudget_fake._device.device import Device, join
from kvbudget_fake._driver.machine import Machine
from kvbudget_fake._driver.settings import Hardware, Settings, TieBreak, Values, Variant


class FakeDevice(Device):
    """A card with a driver and PyTorch's caching allocator, as one process sees it.

    ``allocator`` chooses torch 2.14's rules or torch_npu's, and ``tie_break`` overrides how they
    choose between equal free blocks. Each process pays ``context_bytes``, and each graph
    ``graph_bytes`` of driver memory. Raw allocations are rounded up to ``page_bytes``. ``without``
    names capabilities to switch off. ``info``, or a ``card`` of the catalogue, says what this
    stands for. With a ``count`` it is the first of that many cards. ``values`` says what emulated
    torch does with values that it does not know.
    """

    def __init__(
        self,
        total_bytes: int,
        *,
        allocator: Variant = "cuda",
        context_bytes: int = 0,
        expandable_segments: bool = False,
        max_split_size_bytes: int | None = None,
        tie_break: TieBreak | None = None,
        page_bytes: int = 1,
        graph_bytes: int = 0,
        process_accounting: bool = True,
        without: Iterable[str] = (),
        info: DeviceInfo | None = None,
        card: Card | None = None,
        count: int = 1,
        values: Values = "exact",
    ) -> None:
        settings = Settings(
            total_bytes=total_bytes,
            count=count,
            allocator=allocator,
            context_bytes=context_bytes,
            expandable_segments=expandable_segments,
            max_split_size_bytes=max_split_size_bytes,
            tie_break=tie_break,
            page_bytes=page_bytes,
            graph_bytes=graph_bytes,
            process_accounting=process_accounting,
            values=values,
            without=without,
            info=info or (card.info if card else None),
            hardware=_hardware(card) if card else Hardware(),
        )
        process = join(FakeDevice, Machine(settings))
        process.devices[0] = self
        self._attach(process, 0)
        self._open()

    @contextmanager
    def torch_device(self) -> Iterator[str]:
        from kvbudget_fake._emulation import emulate, torch_name

        self.faults.check("torch_device")
        with emulate(self):
            yield torch_name(self)

    def rehearsal(self) -> Any:
        """Give ``kvbudget fit`` and ``kvbudget run`` the means to start a command on such cards."""
        from kvbudget_fake._recording.rehearsal import Rehearsal

        return Rehearsal(self.settings)


def _hardware(card: Card) -> Hardware:
    return Hardware(
        driver_name=card.driver_name,
        driver_bytes=max(0, (card.board_bytes or 0) - card.total_bytes),
        architecture=card.architecture,
        features=sorted(card.features),
        properties=dict(card.properties),
    )
