"""A guard or a section that decorates a function covers its body, whenever that runs."""

import asyncio
import functools
import inspect

import pytest

from kvbudget import GiB
from kvbudget.testing import MemoryGuardError, memory_guard, memory_section
from kvbudget_fake import FakeDevice


def plain(work):
    return work()


async def coroutine(work):
    await asyncio.sleep(0)
    return work()


def generator(work):
    yield 1
    yield work()
    yield 3


async def async_generator(work):
    yield 1
    yield work()
    yield 3


def hidden(function):
    return functools.wraps(function)(lambda work: function(work))


async def collect(items):
    return [item async for item in items]


def finish(result):
    if inspect.isasyncgen(result):
        return asyncio.run(collect(result))[1]
    if inspect.isgenerator(result):
        return list(result)[1]
    return asyncio.run(result) if inspect.iscoroutine(result) else result


pytestmark = pytest.mark.usefixtures("quick_gc")
KINDS = plain, coroutine, generator, async_generator
kinds = pytest.mark.parametrize("function", [*KINDS, *map(hidden, KINDS[1:])])


@kinds
def test_a_guard_covers_the_body(function):
    device = FakeDevice(8 * GiB)
    guarded = memory_guard(leak=0, device=device)(function)
    for is_kind in inspect.iscoroutinefunction, inspect.isgeneratorfunction:
        assert is_kind(guarded) == is_kind(function)
    assert finish(guarded(lambda: "result")) == "result"
    with pytest.raises(ZeroDivisionError):
        finish(guarded(lambda: 1 / 0))
    with pytest.raises(MemoryGuardError, match=r"leaked 1\.00 GiB"):
        finish(guarded(lambda: device.allocate(GiB)))


@kinds
def test_a_section_covers_the_body(function):
    device = FakeDevice(8 * GiB)
    marked = memory_section("step", device=device)(function)
    with memory_guard("1GiB", section="step") as guard:
        finish(marked(lambda: device.allocate(GiB)))
    assert guard.used_bytes == GiB


def test_a_generator_that_is_closed_early_is_judged():
    device = FakeDevice(8 * GiB)
    items = memory_guard(leak=0, device=device)(generator)(lambda: device.allocate(GiB))
    next(items), next(items)
    with pytest.raises(MemoryGuardError):
        items.close()


def test_values_and_errors_reach_an_async_generator():
    @memory_guard(leak=0, device=FakeDevice(GiB))
    async def echo():
        try:
            yield (yield)
        except KeyError:
            yield "caught"

    async def converse(items):
        return await anext(items), await items.asend(7), await items.athrow(KeyError())

    assert asyncio.run(converse(echo())) == (None, 7, "caught")
