"""Each guard, against sockets, files and programs that the test itself sets up.

Every attempt is also made unconfined, to show that it would have worked. Calls through ``libc``
stand for compiled code, which Python's audit hook does not see.
"""

import ctypes
import os
import select
import shutil
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, os, socket, struct, subprocess, sys
from kvbudget.planning.emulated._confinement import confine
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")
def address(port):
    return struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
if sys.argv[1] == "confined":
    confine(["own"], print)
try:
    exec(sys.argv[2])
except OSError:
    sys.exit(3)
"""
has_landlock = pytest.mark.skipif(
    ctypes.CDLL(None).syscall(444, None, 0, 1) < 0, reason="this kernel has no Landlock"
)


@pytest.fixture
def works(tmp_path):
    (tmp_path / "own").mkdir()

    def attempt(code, *, confined=True):
        command = [sys.executable, "-c", PROGRAM, "confined" * confined, code]
        status = subprocess.run(command, cwd=tmp_path).returncode
        assert status in (0, 3)
        return status == 0

    return attempt


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (socket.SOCK_STREAM, "s.connect(('127.0.0.1', port))"),
        (socket.SOCK_STREAM, "c(libc.connect(s.fileno(), address(port), 16))"),
        (socket.SOCK_DGRAM, "s.sendmsg([b'x'], [], 0, ('127.0.0.1', port))"),
        (socket.SOCK_DGRAM, "c(libc.sendto(s.fileno(), b'x', 1, 0, address(port), 16))"),
    ],
)
def test_no_peer_is_reached(works, kind, code):
    with socket.socket(type=kind) as peer:
        peer.bind(("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            peer.listen()
        code = f"port = {peer.getsockname()[1]}; s = socket.socket(type={int(kind)}); {code}"
        assert not works(code)
        assert select.select([peer], [], [], 0)[0] == []
        assert works(code, confined=False)
        assert select.select([peer], [], [], 5)[0] == [peer]


@pytest.mark.parametrize(
    "code",
    [
        "socket.create_server(('127.0.0.1', 0))",
        # The flag keeps the resolver out of it, guard or no guard.
        "socket.getaddrinfo('127.0.0.2', 80, flags=socket.AI_NUMERICHOST)",
        "os.sched_setaffinity(0, os.sched_getaffinity(0))",
        "os.setpriority(os.PRIO_PROCESS, 0, 19)",
    ],
)
def test_it_does_not_listen_look_up_names_or_retune_itself(works, code):
    assert not works(code)
    assert works(code, confined=False)


@pytest.mark.parametrize("code", ["subprocess.run(['./tune'])", "c(-abs(libc.system(b'./tune')))"])
def test_no_program_is_run(works, tmp_path, code):
    (tmp_path / "tune").write_text("#!/bin/sh\n: > own/tuned\n")
    (tmp_path / "tune").chmod(0o755)
    assert not works(code)
    assert not (tmp_path / "own" / "tuned").exists()
    assert works(code, confined=False)
    assert (tmp_path / "own" / "tuned").exists()


@pytest.mark.parametrize(
    "code",
    [
        "open('smp_affinity', 'w').close()",
        "os.symlink('../smp_affinity', 'own/link'); open('own/link', 'w').close()",
        "os.rename('smp_affinity', 'own/moved')",
        "os.remove('smp_affinity')",
        "os.chmod('smp_affinity', 0o400)",
        "os.mkdir('runtime')",
        pytest.param("c(libc.creat(b'smp_affinity', 0o600))", marks=has_landlock),
        pytest.param("c(libc.unlink(b'smp_affinity'))", marks=has_landlock),
    ],
)
def test_nothing_outside_its_folders_changes(works, tmp_path, code):
    def state():
        files = [each for each in tmp_path.iterdir() if each.name != "own"]
        return {each.name: (each.stat().st_mode, each.stat().st_size) for each in files}

    (tmp_path / "smp_affinity").write_text("ff")
    before = state()
    assert not works(code)
    assert state() == before
    (tmp_path / "own" / "link").unlink(missing_ok=True)
    assert works(code, confined=False)
    assert state() != before


def test_its_own_folder_locks_and_shared_memory_work(works, tmp_path):
    assert works(
        "import multiprocessing, shutil; from multiprocessing.shared_memory import SharedMemory\n"
        "os.makedirs('own/a/b'); os.rename('own/a', 'own/c'); os.chdir('own'); shutil.rmtree('c')\n"
        "multiprocessing.Lock(); SharedMemory('kvbudget-test', create=True, size=64)"
    )
    assert [each.name for each in (tmp_path / "own").iterdir()] == ["shm-kvbudget-test"]


def test_no_driver_gets_a_request(works):
    """A pipe stands for a card's device file. It answers that it knows no such request."""
    code = (
        "import errno; libc.ioctl(os.pipe()[0], 0x46C8, None)\n"
        "c(-(ctypes.get_errno() != errno.ENOTTY))"
    )
    assert not works(code)
    assert works(code, confined=False)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_an_installed_driver_is_never_loaded(tmp_path):
    source = '#include <stdio.h>\n__attribute__((constructor)) void f(void) { puts("driver"); }'
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    hide = "from kvbudget_fake._simulating.loading import hide_drivers; hide_drivers(); "
    load = "import ctypes; ctypes.CDLL('libcuda.so.1')"
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    outputs = [
        subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
        for code in (hide + load, load)
    ]
    assert outputs == ["", "driver\n"]
