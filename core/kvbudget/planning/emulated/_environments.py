"""Environments that hold one release of an engine, built once by pip and kept."""

import fcntl
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._units import format_size
from kvbudget.planning.emulated._confinement import end_with_parent
from kvbudget.planning.emulated._contract import Runner

_FINISHED = "kvbudget-finished"
_ONLY_WHEELS = "--only-binary=:all:"  # Building an engine needs its vendor's toolkit.
_STEP = re.compile(r"Collecting ([\w.-]+)|(Installing) collected")


@attrs.frozen(kw_only=True)
class Environment:
    """One that is not ``finished`` is being built, or was interrupted."""

    name: str
    python: Path
    disk_bytes: int
    finished: bool


def cache_folder() -> Path:
    if chosen := os.environ.get("KVBUDGET_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvbudget").absolute()


def list_environments() -> list[Environment]:
    folders = [each for each in (cache_folder() / "engines").glob("*") if each.is_dir()]
    return [_describe(each) for each in sorted(folders, key=lambda each: _order(each.name))]


def remove_environment(name: str) -> Environment:
    """Delete one that no run is using, and return what it was."""
    kept = {each.name: each for each in list_environments()}
    if (name := name.strip().lower()) not in kept:
        raise InputError(f"{name!r:.60} is not kept; these are: {', '.join(kept) or 'none'}")
    folder = cache_folder() / "engines" / name
    with _open_lock(folder, "use") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"a dry run is using {name}; remove it when that has ended") from None
        (folder / _FINISHED).unlink(missing_ok=True)
        shutil.rmtree(folder)
    return kept[name]


@contextmanager
def using_environment(
    plugin: str, wanted: str | None, runner: Runner, progress: Callable[[str], object]
) -> Iterator[Environment]:
    """``wanted`` is a release, or a series such as 0.36 for its newest one."""
    release = _kept_release(plugin, wanted) or _newest_release(runner, wanted)
    folder = cache_folder() / "engines" / f"{plugin}-{release}"
    with _open_lock(folder, "use") as in_use:
        fcntl.flock(in_use, fcntl.LOCK_SH)
        with _open_lock(folder, "build") as building:
            try:
                fcntl.flock(building, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"wait for another run, which is building {folder.name}")
                fcntl.flock(building, fcntl.LOCK_EX)
            if not _is_finished(folder):
                _build(folder, release, runner, progress)
        yield _describe(folder)


class Installer:
    """pip, with the user's own settings for indexes, working on one environment."""

    def __init__(self, folder: Path, progress: Callable[[str], object]) -> None:
        self._folder, self._progress = folder, progress

    def install(self, *requirements: str, alone: bool = False) -> None:
        """``alone`` takes their wheels, and leaves out their dependencies."""
        options = ["--no-compile", "--no-warn-conflicts", "--no-warn-script-location"]
        options += [
            "--prefer-binary",
            "--progress-bar=off",
        ]
        options += ["--no-deps", _ONLY_WHEELS] * alone
        python = str(self._folder / "bin" / "python")
        for line in _pip(python, "install", *options, *requirements):
            if step := _STEP.match(line):
                self._progress(f"download {step[1]}" if step[1] else "unpack")

    def requirements_of(self, distribution: str) -> dict[str, list[str]]:
        """Give what an installed package requires, extras apart, by names in their normal form."""
        folders = [str(each) for each in self._folder.glob("lib/python*/site-packages")]
        installed = next(iter(importlib.metadata.distributions(name=distribution, path=folders)))
        found: dict[str, list[str]] = {}
        for line in installed.requires or ():
            if not re.search(r"\bextra *==", line):
                name = re.split(r"[^\w.-]", line)[0]
                found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), []).append(line)
        return found


def _build(folder: Path, release: str, runner: Runner, progress: Callable[[str], object]) -> None:
    needed = runner.disk_bytes(release)
    shutil.rmtree(folder, ignore_errors=True)
    if (free := shutil.disk_usage(folder.parent).free) < needed:
        raise InputError(
            f"{folder.name} needs about {format_size(needed)} in {folder.parent}, which has "
            f"{format_size(free)} free; make room, or set KVBUDGET_CACHE to another folder"
        )
    progress(f"build {folder.name}, once: about {format_size(needed)} in {folder.parent}")
    try:
        venv.create(folder, symlinks=True)
        runner.install(Installer(folder, progress), release)
        files = (each.lstat() for each in folder.rglob("*"))
        (folder / _FINISHED).write_text(str(sum(each.st_size for each in files)))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # pip keeps what it has downloaded.
        raise


def _pip(python: str, *arguments: str) -> Iterator[str]:
    # These would send packages elsewhere, or hide them from pip and the progress from us.
    overridden = {"PIP_USER": "0", "PIP_QUIET": "0", "PIP_REQUIRE_VIRTUALENV": "0"}
    dropped = "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PYTHONPATH"
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    last: deque[str] = deque(maxlen=200)
    # pip's own --python does the same, but in a second process, which could outlive this one.
    pip = str(importlib.metadata.distribution("pip").locate_file("pip/__pip-runner__.py"))
    # A pip that is killed leaves gigabytes in its temporary folder, so it gets one of ours.
    with (
        tempfile.TemporaryDirectory(prefix="kvbudget-") as scratch,
        subprocess.Popen(
            [python, "-u", pip, *arguments, "--no-input", "--disable-pip-version-check"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables | overridden | {"TMPDIR": scratch},
            text=True,
            errors="replace",
            preexec_fn=end_with_parent,
            start_new_session=True,
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                last.append(line.strip())
                yield line
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        errors = [line[:300] for line in last if line.lower().startswith("error")] or [*last][-1:]
        raise UnsupportedError(
            f"pip failed under Python {sys.version.split()[0]}: {' '.join(errors[-3:])}; check "
            "pip's settings for your index, or install the engine yourself and give --python"
        )


def _matches(release: str, wanted: str | None) -> bool:
    is_series = wanted is None or wanted.count(".") == 1
    return release.startswith(f"{wanted}." if wanted else "") if is_series else release == wanted


def _kept_release(plugin: str, wanted: str | None) -> str | None:
    releases = [
        each.name.removeprefix(f"{plugin}-") for each in list_environments() if each.finished
    ]
    fitting = [each for each in releases if each[0].isdecimal() and _matches(each, wanted)]
    return max(fitting, key=_order, default=None)


def _newest_release(runner: Runner, wanted: str | None) -> str:
    if wanted:
        runner.disk_bytes(wanted)
    question = "index", "versions", "--pre", _ONLY_WHEELS, runner.distribution
    listing = "".join(_pip(sys.executable, *question))
    line = listing.partition("Available versions:")[2].partition("\n")[0]
    offered: list[str] = re.findall(r"[\w.]+", line)
    if fitting := [each for each in offered if _matches(each, wanted)]:
        return max(fitting, key=_order)
    near = [each for each in offered if _order(each)[:2] == _order(wanted or "")[:2]] or offered
    raise InputError(
        f"your index has no wheel of {runner.distribution} {wanted} for Python "
        f"{sys.version.split()[0]}; it has {', '.join(near[:6])}"
    )


def _order(release: str) -> list[int]:
    """A candidate comes before its release, and that before its post-releases."""
    parts = re.findall(r"\d+|rc", release)
    return [*(-1 if part == "rc" else int(part) for part in parts), 0]


def _open_lock(folder: Path, purpose: str) -> IO[str]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return folder.with_name(f".{folder.name}.{purpose}").open("a")


def _is_finished(folder: Path) -> bool:
    """The Python that an environment links to may since have been removed."""
    return (folder / _FINISHED).exists() and (folder / "bin" / "python").exists()


def _describe(folder: Path) -> Environment:
    size = (folder / _FINISHED).read_text() if _is_finished(folder) else ""
    return Environment(
        name=folder.name,
        python=folder / "bin" / "python",
        disk_bytes=int(size) if size.isdecimal() else 0,
        finished=_is_finished(folder),
    )
