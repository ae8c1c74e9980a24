"""Sparse tensors in the coordinate layout. Their indices and values are dense emulated tensors.

How many elements a result has depends on values, so the CPU's kernels do all the work.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map

from kvbudget_fake._device.notices import unsupported
from kvbudget_fake._emulation.naming import CARRIER_TYPE
from kvbudget_fake._emulation.operators import describe
from kvbudget_fake._emulation.reading import require_values
from kvbudget_fake._emulation.session import current_emulation
from kvbudget_fake._emulation.tensors import operand

aten = torch.ops.aten
KEYS = torch._C.DispatchKey.SparseLazy, torch._C.DispatchKey.SparseCsrLazy
_FOR_ANY_LAYOUT = "CompositeExplicitAutograd", "CompositeImplicitAutograd"
# These only build a sparse tensor, or look at its parts.
_STRUCTURAL = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty"),
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "_dimI"),
    *("_dimV", "is_coalesced", "_coalesced_", "sparse_resize_", "sparse_resize_and_clear_"),
    *("copy_sparse_to_sparse_", "copy_", "clone", "empty_like", "resize_as_sparse_", "zero_"),
}


def launch(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = describe(overload)
    if operator.name in _STRUCTURAL and kwargs.get("layout", torch.sparse_coo) == torch.sparse_coo:
        return overload._op_dk(torch._C.DispatchKey.SparseCPU, *args, **kwargs)
    leaves, _ = tree_flatten((args, kwargs))
    devices = [each.device if isinstance(each, torch.Tensor) else each for each in leaves]
    cards = {
        each for each in devices if isinstance(each, torch.device) and each.type == CARRIER_TYPE
    }
    if len(cards) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device (in {operator.name})")
    carrier = current_emulation().session(cards.pop().index).carrier
    arguments = dict(zip(operator.parameters, args, strict=False)) | kwargs
    hosts = tree_map(functools.partial(_downloaded, operator.name), arguments)
    results = operator.callable_for(hosts)(**hosts)
    for name in operator.written:
        target = arguments[name]
        (target.resize_as_(hosts[name]) if target.is_sparse else target.resize_(hosts[name].shape))
        target.copy_(_uploaded(carrier, hosts[name]))
    if operator.returned and operator.returned[0]:
        return arguments[operator.returned[0]]
    return tree_map(functools.partial(_uploaded, carrier), results)


def _downloaded(purpose: str, value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    parts = [value._indices(), value._values()] if value.is_sparse else [value]
    require_values(map(operand, parts), f"sparse {purpose}")
    hosts = [operand(part).read().clone() for part in parts]
    return _assembled(value, *hosts) if value.is_sparse else hosts[0]


def _uploaded(carrier: torch.device, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_sparse:
        return _assembled(value, value._indices().to(carrier), value._values().to(carrier))
    if value.layout != torch.strided:
        raise unsupported(f"{value.layout} is not emulated; use torch.sparse_coo")
    return value.to(carrier)


def _assembled(like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> Any:
    return aten._sparse_coo_tensor_with_dims_and_tensors(
        *(like.sparse_dim(), like.dense_dim(), like.shape, indices, values),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=like.is_coalesced(),
    )


def kernels() -> dict[str, Callable[..., Any]]:
    """Without these, an operator's kernel for dense tensors would come before the fallback."""
    found: dict[str, Callable[..., Any]] = {}
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if name.startswith("aten::") and any(map(has, _FOR_ANY_LAYOUT)):
            packet, _, variant = name.removeprefix("aten::").partition(".")
            overload = getattr(getattr(aten, packet), variant or "default")
            found[name] = functools.partial(launch, overload)
    return found


DENSE_KERNELS: dict[str, Callable[..., Any]] = {
    f"{packet}.{name}".removesuffix(".default"): functools.partial(
        launch, getattr(getattr(aten, packet), name)
    )
    for packet in (f"_to_sparse{kind}" for kind in ("", "_csr", "_csc", "_bsr", "_bsc"))
    for name in getattr(aten, packet).overloads()
    if "out" not in name
}
