"""Defining a case, and measuring it."""

from functools import partial

import torch

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
CASES = {}


def measure(case):
    """Return how far allocated memory peaks and ends above its start, and the most reserved."""
    torch.manual_seed(0)
    step = case()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = step()
    torch.cuda.synchronize()
    readings = {
        "peak": torch.cuda.max_memory_allocated() - before,
        "kept": torch.cuda.memory_allocated() - before,
        "reserved": torch.cuda.max_memory_reserved(),
    }
    del result
    return readings


def case(function):
    CASES[function.__name__] = function
    return function


def floats(*shape, dtype=SINGLE, grad=False):
    return lambda: torch.randn(*shape, dtype=dtype, device="cuda", requires_grad=grad)


def indices(limit, *shape):
    return lambda: torch.randint(limit, shape, device="cuda")


def operator(name, function, *inputs):
    CASES[name] = lambda: partial(function, *(make() for make in inputs))


def backward(function):
    def step(*inputs):
        output = function(*inputs)
        output.backward(torch.ones_like(output))

    return step
