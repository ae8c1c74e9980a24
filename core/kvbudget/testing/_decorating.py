"""Context managers that, as decorators, also cover the bodies of coroutines and generators.

``contextlib``'s cover only the call, which for those returns before any of the body has run.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Opener = Callable[[], AbstractContextManager[Any]]


class Block(Generic[T]):
    def __init__(self, open_block: Callable[[], AbstractContextManager[T]]) -> None:
        self._open = open_block
        self._entered: list[AbstractContextManager[T]] = []

    def __enter__(self) -> T:
        value = (block := self._open()).__enter__()
        self._entered.append(block)
        return value

    def __exit__(self, *details: Any) -> bool | None:
        return self._entered.pop().__exit__(*details)

    def __call__(self, function: F) -> F:
        kinds = (
            (inspect.iscoroutinefunction, _coroutine),
            (inspect.isgeneratorfunction, _generator),
            (inspect.isasyncgenfunction, _async_generator),
        )
        wrap = next((wrap for is_kind, wrap in kinds if is_kind(function)), _call)
        return cast(F, functools.wraps(function)(wrap(self._open, function)))


def block_or_decorator(function: Callable[P, Iterator[T]]) -> Callable[P, Block[T]]:
    manager = contextmanager(function)

    @functools.wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> Block[T]:
        manager(*args, **kwargs)  # Wrong arguments fail here, and not as the block is entered.
        return Block(functools.partial(manager, *args, **kwargs))

    return make


def _call(open_block: Opener, function: Any) -> Callable[..., Any]:
    """A plain function, such as another decorator's wrapper, may return a body that has not run."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with open_block():
            result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            return _coroutine(open_block, lambda: result)()
        if inspect.isgenerator(result):
            return _generator(open_block, lambda: result)()
        return (
            _async_generator(open_block, lambda: result)() if inspect.isasyncgen(result) else result
        )

    return call


def _coroutine(open_block: Opener, function: Any) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with open_block():
            return await function(*args, **kwargs)

    return call


def _generator(open_block: Opener, function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with open_block():
            try:
                return (yield from function(*args, **kwargs))
            except GeneratorExit:  # What ran before its caller stopped is judged all the same.
                return None

    return call


def _async_generator(open_block: Opener, function: Any) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with open_block():
            body = function(*args, **kwargs)
            step = body.asend(None)
            while True:
                try:
                    value = await step
                except StopAsyncIteration:
                    return
                try:
                    step = body.asend((yield value))
                except GeneratorExit:
                    await body.aclose()
                    return
                except BaseException as error:
                    step = body.athrow(error)

    return call
