"""A small program that is the parent of a command, so that nothing outlives whoever started it.

It reads its orders from one pipe, and writes the command's process id and exit status to another.
When the first pipe closes, as it does if its owner is killed, it ends every descendant.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_POLL_SECONDS = 0.01


def _prctl(option: int, value: object) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, *map(ctypes.c_ulong, (0, 0, 0)))


def _end_all_when_told(orders: IO[str], grace_seconds: float) -> None:
    deadline = time.monotonic()
    if orders.read():  # The owner is alive, and can wait for the command to clean up.
        deadline = time.monotonic() + grace_seconds
    import psutil

    told: set[psutil.Process] = set()
    while True:  # A process may fork between being listed and being killed.
        for member in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if time.monotonic() >= deadline:
                    member.kill()
                elif member not in told:
                    told.add(member)
                    member.terminate()
        time.sleep(_POLL_SECONDS)


def _main(orders: IO[str], replies: int) -> None:
    def reply(**fields: Any) -> None:
        with suppress(BrokenPipeError):
            os.write(replies, json.dumps(fields).encode() + b"\n")

    order = json.loads(orders.readline())
    sys.path += order["path"]
    # A process that has lost its environment looks for this name among its ancestors.
    _prctl(_PR_SET_NAME, b"command-keeper")
    # A daemon leaves both its parent and its process group. Linux can hand it to us, not to init.
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        root = subprocess.Popen(
            order["command"],
            env=order["environment"],
            start_new_session=order["detached"],
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
        )
    except OSError as error:
        reply(error=error.strerror)
        return
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    with suppress(PermissionError):  # It already leads a session.
        os.setpgid(0, 0)  # Out of reach of what is sent to the command's group.
    reply(pid=root.pid)
    threading.Thread(target=_end_all_when_told, args=(orders, order["grace"]), daemon=True).start()
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == root.pid:
                reply(status=os.waitstatus_to_exitcode(status))
    os._exit(0)


if __name__ == "__main__":
    _main(os.fdopen(int(sys.argv[1])), int(sys.argv[2]))
