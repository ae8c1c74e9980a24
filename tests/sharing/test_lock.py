import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import kvbudget
from kvbudget import LockTimeoutError, open_device, startup_lock

TAKE_A_TURN = """
import sys, time, kvbudget
print("ready", flush=True)
sys.stdin.read()
with kvbudget.startup_lock(kvbudget.open_device("fake:l4")), open(sys.argv[1], "a", 1) as log:
    print("enter", file=log)
    time.sleep(0.1)
    print("leave", file=log)
"""
HOLD = """
import os, sys, kvbudget
os.umask(0o077)
with kvbudget.startup_lock(kvbudget.open_device("fake:l4")):
    print("ready", flush=True)
    if sys.argv[1] == "fork":
        os.fork()
    sys.stdin.read()
"""
# Modules load first, since the other user may not be able to read this interpreter's files.
AS_NOBODY = """
import os, kvbudget
card = kvbudget.open_device("fake:l4")
with kvbudget.startup_lock(card, identity="loads the modules"):
    os.setuid(65534)
try:
    with kvbudget.startup_lock(card, timeout=0.1):
        print("locked")
except kvbudget.LockTimeoutError as error:
    print(error)
"""


@contextmanager
def running(code, argument):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, argument], text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def is_free(card, timeout=0):
    try:
        with startup_lock(open_device(card), timeout=timeout):
            return True
    except LockTimeoutError:
        return False


def test_processes_started_together_take_turns(tmp_path):
    log = tmp_path / "log"
    with ExitStack() as stack:
        for process in [stack.enter_context(running(TAKE_A_TURN, log)) for _ in range(3)]:
            process.stdin.close()
    assert log.read_text().split() == ["enter", "leave"] * 3


def test_a_timeout_says_who_holds_the_lock_and_other_cards_stay_free():
    with running(HOLD, "stay") as holder:
        message = rf"fake L4, held by 'process {holder.pid} .* of user"
        with pytest.raises(LockTimeoutError, match=message):
            startup_lock(open_device("fake:l4"), timeout=0.1).__enter__()
        assert is_free("fake:l40s")


@pytest.mark.parametrize("habit", ["stay", "fork"])
def test_killing_the_holder_frees_the_lock(habit):
    with running(HOLD, habit) as holder:
        assert not is_free("fake:l4")
        holder.kill()
        holder.wait()
        assert is_free("fake:l4", timeout=5)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lock a byte of a folder")
@pytest.mark.parametrize("removed", ["files", "folder"])
def test_the_lock_holds_when_a_cleaner_removes_its(removed, lock_folder):
    with running(HOLD, "stay"):
        for path in lock_folder.iterdir():
            path.unlink()
        if removed == "folder":
            lock_folder.rmdir()
        assert not is_free("fake:l4", timeout=0.1)
        assert is_free("fake:l40s")
    assert is_free("fake:l4")


def test_an_error_in_the_block_passes_through_and_frees_the_lock():
    with pytest.raises(FileNotFoundError), startup_lock(open_device("fake:l4")):
        raise FileNotFoundError
    assert is_free("fake:l4")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")
def test_the_lock_works_between_users(monkeypatch, request):
    public = Path(tempfile.mkdtemp())
    request.addfinalizer(lambda: shutil.rmtree(public))
    public.chmod(0o1777)
    monkeypatch.setenv("KVBUDGET_LOCK_DIR", str(public / "locks"))

    def as_nobody():
        return subprocess.check_output([sys.executable, "-c", AS_NOBODY], text=True)

    with running(HOLD, "stay") as holder:
        assert f"process {holder.pid}" in as_nobody()
        holder.kill()
    assert as_nobody() == "locked\n"


def test_a_device_without_identity_has_to_be_named():
    class Bare:
        pass

    with pytest.raises(kvbudget.CapabilityError, match="pass identity="):
        startup_lock(Bare()).__enter__()
    with startup_lock(Bare(), identity="fake L4"):
        assert not is_free("fake:l4")


def test_an_unusable_folder_names_the_variable(lock_folder):
    lock_folder.write_text("")
    with pytest.raises(kvbudget.InputError, match="KVBUDGET_LOCK_DIR"):
        is_free("fake:l4")
