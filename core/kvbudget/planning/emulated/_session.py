"""kvbudget's side of the engine's process."""

import importlib.util
import json
import os
import re
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import IO, Any, Self

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._sharing.startup_lock import FOLDER_VARIABLE as LOCKS_VARIABLE
from kvbudget._units import GiB, format_size
from kvbudget.planning.emulated._environments import cache_folder
from kvbudget.planning.emulated._wire import send

_GROUPS = "kvbudget.backends.v1", "kvbudget.engines.v1"
# Pure Python that kvbudget needs. The engine's own copies come first.
_SPARE_PACKAGES = "attr", "attrs", "stevedore", "filelock"
_SECRET = re.compile(r"TOKEN(?!S|IZ|_THRESHOLD|_IDS)|SECRET|PASSW|CREDENTIAL|_KEY$", re.IGNORECASE)
_LONGEST_SECONDS = 3600
_MOST_HOST_BYTES = 16 * GiB


class Session:
    """Keeps an engine imported from one ``dry_run`` to the next, until the ``with`` block ends.

    Engines read their card and their variables as they are imported, so a run with others starts
    afresh. Use a session from one thread.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._process: EngineProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process = None
        self._stack.close()

    def _process_for(self, python: str, setup: dict[str, Any]) -> "EngineProcess":
        kept = self._process
        if kept and kept.is_alive and (kept.python, kept.setup) == (python, setup):
            return kept
        self.close()
        self._process = EngineProcess(python, setup, self._stack)
        return self._process


class EngineProcess:
    """It ends, and its ``folder`` goes, when the stack closes."""

    def __init__(self, python: str, setup: dict[str, Any], stack: ExitStack) -> None:
        self.python, self.setup = python, setup
        self.is_idle = True
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvbudget-")))
        self._last_lines: deque[str] = deque(maxlen=40)
        (their_orders, orders), (replies, their_replies) = os.pipe(), os.pipe()
        self._orders: IO[str] = os.fdopen(orders, "w")
        stack.callback(_close_quietly, self._orders)
        stack.callback(os.close, replies)
        script = Path(__file__).with_name("_bootstrap.py")
        # The script takes its own folder off the path, and so needs it to be there.
        inherited = without_secrets(os.environ) | {"PYTHONSAFEPATH": ""}
        try:
            self._child = stack.enter_context(
                subprocess.Popen(
                    [python, "-B", "-u", script, str(their_orders), str(their_replies)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=(their_orders, their_replies),
                    env=inherited,
                    start_new_session=True,
                )
            )
        finally:
            os.close(their_orders)
            os.close(their_replies)
        stack.callback(self._kill)
        assert self._child.stdout is not None
        self._replies, self._output = replies, self._child.stdout.fileno()
        self._unread = {replies: b"", self._output: b""}
        self.send(**_with_places(setup, self.folder))

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def send(self, **fields: Any) -> None:
        with suppress(BrokenPipeError):  # Its replies will say why it has gone.
            send(self._orders, **fields)

    def replies(self, log: Callable[[str], object]) -> Iterator[dict[str, Any]]:
        """Yield each reply to a job, and last the status with which its process ``ended``."""
        deadline, checked = time.monotonic() + _LONGEST_SECONDS, time.monotonic()
        with selectors.DefaultSelector() as selector:
            for descriptor in self._unread:
                selector.register(descriptor, selectors.EVENT_READ)
            while selector.get_map():
                ready = {key.fd for key, _ in selector.select(timeout=1)}
                # What it printed comes before what it then replied.
                for descriptor in {self._output} & ready or ready:
                    if not (data := os.read(descriptor, 1 << 16)):
                        selector.unregister(descriptor)
                        data = b"\n" * bool(self._unread[descriptor])
                    *lines, self._unread[descriptor] = (self._unread[descriptor] + data).split(
                        b"\n"
                    )
                    for line in (each.decode(errors="replace").rstrip("\r") for each in lines):
                        if descriptor == self._output:
                            self._last_lines.append(line)
                            log(line)
                            continue
                        yield (reply := json.loads(line))
                        if "ended" in reply:
                            return
                if time.monotonic() > checked + 1:
                    self._check_limits(deadline)
                    checked = time.monotonic()
        yield {"ended": self._child.wait()}

    def last_words(self) -> str:
        """Give the end of its output, less the frames that a crash prints."""
        lines = [each for each in self._last_lines if each.strip() and not each.startswith(" ")]
        return lines[-1][:300] if lines else "it printed nothing"

    def _check_limits(self, deadline: float) -> None:
        import psutil  # The engine's Python imports this module too, and may not have it.

        if time.monotonic() > deadline:
            raise UnsupportedError("the engine has not started after an hour; see --engine-log")
        with suppress(psutil.Error):
            root = psutil.Process(self._child.pid)
            for member in root, *root.children(recursive=True):
                if member.memory_info().rss > _MOST_HOST_BYTES:
                    raise UnsupportedError(
                        f"the engine took over {format_size(_MOST_HOST_BYTES)} of this machine's "
                        "own memory, and was stopped; leave out what it keeps on the host"
                    )

    def _kill(self) -> None:
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)


def _close_quietly(pipe: IO[str]) -> None:
    with suppress(BrokenPipeError):
        pipe.close()


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in variables if not _SECRET.search(name)}


def waiting_guards() -> list[str]:
    """Give the folders in which ``memory_guard`` awaits a ``memory_section`` of a descendant."""
    import psutil

    this, temporary = psutil.Process(), Path(tempfile.gettempdir())
    patterns = [f"kvbudget-guard-{each.pid}-*" for each in (this, *this.parents())]
    return sorted(str(found) for pattern in patterns for found in temporary.glob(pattern))


def find_python(path: str | os.PathLike[str]) -> str:
    """Take an interpreter, its name, or its environment's folder. A link must not be followed."""
    given = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
    found = shutil.which(Path(given, "bin", "python") if Path(given).is_dir() else given)
    if found is None:
        raise InputError(f"{given!r} is not a Python; give one, such as VENV/bin/python")
    return str(Path(found).absolute())


def _with_places(setup: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add where the process finds kvbudget, and where it may write."""
    points = [point for group in _GROUPS for point in entry_points(group=group)]
    modules = ["kvbudget", setup["runner"], *(point.module for point in points)]
    bytecode = cache_folder() / "bytecode"
    with suppress(OSError):  # It only saves time.
        bytecode.mkdir(parents=True, exist_ok=True)
    # No program can be run, so none must be found.
    places = {"HOME": folder / "home", "TMPDIR": folder / "tmp", "PATH": folder / "bin"}
    for place in places.values():
        place.mkdir()
    places[LOCKS_VARIABLE] = folder / "locks"
    for guard in map(Path, setup["guards"]):
        (places["TMPDIR"] / guard.name).symlink_to(guard)
    # Libraries take their caches' folders from such variables, and otherwise from the home.
    moved = re.compile(r"^XDG_|_(CACHE|DIR|ROOT|BASE|HOME)$|CACHE_PATH$|^TE?MP$")
    variables = {
        name: value
        for name, value in setup["variables"].items()
        if not moved.search(name) or re.fullmatch(r"(?i)\d+|true|false", value.strip())
    }
    return setup | {
        "own_packages": _folders_of(re.split(r"[.:]", each)[0] for each in modules),
        "spare_packages": _folders_of(_SPARE_PACKAGES),
        "metadata": sorted({str(getattr(point.dist, "_path", "")) for point in points} - {""}),
        "bytecode": str(bytecode),
        "folder": str(folder),
        "writable": [str(folder), str(bytecode), *setup["guards"]],
        "variables": variables | {name: str(place) for name, place in places.items()},
    }


def _folders_of(names: Iterable[str]) -> dict[str, str]:
    specs = filter(None, map(importlib.util.find_spec, set(names)))
    return {
        spec.name: str(Path(spec.origin).parents[spec.submodule_search_locations is not None])
        for spec in specs
        if spec.origin
    }
