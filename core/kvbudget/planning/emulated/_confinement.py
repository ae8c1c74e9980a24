"""Keeping the engine's process from the network, the host's settings, its devices and its files.

These guard against what engines do unasked. They are no sandbox for hostile code.
"""

import ctypes
import errno
import importlib
import os
import platform
import signal
import struct
import sys
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from kvbudget._errors import UnsupportedError

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 1, 22, 38, 2
# Each machine's audit number, and its place in the pairs below.
_MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_IOCTL, _SENDTO = (16, 29), (44, 206)
_REFUSED_CALLS = {
    "connect": (42, 203),
    "listen": (50, 201),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "io_uring_setup": (425, 425),
    "execve": (59, 221),
    "execveat": (322, 281),
    "sched_setaffinity": (203, 122),
    "setpriority": (141, 140),
    "migrate_pages": (256, 238),
    "move_pages": (279, 239),
    "mount": (165, 40),
}
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_TERMINAL_AND_FILE_REQUESTS = 0x5400

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _CHANGE_FOLDER, _REFER, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_SIGNALS = 2

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events that change files, with the arguments that name them.
_FILE_EVENTS = {
    **dict.fromkeys(["open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"], (0,)),
    **dict.fromkeys(["os.chmod", "os.chown", "os.utime"], (0,)),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
}
_PROGRAM_EVENTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}
_NAME_EVENTS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_SOCKET_EVENTS = {"socket.connect", "socket.sendto"}
_EVENTS = frozenset({*_FILE_EVENTS, *_PROGRAM_EVENTS, *_NAME_EVENTS, *_SOCKET_EVENTS})


def check_support() -> None:
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        raise UnsupportedError(
            "a dry run needs Linux on x86-64 or 64-bit Arm, as the engines do; use a container, "
            "or `kvbudget plan`"
        )


def end_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def confine(writable: Sequence[str], refused: Callable[[str], object]) -> None:
    """Confine this process and its descendants for good. It must have only one thread.

    ``refused`` is told of what Python code tried. The kernel also stops compiled code. Named shared
    memory moves to the first ``writable`` folder, away from that of any real server.
    """
    folders = [os.path.realpath(each) for each in writable if Path(each).is_dir()]
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # Python's locks between processes are files there, which it removes as soon as they are made.
    _restrict_files([*folders, *filter(os.path.isdir, ["/dev/shm"])])
    _move_shared_memory(folders[0])
    _restrict_calls()
    sys.addaudithook(_auditor(folders, refused))


def _call(function: str, *args: int | bytes | None) -> int:
    library = ctypes.CDLL(None, use_errno=True)
    wide = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in args]
    if (result := int(getattr(library, function)(*wide))) < 0:
        reason = os.strerror(ctypes.get_errno())
        raise UnsupportedError(f"this kernel cannot confine the engine ({function}: {reason})")
    return result


def _restrict_files(folders: Sequence[str]) -> None:
    """Landlock came with Linux 5.13. Without it, only Python's own writes are stopped."""
    try:
        version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    except UnsupportedError:
        return
    to_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    to_folders = to_files | _CHANGE_FOLDER | _REFER * (version >= 2)
    handled = struct.pack("3Q", to_folders, 0, _SIGNALS * (version >= 6))
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path, rights in (dict.fromkeys(folders, to_folders) | {os.devnull: to_files}).items():
        place = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, place), 0)
        os.close(place)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _move_shared_memory(folder: str) -> None:
    vars(importlib.import_module("_posixshmem")).update(
        shm_open=lambda path, flags, mode=0o777: os.open(f"{folder}/shm-{path[1:]}", flags, mode),
        shm_unlink=lambda path: Path(f"{folder}/shm-{path[1:]}").unlink(),
    )
    # It would start a program, to remove what is left over.
    vars(resource_tracker).update(register=lambda *_: None, unregister=lambda *_: None)


def _restrict_calls() -> None:
    """A step is an operation, the steps to skip if it holds and if it does not, and a value."""
    architecture, column = _MACHINES[platform.machine()]
    refuse, allow = (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    steps.append((_LOAD, 0, 0, _NUMBER))
    for numbers in _REFUSED_CALLS.values():
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), refuse]
    # A datagram needs no connection. The last argument is the length of its address.
    steps += [(_IF_EQUAL, 0, 4, _SENDTO[column]), (_LOAD, 0, 0, _ARGUMENTS + 5 * 8)]
    steps += [(_IF_EQUAL, 1, 0, 0), refuse, allow]
    # Every driver of a card is reached through ioctl.
    steps += [(_IF_EQUAL, 0, 4, _IOCTL[column]), (_LOAD, 0, 0, _ARGUMENTS + 8)]
    steps += [(_AND, 0, 0, 0xFFFFFF00), (_IF_EQUAL, 1, 0, _TERMINAL_AND_FILE_REQUESTS), refuse]
    steps.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _call("prctl", _PR_SET_SECCOMP, _FILTER_MODE, program, 0, 0)


def _auditor(folders: Sequence[str], refused: Callable[[str], object]) -> Callable[..., None]:
    allowed = tuple(f"{each}/" for each in (*folders, os.devnull))

    def check_files(event: str, args: Any) -> None:
        for name in (args[at] for at in _FILE_EVENTS[event] if not isinstance(args[at], int)):
            path = Path(os.fsdecode(name))
            # Removing or renaming a link leaves alone what it points to.
            follows = event not in ("os.remove", "os.rename")
            real = path.resolve() if follows else path.parent.resolve() / path.name
            if not f"{real}/".startswith(allowed) and not (event == "os.mkdir" and real.exists()):
                refused(f"write to {path}")
                raise PermissionError(errno.EACCES, "a dry run may not write here", str(path))

    def audit(event: str, args: Any) -> None:
        if event not in _EVENTS or (event == "open" and not args[2] & _WRITING):
            return
        if event in _FILE_EVENTS:
            check_files(event, args)
        elif event in _PROGRAM_EVENTS:
            program = os.fsdecode(args[0]).partition(" ")[0]
            refused(f"run {program}")
            raise FileNotFoundError(errno.ENOENT, "a dry run starts no program", program)
        elif event in _SOCKET_EVENTS or args[0] not in (None, "", "localhost", "127.0.0.1"):
            refused(f"reach {args[1] if event in _SOCKET_EVENTS else args[0]}")
            raise OSError(errno.ENETUNREACH, "a dry run reaches no network")

    return audit
