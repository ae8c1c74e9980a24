"""The pytest plugin: ``--fake-device``, the ``fake_device`` fixture, the ``memory_guard`` marker.

pytest imports this wherever kvbudget is installed, so each hook imports what it needs when used.
"""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from kvbudget_fake._launching import CARD_VARIABLE

if TYPE_CHECKING:
    from kvbudget_fake._fake import FakeDevice
    from kvbudget_fake._recording.reporter import Reporter

__all__ = ["fake_device"]

_TESTS_VARIABLE = "KVBUDGET_FIT_TESTS"
_suite_card = pytest.StashKey["FakeDevice | None"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("kvbudget").addoption(
        "--fake-device",
        metavar="CARD",
        help="run the suite with torch emulated on fake cards, such as l4, 24GiB or l4,count=2",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start emulating before any conftest.py can ask whether there is a GPU."""
    _use_card(early_config, early_config.known_args_namespace.fake_device)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memory_guard(baseline, *, tolerance=1.0, leak=None, section=None, device=None): fail if "
        "the test takes more device memory than baseline times tolerance, or keeps more than leak",
    )
    _use_card(config, config.getoption("fake_device"))  # For a plugin that a conftest.py loaded.
    if folder := os.environ.get(_TESTS_VARIABLE):
        config.pluginmanager.register(_TestMeasurer(folder))


def _use_card(config: pytest.Config, card: str | None) -> None:
    if _suite_card in config.stash or (card is None and CARD_VARIABLE not in os.environ):
        return
    from contextlib import ExitStack

    from kvbudget import KVBudgetError
    from kvbudget_fake import _startup
    from kvbudget_fake._backend import open_card
    from kvbudget_fake._fake import FakeDevice
    from kvbudget_fake._launching.occupying import current_process, start_run

    # Python joins a parent's run as it starts, unless the command replaced PYTHONPATH. The cards
    # of `kvbudget fit` and `run` beat the option, as those must be able to measure and resize them.
    _startup.join_inherited_run()
    process = current_process()
    if _startup.reporter:
        config.pluginmanager.register(_TestRecorder(_startup.reporter))
    elif card is not None:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        try:
            settings = open_card(card).settings
            if process is None or process.machine.settings != settings:  # Not pytest-xdist's.
                process = stack.enter_context(start_run(FakeDevice, settings))
        except KVBudgetError as error:
            raise pytest.UsageError(f"--fake-device: {error}") from None
    config.stash[_suite_card] = process.device(0) if process else None


class _TestRecorder:
    """Tells `kvbudget fit` where each test begins and ends.

    It also reports skips, since a suite that skips on a small card still passes.
    """

    def __init__(self, reporter: "Reporter") -> None:
        self._reporter = reporter

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.skipped:
            self._reporter.trace.add_skipped_test(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if self._reporter.recorder is None:
            return (yield)
        with self._reporter.recorder.test(item.nodeid):
            return (yield)


class _TestMeasurer:
    """On a device that cannot be replayed, `kvbudget fit` has the guard measure each test."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        with (self._folder / "tests").open("a") as file:
            if not (self._folder / "measure").exists():
                return (yield)
            import json

            from kvbudget.testing import memory_guard

            with memory_guard(leak="1024TiB") as guard:
                yield
            file.write(json.dumps([item.nodeid, guard.used_bytes]) + "\n")


def pytest_report_header(config: pytest.Config) -> str | None:
    card = config.stash.get(_suite_card, None)
    if card is None:
        return None
    count, name = card.settings.count, card.settings.description().name
    cards = f"a fake {name}" if count == 1 else f"{count} fake cards, each a {name}"
    return f"kvbudget: torch is emulated on {cards}"


@pytest.fixture
def fake_device(request: pytest.FixtureRequest) -> Iterator["FakeDevice"]:
    """A fake card, which ``kvbudget.open_device()`` also gives during the test.

    It is the first card that the whole run is on, if any, and otherwise a fresh one. Parametrize it
    indirectly with names such as ``"l4"`` or ``"24GiB"`` to choose fresh cards. In a run that is
    emulated, torch follows it.
    """
    from kvbudget import use_device
    from kvbudget_fake._backend import open_card
    from kvbudget_fake._fake import FakeDevice
    from kvbudget_fake._launching.occupying import current_process, start_run

    chosen, suite = getattr(request, "param", None), current_process()
    if suite is None:
        with use_device(device := open_card("0" if chosen is None else chosen)):
            yield device
    elif chosen is None:
        yield suite.device(0)
    else:
        with start_run(FakeDevice, open_card(chosen).settings) as process:
            yield process.device(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    marker = item.get_closest_marker("memory_guard")
    if marker is None:
        return (yield)
    from kvbudget import BackendUnavailableError, KVBudgetError
    from kvbudget.testing import memory_guard

    try:
        guard = memory_guard(*marker.args, **marker.kwargs)
    except TypeError as error:
        hint = "after the baseline, name each argument: tolerance, leak, section or device"
        raise pytest.fail.Exception(f"{error}; {hint}", pytrace=False) from None
    in_test = False
    try:
        with guard:
            in_test = True
            yield
            in_test = False
    except KVBudgetError as error:
        if in_test:
            raise
        hint = "; or run with --fake-device" * isinstance(error, BackendUnavailableError)
        raise pytest.fail.Exception(f"memory_guard: {error}{hint}", pytrace=False) from None
