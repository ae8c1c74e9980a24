"""Working out values on the host, where they are known and small enough."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import attrs
import torch

from kvbudget_fake._emulation.contents import LARGEST_BYTES, ZERO, Operand
from kvbudget_fake._emulation.generators import DeviceGenerator, drawing_from
from kvbudget_fake._emulation.layouts import tensors_in
from kvbudget_fake._emulation.operators import Operator

_CPU = torch.device("cpu")
_HALVES = (torch.float16, torch.bfloat16)
# GPUs compute these in single precision. Some CPU kernels refuse the mix of types that results.
_WIDENED = {
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "histc"),
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_batch_norm"),
    *("native_group_norm_backward", "native_batch_norm_backward", "_softmax", "_log_softmax"),
    *("_softmax_backward_data", "_log_softmax_backward_data"),
}
_SINGLE_PRECISION_SETTINGS = {"half_to_float": False, "input_dtype": torch.float32}
_ADD_UP = {"sum", "mm", "bmm"}
_KEEP_A_UNIFORM_VALUE = {"mean", "amax", "amin", "max", "min", "all", "any"}
# Operators that choose positions, and which of their results holds the positions.
_CHOICES = {"topk": 1, "sort": 1, "max": 1, "min": 1, "argmax": 0, "argmin": 0, "multinomial": 0}
_VERDICTS_IF_FINITE = {
    "eq": True,
    "ne": False,
    "isnan": False,
    "isposinf": False,
    "isneginf": False,
}


@contextmanager
def with_autograd() -> Iterator[None]:
    """Let the host differentiate, which is switched off inside a kernel."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView:
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with (
        torch._C._ForceDispatchKeyGuard(included, excluded),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def operands_in(values: Iterable[object]) -> list[Operand]:
    found = []
    for value in values:
        if isinstance(value, Operand):
            found.append(value)
        elif type(value) is list:
            found += operands_in(value)
    return found


def _mapped(value: Any, convert: Callable[[Operand], torch.Tensor]) -> Any:
    if isinstance(value, Operand):
        return convert(value)
    if isinstance(value, list):
        return [_mapped(item, convert) for item in value]
    if isinstance(value, torch._C.Generator):
        return None
    return _CPU if isinstance(value, torch.device) else value


def _read(operand: Operand) -> torch.Tensor:
    return operand.read().contiguous() if operand.uniform else operand.read()


def _widened(value: Any, *, every_type: bool) -> Any:
    narrow = isinstance(value, torch.Tensor) and (every_type or value.dtype in _HALVES)
    return value.float() if narrow else value


@attrs.frozen(kw_only=True, eq=False)
class Step:
    """One kernel's effect on values. A graph keeps its steps and runs them again."""

    operator: Operator
    arguments: Mapping[str, Any]
    results: Sequence[Operand | None] = ()
    generator: DeviceGenerator

    @property
    def inputs(self) -> list[Operand]:
        skipped = self.operator.overwritten
        values = [value for name, value in self.arguments.items() if name not in skipped]
        return operands_in(values)

    def run(self) -> None:
        inputs = self.inputs
        written = operands_in([self.arguments.get(name) for name in self.operator.written])
        outputs = written + operands_in(self.results)
        assumed = any(each.contents.assumed for each in inputs)
        if (
            self.operator.computable
            and all(each.known for each in inputs)
            and (self._stays_uniform(inputs, outputs) or self._computes(inputs, written, outputs))
        ):
            for each in outputs:
                each.contents.assumed = assumed or (each.contents.assumed and not each.whole)
            return
        if self.operator.random:
            self.generator.take_seed()
        for each in outputs:
            each.forget()
        self._assume_finite(outputs)
        self._assume_choice(outputs)

    def call(self, convert: Callable[[Operand], torch.Tensor] | None = None) -> Any:
        """Run the CPU's kernel."""
        operator = self.operator
        hosts = {
            name: _mapped(value, convert or (Operand.window if name in operator.written else _read))
            for name, value in self.arguments.items()
        }
        arguments = hosts
        if operator.name in _WIDENED and not operator.overwritten:
            arguments = {
                name: _widened(value, every_type=operator.name == "histc")
                for name, value in hosts.items()
            } | {name: value for name, value in _SINGLE_PRECISION_SETTINGS.items() if name in hosts}
        drawing = drawing_from(self.generator.take_seed()) if operator.random else nullcontext()
        with drawing, torch._C._DisableAutocast():
            results = operator.callable_for(arguments)(**arguments)
        for name in operator.written:
            if arguments.get(name) is not hosts.get(name):
                hosts[name].copy_(arguments[name])
        return results

    def _stays_uniform(self, inputs: list[Operand], outputs: list[Operand]) -> bool:
        """Follow one value through tensors of any size, such as those of zeros and ones."""
        operator = self.operator
        if operator.random or len(outputs) != 1 or not all(each.uniform for each in inputs):
            return False
        (output,) = outputs
        reduces = operator.name in _ADD_UP or operator.name in _KEEP_A_UNIFORM_VALUE
        if not output.nbytes or not output.whole or output.conjugate or output.negative:
            return False
        if any(each.dim() for each in tensors_in(list(self.arguments.values()))):
            return False
        if not (
            operator.pointwise
            or (
                reduces and any(each.nbytes > each.contents.policy.largest_bytes for each in inputs)
            )
        ):
            return False

        def one_element(operand: Operand) -> torch.Tensor:
            element = operand.element().to(operand.layout.dtype, copy=True)
            return element.reshape([1] * len(operand.layout.shape))

        try:
            value = self.call(one_element).reshape(())
        except NotImplementedError:
            return False
        if operator.name == "sum":
            value = value * (math.prod(inputs[0].layout.shape) // math.prod(output.layout.shape))
        elif operator.name in _ADD_UP:
            value = value * inputs[0].layout.shape[-1]
        output.contents.become(value.to(output.layout.dtype))
        return True

    def _computes(
        self, inputs: list[Operand], written: list[Operand], outputs: list[Operand]
    ) -> bool:
        if not (
            all(each.small or not each.uniform for each in inputs)
            and all(each.contents.can_hold_data(each.layout.dtype) for each in outputs)
            and all(each.known or each.whole for each in written)
        ):
            return False
        try:
            results = self.call()
        except NotImplementedError:  # The CPU has no kernel for this operator or type.
            return False
        for result, values in zip(self.results, flattened(results), strict=False):
            if result is None:
                continue
            if isinstance(values, torch.Tensor) and values.shape == result.layout.shape:
                result.window().copy_(values)
            elif self.operator.name != "native_batch_norm":  # Its spare results go unread.
                result.contents.become(None)
        return True

    def _assume_finite(self, outputs: list[Operand]) -> None:
        """torch's checks for NaN and infinity compare a tensor with itself, or with infinity."""
        verdict = _VERDICTS_IF_FINITE.get(self.operator.name)
        if verdict is None or not outputs[0].whole:
            return
        tested = self.arguments["self"]
        other = self.arguments.get("other", tested)
        infinite = isinstance(other, float) and math.isinf(other)
        if infinite or (isinstance(other, Operand) and other == tested):
            answer = verdict != infinite
            outputs[0].contents.become(torch.tensor(answer, dtype=outputs[0].layout.dtype))
            outputs[0].contents.assumed = True

    def _assume_choice(self, outputs: list[Operand]) -> None:
        """Deal positions out in turn, so that experts get equal loads.

        Dealing starts in the middle, as the first and last tokens of a vocabulary end a text.
        """
        position = _CHOICES.get(self.operator.name)
        if position is None or position >= len(outputs):
            return
        chosen, among = outputs[position], self.arguments["self"].layout.shape
        if not (chosen.whole and 0 < chosen.nbytes <= LARGEST_BYTES and among):
            return
        dim = self.arguments.get("dim", None if self.operator.name.startswith("arg") else -1)
        count = math.prod(among) if dim is None else among[dim]
        chosen.contents.become(ZERO)
        window = chosen.window()
        if dim is not None and window.dim() == len(among):
            window = window.movedim(dim, -1)
            width = window.shape[-1]
        else:
            width = 1
        rows = torch.arange(window.numel() // width).unsqueeze(1)
        dealt = count // 2 + rows * (width if width < count else 1) + torch.arange(width)
        window.copy_((dealt % count).view(window.shape))
        chosen.contents.assumed = True


def flattened(results: Any) -> Iterator[Any]:
    """Yield each tensor, layout or other value among an operator's results."""
    if type(results) in (list, tuple):
        for item in results:
            yield from flattened(item)
    else:
        yield results
