"""What an operator's schema and tags say about it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch

_OVERWRITE_SELF = {
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"),
    *("exponential_", "cauchy_", "log_normal_", "geometric_"),
}
_SAME_FOR_EVERY_ELEMENT = {"copy_", "fill_", "zero_", "masked_fill_", "where"}
_TAKE_HOST_TENSORS = {"index", "_index_put_impl_"}
_SIZED_BY_NUMBERS = {"arange", "range", "linspace", "logspace", "histc"}
# This operator updates its running statistics although its schema does not say so.
_UNDECLARED_WRITES = {"native_batch_norm": ("running_mean", "running_var")}


@attrs.frozen(kw_only=True, eq=False)
class Operator:
    """``overwritten`` are the ``written`` arguments whose old values do not matter.

    ``returned`` names, for each result, the argument that it is, or None for a new tensor.
    ``neutral_kernel`` is the dispatch key of a kernel that only makes views or calls operators.
    Unless it is ``computable``, no kernel may be run on the host for its values.
    """

    name: str
    function: Callable[..., Any]
    by_overload_name: Callable[..., Any] | None = None
    parameters: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    tensor_parameters: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    overwritten: tuple[str, ...] = ()
    returned: tuple[str | None, ...] = ()
    random: bool = False
    pointwise: bool = False
    needs_values: bool = False
    neutral_kernel: Any = None
    takes_host_tensors: bool = False
    takes_sizes: bool = False
    computable: bool = True

    def callable_for(self, arguments: Mapping[str, Any]) -> Callable[..., Any]:
        """A number that C++ wrapped in a tensor arrives bare, and needs the scalar overload."""
        for name in self.tensor_parameters:
            if isinstance(arguments.get(name), (int, float, complex)):
                return self.by_overload_name or self.function
        return self.function


@functools.cache
def describe(overload: Any) -> Operator:
    schema, tags = overload._schema, overload.tags
    name = schema.name.removeprefix("aten::")
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    by_alias = {frozenset(each.alias_info.before_set): each.name for each in written}
    return Operator(
        name=name,
        function=overload,
        by_overload_name=overload.overloadpacket,
        parameters=tuple(each.name for each in schema.arguments),
        defaults={each.name: each.default_value for each in schema.arguments},
        tensor_parameters=tuple(
            each.name for each in schema.arguments if str(each.type) == "Tensor"
        ),
        written=(*(each.name for each in written), *_UNDECLARED_WRITES.get(name, ())),
        overwritten=tuple(each.name for each in written if each.is_out or name in _OVERWRITE_SELF),
        returned=tuple(
            by_alias.get(frozenset(each.alias_info.before_set)) if each.alias_info else None
            for each in schema.returns
        ),
        random=torch.Tag.nondeterministic_seeded in tags,
        pointwise=torch.Tag.pointwise in tags or name in _SAME_FOR_EVERY_ELEMENT,
        needs_values=torch.Tag.data_dependent_output in tags
        or torch.Tag.dynamic_output_shape in tags,
        neutral_kernel=_neutral_kernel(overload),
        takes_sizes="SymInt" in str(schema) or "device" in str(schema) or name in _SIZED_BY_NUMBERS,
        takes_host_tensors=name in _TAKE_HOST_TENSORS,
    )


def _neutral_kernel(overload: Any) -> Any:
    keys = torch._C.DispatchKey
    if overload.has_kernel_for_dispatch_key(keys.CPU):
        return keys.CPU if overload.is_view else None
    composite = keys.CompositeExplicitAutogradNonFunctional
    return composite if overload.has_kernel_for_dispatch_key(composite) else None
