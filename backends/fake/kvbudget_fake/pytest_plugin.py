"""The pytest plugin: ``--fake-device``, the ``fake_device`` fixture, the ``memory_guard`` marker.

pytest imports this wherever kvbudget is installed, so each hook imports what it needs when used.
"""

import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from kvbudget_fake._fitting import CARD_VARIABLE

if TYPE_CHECKING:
    from kvbudget_fake._device import FakeDevice
    from kvbudget_fake._fitting.trace import Trace

__all__ = ["fake_device"]

_suite_card = pytest.StashKey["FakeDevice | None"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("kvbudget").addoption(
        "--fake-device",
        metavar="CARD",
        help="run the suite with torch emulated on a fake card, such as l4 or 24GiB",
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


def _use_card(config: pytest.Config, card: str | None) -> None:
    if _suite_card in config.stash or (card is None and CARD_VARIABLE not in os.environ):
        return
    from contextlib import ExitStack

    from kvbudget import KVBudgetError
    from kvbudget_fake._fitting import standing

    # Python adopts a parent's card as it starts, unless the command replaced PYTHONPATH. The card
    # of `kvbudget fit` beats the option, because a rerun must be able to resize it.
    if trace := standing.adopt_inherited_card():
        config.pluginmanager.register(_SkipRecorder(trace))
    elif card is not None:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        try:
            stack.enter_context(standing.stand_on(standing.open_card(card)))
        except KVBudgetError as error:
            raise pytest.UsageError(f"--fake-device: {error}") from None
    config.stash[_suite_card] = standing.current_card()


class _SkipRecorder:
    """Tells `kvbudget fit` of skips, since a suite that skips on a small card still passes."""

    def __init__(self, trace: "Trace") -> None:
        self._trace = trace

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.skipped:
            self._trace.add_skipped_test(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport


def pytest_report_header(config: pytest.Config) -> str | None:
    card = config.stash.get(_suite_card, None)
    if card is None:
        return None
    return f"kvbudget: torch is emulated on a fake {card.settings.description().name}"


@pytest.fixture
def fake_device(request: pytest.FixtureRequest) -> Iterator["FakeDevice"]:
    """A fake card, which ``kvbudget.open_device()`` also gives during the test.

    It is the card that the whole run is on, if any, and otherwise a fresh one. Parametrize it
    indirectly with names such as ``"l4"`` or ``"24GiB"`` to choose fresh cards. In a run that is
    emulated, torch follows it.
    """
    from kvbudget import use_device
    from kvbudget_fake._fitting.standing import current_card, open_card, stand_on

    chosen, suite_card = getattr(request, "param", None), current_card()
    device = (suite_card or open_card("0")) if chosen is None else open_card(chosen)
    with use_device(device) if suite_card in (None, device) else stand_on(device):
        yield device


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
