"""Fixtures shared by the backend and hardware tests."""

import functools
from contextlib import ExitStack

import pytest

import kvbudget
from tests.backends.vendors import installed_accelerator, over_standin

_accelerator = functools.cache(installed_accelerator)


@pytest.fixture
def vendor(request):
    if request.param is not None:
        if not over_standin():
            pytest.skip(f"needs the stand-in: run `nox -s {request.param.backend}`")
        return request.param
    if over_standin() or _accelerator() is None:
        pytest.skip("no accelerator")
    return _accelerator()


@pytest.fixture
def device(vendor):
    opened = kvbudget.open_device(f"{vendor.backend}:0")
    opened.empty_cache()
    return opened


@pytest.fixture
def cleanup():
    """Register what a test must give back: the device outlives it."""
    with ExitStack() as stack:
        yield stack.callback
