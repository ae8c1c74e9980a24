"""Which programs might act otherwise on a card of another size."""

import sys

import pytest

from kvbudget import GiB, format_size, snapshot
from kvbudget_fake import FakeDevice
from kvbudget_fake._recording.handlers import catching_line
from kvbudget_fake._recording.readings import acting_line


@pytest.fixture
def suspected(tmp_path):
    """Run a script, and say whether a detector names a line of it at some event of this kind."""

    def run(source, kind, detector, module="__main__"):
        path = tmp_path / "job.py"
        path.write_text(source)
        device, lines = FakeDevice(GiB), []

        def note(event):
            if event.kind == kind:
                lines.append(detector(sys._getframe(1)))

        names = {"__name__": module, "snapshot": snapshot, "format_size": format_size}
        with device.observe(note):
            exec(compile(source, str(path), "exec"), names | {"device": device})
        assert lines
        return any(line and line.startswith(str(path)) for line in lines)

    return run


@pytest.mark.parametrize(
    "source",
    [
        "print(device.mem_get_info())",
        "free, total = device.mem_get_info()\nused = total - free\nprint(f'{used / 2**30:.1f}')",
        "def f():\n  size = snapshot(device).free_bytes\n  print('é', format_size(size))\nf()",
        "print('{} free'.format(round((device\n  .mem_get_info())[0])))",
        "free = device.mem_get_info()[0]\nfree = free - 1\nprint(free)",
    ],
)
def test_a_reading_that_is_only_shown_is_harmless(suspected, source):
    assert not suspected(source, "reading", acting_line)


@pytest.mark.parametrize(
    "source",
    [
        "device.malloc(device.mem_get_info()[0])",
        "free, _ = device.mem_get_info()\nprint(free)\nhalf = int(free / 2)\ndevice.malloc(half)",
        "print(device.malloc(device.mem_get_info()[0]))",
        "assert device.describe().total_bytes > 0",
        "if (free := device.mem_get_info()[0]): pass",
        "def free(): return device.mem_get_info()[0]\nprint(free())",
        "def f():\n  global free\n  free = device.mem_get_info()[0]\nf()\ndevice.malloc(free)",
        "free = device.mem_get_info()[0]\ndef f(): device.malloc(free)\nf()",
        "size = 0\nsize += device.mem_get_info()[0]\ndevice.malloc(size)",
        "sizes = {}\nsizes['free'], _ = device.mem_get_info()",
        "read = device.mem_get_info\nread()",
    ],
)
def test_any_other_use_of_a_reading_counts(suspected, source):
    assert suspected(source, "reading", acting_line)


def test_a_reading_that_another_module_could_import_counts(suspected):
    assert suspected("TOTAL = device.mem_get_info()[1]", "reading", acting_line, module="conftest")


@pytest.mark.parametrize(
    ("source", "catches"),
    [
        ("try: take()\nexcept RuntimeError: pass", True),
        ("try: take()\nexcept (KeyError, some.OutOfMemoryError): pass", True),
        ("for _ in [1]:\n  try: take()\n  except:\n    if retry: continue\n    raise", True),
        ("import contextlib\nwith contextlib.suppress(Exception): take()", True),
        ("try: take()\nfinally: pass", False),
        ("try: take()\nexcept ImportError: pass", False),
        ("try: take()\nexcept Exception as error: raise ValueError from error", False),
        ("try: pass\nexcept Exception: pass\ntake()", False),
    ],
)
def test_only_a_handler_that_could_swallow_the_error_counts(suspected, source, catches):
    source = f"def take(): device.allocate(1)\n{source}"
    assert suspected(source, "allocate", catching_line) == catches
