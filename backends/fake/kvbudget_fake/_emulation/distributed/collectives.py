"""The kernels of torch's ``c10d`` operators. Each waits for the other ranks before it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from kvbudget_fake._device.notices import unsupported
from kvbudget_fake._emulation.contents import Operand
from kvbudget_fake._emulation.distributed import point_to_point
from kvbudget_fake._emulation.distributed.ranks import (
    Rank,
    count_of,
    read,
    reduction_of,
    split,
    write,
)
from kvbudget_fake._emulation.launching import common_session
from kvbudget_fake._emulation.layouts import tensors_in
from kvbudget_fake._emulation.operators import describe
from kvbudget_fake._emulation.tensors import operand

Operands = Sequence[Operand]


def _call(name: str, operands: Operands, *details: object) -> str:
    """Describe a collective by what every rank must agree on."""
    sizes = ", ".join(f"{count_of(each)} of {each.layout.dtype}" for each in operands)
    return f"{name}({', '.join(filter(None, [sizes, *map(str, details)]))})"


def _all_reduce(rank: Rank, tensors: Operands, operation: Any, root: int | None = None) -> None:
    call = _call("reduce" if root is not None else "all_reduce", tensors, operation.name)
    values = [read(each) for each in tensors]
    replies = rank.exchange(call, [values if root in (None, r) else [] for r in range(rank.count)])
    if root in (None, rank.number) and not rank.is_alone:
        for target, parts in zip(tensors, zip(*replies, strict=True), strict=True):
            write(target, [rank.reduce(parts, operation)])


def _broadcast(rank: Rank, tensors: Operands, root: int) -> None:
    values = [read(each) for each in tensors] if rank.number == root else []
    replies = rank.exchange(_call("broadcast", tensors, f"from {root}"), [values] * rank.count)
    if rank.number != root and not rank.is_alone:
        for target, value in zip(tensors, replies[root], strict=True):
            write(target, [value])


def _gather(rank: Rank, outputs: Any, inputs: Operands, root: int | None = None) -> None:
    """Each output is a tensor for all ranks' parts, or a list with one for each."""
    whole = [each for each, out in zip(inputs, outputs, strict=False) if isinstance(out, Operand)]
    values = [read(each) for each in inputs]
    replies = rank.exchange(
        _call("all_gather" if root is None else f"gather_to_{root}", whole),
        [values if root in (None, r) else [] for r in range(rank.count)],
    )
    if root not in (None, rank.number):
        return
    for output, source, parts in zip(outputs, inputs, zip(*replies, strict=True), strict=True):
        if isinstance(output, Operand):
            _check_multiple(output, source, rank.count)
            write(output, parts)
        else:
            _check_count(output, rank.count)
            for target, part in zip(output, parts, strict=True):
                write(target, [part])


def _reduce_scatter(rank: Rank, outputs: Operands, inputs: Any, operation: Any) -> None:
    chunks = []
    for output, source in zip(outputs, inputs, strict=True):
        if isinstance(source, Operand):
            _check_multiple(source, output, rank.count)
            chunks.append(split(read(source), [count_of(output)] * rank.count))
        else:
            _check_count(source, rank.count)
            chunks.append([read(each) for each in source])
    whole = [each for each in inputs if isinstance(each, Operand)]
    call = _call("reduce_scatter", whole, operation.name)
    replies = rank.exchange(call, list(zip(*chunks, strict=True)))
    for target, parts in zip(outputs, zip(*replies, strict=True), strict=True):
        write(target, [rank.reduce(parts, operation)])


def _scatter(rank: Rank, outputs: Operands, inputs: Sequence[Operands], root: int) -> None:
    outgoing = [[read(each)] for each in inputs[0]] if rank.number == root else [[]] * rank.count
    replies = rank.exchange(_call("scatter", outputs, f"from {root}"), outgoing)
    write(outputs[0], replies[root] or [None])


def _all_to_all(rank: Rank, outputs: Operands, inputs: Operands) -> None:
    _check_count(inputs, rank.count)
    replies = rank.exchange("all_to_all()", [[read(each)] for each in inputs])
    for target, parts in zip(outputs, replies, strict=True):
        write(target, parts)


def _all_to_all_single(
    rank: Rank, output: Operand, source: Operand, _received: list[int], sent: list[int]
) -> None:
    rows = source.layout.shape[0]
    if sum(sent) != rows if sent else rows % rank.count:
        raise RuntimeError("Split sizes don't match the total size of dimension 0")
    counts = [
        n * count_of(source) // (rows or 1) for n in sent or [rows // rank.count] * rank.count
    ]
    replies = rank.exchange("all_to_all()", [[part] for part in split(read(source), counts)])
    write(output, [part for (part,) in replies])


def _check_multiple(whole: Operand, part: Operand, ranks: int) -> None:
    if whole.layout.dtype != part.layout.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.nbytes != part.nbytes * ranks:
        raise ValueError("one tensor's size must be equal to world_size times the other's size")


def _check_count(operands: Operands, ranks: int) -> None:
    if len(operands) != ranks:
        raise ValueError(f"expected a list of {ranks} tensors, but got {len(operands)}")


# Each takes the rank, and then the operator's arguments in order, apart from the group.
_COLLECTIVES: dict[str, Callable[..., None]] = {
    "allreduce_": lambda rank, *args: _all_reduce(rank, *args[:2]),
    "allreduce_coalesced_": lambda rank, *args: _all_reduce(rank, *args[:2]),
    "reduce_": lambda rank, *args: _all_reduce(rank, *args[:3]),
    "broadcast_": lambda rank, *args: _broadcast(rank, *args[:2]),
    "allgather_": lambda rank, *args: _gather(rank, *args[:2]),
    "allgather_into_tensor_coalesced_": lambda rank, *args: _gather(rank, *args[:2]),
    "allgather_coalesced_": lambda rank, by_rank, inputs, *_: _gather(
        rank, [list(each) for each in zip(*by_rank, strict=True)], inputs
    ),
    "_allgather_base_": lambda rank, output, source, *_: _gather(rank, [output], [source]),
    "gather_": lambda rank, *args: _gather(rank, *args[:3]),
    "reduce_scatter_": lambda rank, *args: _reduce_scatter(rank, *args[:3]),
    "reduce_scatter_tensor_coalesced_": lambda rank, *args: _reduce_scatter(rank, *args[:3]),
    "_reduce_scatter_base_": lambda rank, output, source, operation, *_: _reduce_scatter(
        rank, [output], [source], operation
    ),
    "scatter_": lambda rank, *args: _scatter(rank, *args[:3]),
    "alltoall_": lambda rank, *args: _all_to_all(rank, *args[:2]),
    "alltoall_base_": lambda rank, *args: _all_to_all_single(rank, *args[:4]),
    "barrier": lambda rank, *_: barrier(rank),
}
# NCCL wants one run of memory, so torch copies these arguments' lists into a flat tensor.
_FLATTENED = {"allgather_": 0, "reduce_scatter_": 1}


def barrier(rank: Rank) -> None:
    rank.exchange("barrier()", [[]] * rank.count)


def finished_work(result: Any = ()) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(list(result))
    return torch._C._distributed_c10d._create_work_from_future(future)


def launch(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = describe(overload)
    name = operator.name.removeprefix("c10d::")
    arguments = dict(zip(operator.parameters, args, strict=False)) | kwargs
    if name == "check_for_nan":
        return None
    group = dist.ProcessGroup.unbox(arguments.pop("process_group"))
    rank = Rank(group, common_session(operator, arguments))
    if "reduce_op" in arguments:
        arguments["reduce_op"] = reduction_of(arguments["reduce_op"])
    _check_tensors(rank, name, arguments)
    operands = [_as_operands(value) for value in arguments.values()]
    if name in point_to_point.KERNELS:
        return (point_to_point.KERNELS[name](rank, *operands) or finished_work()).boxed()
    if name not in _COLLECTIVES:
        raise unsupported(f"the collective {operator.name} is not emulated")
    if rank.is_vendors and name in _FLATTENED:
        rank.session.hold([sum(each.nbytes for each in tensors_in(args[_FLATTENED[name]]))])
    rank.session.emulation.queue(lambda: _COLLECTIVES[name](rank, *operands))
    work = finished_work(tensors_in(args[0])).boxed()
    return (args[0], work) if len(operator.returned) == 2 else work


def _check_tensors(rank: Rank, name: str, arguments: dict[str, Any]) -> None:
    for tensor in tensors_in(list(arguments.values())):
        if tensor.is_sparse:
            raise unsupported("collectives of sparse tensors are not emulated")
        is_nccl = rank.is_vendors and rank.session.device_type == "cuda"
        if is_nccl and tensor.dtype == torch.int16 and "reduce_op" in arguments:
            raise TypeError("NCCL cannot reduce tensors of type Short")
        # The parts of a list are copied one by one, and so may have any strides.
        checked = rank.is_vendors and name not in _FLATTENED
        if checked and not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be contiguous")
    operation = arguments.get("reduce_op")
    if rank.is_vendors and operation is not None and operation.name.startswith("B"):
        raise ValueError(f"Cannot use ReduceOp.{operation.name} with NCCL")


def _as_operands(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return operand(value)
    return [_as_operands(item) for item in value] if isinstance(value, list) else value
