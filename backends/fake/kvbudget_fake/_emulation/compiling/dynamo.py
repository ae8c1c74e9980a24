"""Letting Dynamo trace emulated tensors as it would a GPU's.

Its stand-ins for them stay on the carrier device, where autograd needs no driver. Only what the
traced program is told of them, and what it asks for, is translated.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch._dynamo import eval_frame, output_graph, trace_rules, utils
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import TensorVariable, torch_function

from kvbudget_fake._emulation import default_device, kernels
from kvbudget_fake._emulation.mode import DeviceNames, with_translation
from kvbudget_fake._emulation.naming import NpuDevice
from kvbudget_fake._emulation.session import shown_for
from kvbudget_fake._imports import patched

_State = torch_function.SymbolicTorchFunctionState
_start_state: Any = _State.__init__
_specialize: Any = TensorVariable.specialize
_set_modes: Any = utils.set_torch_function_mode_stack


def _start_without_the_mode(state: Any, modes: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo would trace into the mode at every operator. Its guards still see it."""
    modes = list(modes)
    _start_state(state, modes, *args, **kwargs)
    kept = [
        v for v, mode in zip(state.mode_stack, modes, strict=True) if type(mode) is not DeviceNames
    ]
    state.mode_stack.clear()
    state.mode_stack.extend(kept)


def _set_modes_keeping_ours(modes: list[Any]) -> None:
    """Compiled code that enters another mode sets the whole stack, as it was traced."""
    ours = [each for each in utils.get_torch_function_mode_stack() if type(each) is DeviceNames]
    lacks_ours = not any(type(each) is DeviceNames for each in modes)
    _set_modes([*modes, *ours] if lacks_ours else modes)


def _specialize_as_shown(tensor: Any) -> dict[str, Any]:
    properties: dict[str, Any] = _specialize(tensor)
    return properties | {"device": shown_for(properties["device"])}


def _never_compile(*functions: Any) -> None:
    """Between compiled graphs the emulation runs as eager code, which Dynamo would compile."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


@functools.cache
def _skip_this_package() -> None:
    """Finalizers and patched functions run in the midst of compiled code too."""
    traced = Path(default_device.__file__)
    paths = {*traced.parent.iterdir(), *traced.parent.parent.iterdir()} - {traced, traced.parent}
    trace_rules.SKIP_DIRS.extend(map(str, paths))
    trace_rules._recompile_re()


def _forget_torchs_functions() -> None:
    """Dynamo knows torch's functions by identity, and the emulation replaces some."""
    trace_rules.clear_lru_cache()
    module = sys.modules["torch._dynamo.variables.torch"]
    for owner in module, module.TorchInGraphFunctionVariable:
        for member in vars(owner).values():
            getattr(getattr(member, "__func__", member), "cache_clear", lambda: None)()


@contextmanager
def installed() -> Iterator[None]:
    _never_compile(DeviceNames.__torch_function__, kernels.as_kernel(print))  # All share its code.
    _skip_this_package()
    utils.common_constant_types.add(NpuDevice)
    compile_graph = output_graph.OutputGraph.call_user_compiler
    patches = {
        f"{_State.__module__}.{_State.__name__}.__init__": _start_without_the_mode,
        "torch._dynamo.utils.set_torch_function_mode_stack": _set_modes_keeping_ours,
        "torch._dynamo.utils.run_node": with_translation(utils.run_node),
        "torch._dynamo.variables.TensorVariable.specialize": staticmethod(_specialize_as_shown),
        "torch._dynamo.output_graph.OutputGraph.call_user_compiler": with_translation(
            compile_graph
        ),
    }
    _forget_torchs_functions()
    try:
        with patched(patches):
            yield
    finally:
        _forget_torchs_functions()
