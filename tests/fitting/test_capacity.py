"""`kvbudget fit` on a fake card, with real commands."""

import re
import sys
import textwrap
from importlib.util import find_spec

import pytest

from kvbudget import GiB, MiB

OPENING = """
import kvbudget, multiprocessing, os, sys
from kvbudget import GiB, MiB
device = kvbudget.open_device()
"""
NOT_MONOTONIC = """
device.release(device.allocate(400 * MiB))
_, middle, _ = [device.allocate(size * MiB) for size in (700, 600, 100)]
device.release(middle)
device.allocate(800 * MiB)
"""
FOUR_GIB_TEST = """
import logging, os, pytest

def test_4_gib():
    if int(os.environ.get("CACHE_BYTES", 4 << 30)) < 4 << 30:
        raise RuntimeError("the cache is over its cap")
"""


@pytest.fixture(autouse=True)
def only_this_plugin(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "kvbudget_fake.pytest_plugin")


@pytest.fixture
def fit(cli, script):
    def run(source, *options, device="fake:24GiB"):
        command = script(OPENING + textwrap.dedent(source))
        return cli("fit", "--json", "--device", device, *options, *command).json

    return run


def figures(found, *keys):
    return tuple(found[key] for key in keys)


def test_one_run_gives_least_and_safe_from(fit):
    found = fit(NOT_MONOTONIC)
    assert figures(found, "least", "safe_from") == (1600 * MiB, 1900 * MiB)
    assert figures(found, "peak_bytes", "left_bytes") == (2500 * MiB, 1600 * MiB)
    assert figures(found, "method", "runs", "notes") == ("replay", 1, [])


def test_the_report_draws_a_timeline_and_ends_with_a_marker_that_holds(cli, script):
    card = "fake:24GiB,context=500MiB"
    out = cli("fit", "--device", card, *script(OPENING + NOT_MONOTONIC)).out
    assert re.search(r"2.93 GiB \| +[█#]+\n", out)
    assert f"({2100 * MiB} bytes)" in out
    marker = out.splitlines()[-1]
    guarded = f"import pytest\n{marker}\ndef test_it():{textwrap.indent(NOT_MONOTONIC, '    ')}"
    *_, path = script(OPENING + guarded, "test_job.py")
    assert marker == '@pytest.mark.memory_guard("2500MiB", tolerance=1.1)'
    # The guard's own readings cause no rerun, and fit's card beats the option's.
    command = ("--", sys.executable, "-m", "pytest", "--fake-device=1GiB", path)
    found = cli("fit", "--json", "--device", card, *command).json
    assert figures(found, "least", "runs") == (2100 * MiB, 1)


@pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")
def test_a_torch_test_that_logs_the_cards_size_takes_one_run_and_hides_no_warning(
    cli, script, monkeypatch
):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-W ignore")
    source = f"""{FOUR_GIB_TEST}
    import torch
    total_mib = torch.cuda.get_device_properties(0).total_memory / (1 << 20)
    logging.info("%s has %.0f MiB", torch.cuda.get_device_name(), total_mib)
    print(torch.cuda.get_device_properties(0))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    start.record(), torch.empty(1 << 30, device="cuda:0"), end.record(), start.elapsed_time(end)
    """
    *_, path = script(source, "test_job.py")
    # A command that replaces PYTHONPATH still reaches the card through the pytest plugin.
    command = ("env", "PYTHONPATH=.", sys.executable, "-m", "pytest", path)
    found = cli("fit", "--json", "--device", "fake:24GiB", "--", *command).json
    assert figures(found, "least", "safe_from", "runs") == (4 * GiB, 4 * GiB, 1)
    [note] = found["notes"]
    assert "an event's time is the host's" in note


def test_a_suite_that_makes_warnings_errors_runs(cli, script, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    monkeypatch.delenv("PYTEST_PLUGINS")
    *_, path = script(OPENING + "def test_it(): device.allocate(GiB)", "test_job.py")
    # With -p, pytest tries to rewrite the core too, as it does when installed from a wheel.
    command = ("--", sys.executable, "-m", "pytest", "-W", "error", "-p", "kvbudget", path)
    assert cli("fit", "--json", "--device", "fake:24GiB", *command).json["least"] == GiB


def test_a_safe_capacity_that_takes_too_long_is_labelled(fit, monkeypatch):
    monkeypatch.setattr("kvbudget.fitting._capacity._SAFE_FROM_SHARE", 0)
    found = fit(NOT_MONOTONIC)
    assert figures(found, "status", "least", "safe_from") == ("found", 1600 * MiB, 2500 * MiB)
    assert "not exact" in found["notes"][0]


def test_a_card_that_is_too_small_is_a_definite_no(cli, script):
    result = cli("fit", "--device", "fake:1GiB", *script(OPENING + NOT_MONOTONIC))
    assert result.code == 1
    assert "DeviceOutOfMemoryError" in result.out


def test_a_program_that_sizes_itself_is_run_again(fit):
    found = fit(
        """
        device.allocate(20 * MiB)
        free, _ = device.mem_get_info()
        device.malloc(free - 50 * MiB)
        """,
        device="fake:128MiB",
    )
    assert figures(found, "method", "safe_from") == ("rerun", None)
    assert 70 * MiB <= found["least"] < 86 * MiB
    assert (found["peak_bytes"], found["marker"].split('"')[1]) == (78 * MiB, "78MiB")
    assert re.search(r"unsound.*free or total memory at .*job.py:7", found["notes"][0])
    assert "counted as too little" in found["notes"][1]


@pytest.mark.parametrize("card", ["fake:1GiB", "fake:100MiB"])
def test_a_program_that_falls_back_is_run_again(fit, card):
    source = """
        try:
            device.allocate(128 * MiB)
        except kvbudget.DeviceOutOfMemoryError:
            device.allocate(96 * MiB)
    """
    found = fit(source, device=card)
    assert figures(found, "method", "least") == ("rerun", 96 * MiB)
    assert "running out of memory" in found["notes"][0]


def test_a_card_on_which_a_test_skips_itself_is_too_small(cli, script):
    source = """
import pytest
def test_small():
    device.malloc(2 * MiB)
@pytest.mark.skipif(device.mem_get_info()[1] < 50 * MiB, reason="needs a large card")
def test_large():
    device.malloc(30 * MiB)
@pytest.mark.skip
def test_never():
    device.malloc(GiB)
"""
    *_, path = script(OPENING + source, "test_job.py")
    command = ("--", sys.executable, "-m", "pytest", path)
    found = cli("fit", "--json", "--device", "fake:64MiB", *command).json
    assert figures(found, "least", "peak_bytes") == (64 * MiB, 32 * MiB)
    assert any("skipped more tests" in note for note in found["notes"])
    [never_run] = [note for note in found["notes"] if "may need more" in note]
    assert "test_job.py::test_never" in never_run


def test_a_chance_failure_of_a_rerun_is_not_believed(fit, tmp_path):
    source = f"""
        device.malloc(32 * MiB)
        if device.mem_get_info()[0] == 0 and not os.path.exists("{tmp_path}/once"):
            os.mkdir("{tmp_path}/once")
            sys.exit("the network is down")
    """
    assert figures(fit(source, device="fake:48MiB"), "status", "least") == ("flaky", None)


@pytest.mark.parametrize(
    ("afterwards", "status"), [("", "too_little"), ("device.allocate(MiB)", "inconclusive")]
)
def test_a_refusal_explains_a_failure_only_if_the_program_got_no_further(fit, afterwards, status):
    source = f"""
        try:
            device.allocate(100 * GiB)
        except kvbudget.DeviceOutOfMemoryError:
            {afterwards}
            sys.exit("giving up")
    """
    assert fit(source)["status"] == status


def test_a_suspicion_that_comes_to_nothing_costs_two_runs(fit):
    found = fit("assert device.mem_get_info()[1] > GiB" + NOT_MONOTONIC)
    assert figures(found, "least", "safe_from", "runs") == (1600 * MiB, 1900 * MiB, 3)


WORKERS = """
    def work():
        device = kvbudget.open_device()
        device.allocate(GiB)
        os._exit(0)

    if __name__ == "__main__":
        device.allocate(2 * GiB)
        for method in ("fork", "spawn", "fork"):
            worker = multiprocessing.get_context(method).Process(target=work)
            worker.start()
            worker.join()
"""


def test_workers_add_up_while_they_live(fit):
    found = fit(WORKERS, device="fake:24GiB,context=100MiB")
    assert found["least"] == 3 * GiB + 200 * MiB
    assert "Several processes" in found["notes"][0]


def test_processes_that_fit_only_apart_do_not_fit(fit):
    source = WORKERS.replace('"fork", "spawn", "fork"', '"spawn",')
    assert fit(source, device="fake:2.5GiB")["status"] == "too_little"


def test_a_program_that_replaces_itself_gives_its_memory_back(fit):
    source = """
        device.allocate(GiB)
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
    """
    assert fit(source)["least"] == GiB


def test_a_command_may_change_directory_and_need_one_byte(fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", ".")
    assert fit("os.chdir('/'); device.malloc(min(1, *device.mem_get_info()))")["least"] == 1


def test_the_name_given_to_fit_opens_its_card_and_other_cards_are_left_out(fit):
    found = fit(
        """
        kvbudget.open_device("fake:24GiB").allocate(GiB)
        kvbudget.open_device("cuda:0").allocate(GiB)
        kvbudget.open_device("fake:l4").allocate(8 * GiB)
        """
    )
    assert found["least"] == 2 * GiB
    assert "left out" in found["notes"][0]


OWN_CARD = "from kvbudget_fake import FakeDevice\ndevice = FakeDevice(total_bytes=64 * GiB)\n"


def test_a_card_that_the_program_builds_is_replayed(fit):
    found = fit(OWN_CARD + NOT_MONOTONIC, device="fake:1GiB")
    assert figures(found, "least", "safe_from") == (1600 * MiB, 1900 * MiB)
    assert "its own fake" in found["notes"][0]


def test_a_card_that_the_program_builds_cannot_be_rerun(fit):
    found = fit(OWN_CARD + "device.malloc(device.mem_get_info()[0])")
    assert figures(found, "status", "least") == ("inconclusive", None)
    assert "open_device()" in found["reason"]


def test_a_command_that_allocates_nothing_gets_no_answer(fit):
    found = fit("device.allocate(0)")
    assert figures(found, "status", "least", "marker") == ("inconclusive", None, None)


def test_the_commands_own_sitecustomize_still_runs(fit, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customized = 2 << 30")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert fit("device.allocate(sys.customized)")["least"] == 2 * GiB


def test_a_variable_is_searched_under_pytest(cli, script):
    source = f"{FOUR_GIB_TEST}    import kvbudget; kvbudget.open_device().allocate(4 << 30)"
    *_, path = script(source, "test_job.py")
    search = ("--env", "CACHE_BYTES", "--oom-message", "over its cap")
    search += ("--low", "3GiB", "--high", "5GiB", "--step", "1GiB")
    command = ("--", sys.executable, "-m", "pytest", path)
    found = cli("fit", "--json", "--device", "fake:24GiB", *search, *command).json
    assert figures(found, "least", "peak_bytes") == (4 * GiB, 4 * GiB)
