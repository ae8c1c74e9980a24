"""The memory limit of this process's cgroup, which a container's host figures do not show."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class Quota(NamedTuple):
    limit_bytes: int
    used_bytes: int


class _Layout(NamedTuple):
    mount: str
    limit: str
    usage: str
    cached_files: tuple[str, str]


_VERSION_2 = _Layout("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = _Layout(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def tightest_quota() -> Quota | None:
    """Of this cgroup and those above it, the one with the least room, if any has a limit."""
    quotas = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            layout = _VERSION_1 if controllers else _VERSION_2
            # A container may be told the host's path, while its own cgroup is mounted at the top.
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):  # No limit is written as "max".
                    quotas.append(_read_quota(_ROOT / layout.mount / level, layout))
    return min(quotas, key=lambda each: each.limit_bytes - each.used_bytes, default=None)


def _read_quota(folder: Path, layout: _Layout) -> Quota:
    limit, used = (int((folder / name).read_text()) for name in (layout.limit, layout.usage))
    with suppress(OSError):
        counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        # The kernel drops cached files before it enforces the limit.
        used -= sum(int(counters.get(name, 0)) for name in layout.cached_files)
    return Quota(limit, max(0, used))
