"""Operators that are not torch's own, and tensors over memory that torch does not own."""

import ctypes
import itertools
import math
import sys

import pytest

from kvbudget import InputError, MiB, UnsupportedError
from kvbudget_fake import borrow, register_rule

torch = pytest.importorskip("torch")
_numbers = itertools.count()


@pytest.fixture
def library():
    """A namespace of the test's own. An operator that has only a schema is like a compiled one."""
    with torch.library._scoped_library(f"test{next(_numbers)}", "FRAGMENT") as made:
        made.ops = getattr(torch.ops, made.ns)
        yield made


@pytest.mark.parametrize("key", ["own", "CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_a_python_body_sees_the_card(kind, library, key):
    def body(tensor):
        assert (tensor.device.type, tensor.is_cuda) == (kind, kind == "cuda")
        torch.empty(64 * MiB, dtype=torch.uint8, device=f"{kind}:1")
        return tensor * 2

    library.define("twice(Tensor x) -> Tensor")
    library.impl(
        "twice", body, {"cuda": "CUDA", "npu": "PrivateUse1"}[kind] if key == "own" else key
    )
    tensor = torch.ones(2, device=kind, requires_grad="Implicit" in key)
    result = library.ops.twice(tensor)
    assert (result.tolist(), getattr(torch, kind).max_memory_allocated(1) // MiB) == ([2, 2], 64)
    if tensor.requires_grad:
        assert torch.autograd.grad(result.sum(), tensor)[0].tolist() == [2, 2]


def test_custom_op_with_its_autograd(kind, library):
    @torch.library.custom_op(f"{library.ns}::cube", mutates_args=(), device_types=kind)
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3 * torch.ones(1, device=kind)

    cube.register_autograd(lambda ctx, gradient: gradient * 7)
    tensor = torch.full([1], 2.0, device=kind, requires_grad=True)
    (result := cube(tensor)).backward()
    assert (result.item(), tensor.grad.item()) == (8, 7)


def test_a_body_that_calls_an_extension_falls_back_on_its_fake(fake, library):
    library.define("fused(Tensor x) -> Tensor")
    # This native call raises a RuntimeError, as an extension does for a tensor that is not CUDA's.
    library.impl("fused", lambda x: sys.modules["_thread"].RLock().release(), "CUDA")
    library.impl("fused", torch.empty_like, "Meta")
    with pytest.warns(RuntimeWarning, match="calls compiled code"):
        assert library.ops.fused(torch.ones(3, device="cuda")).shape == (3,)


def test_a_bodys_own_error_is_not_hidden(fake, library):
    def body(x):
        raise RuntimeError("too wide")

    library.define("fused(Tensor x) -> Tensor")
    library.impl("fused", body, "CUDA")
    library.impl("fused", torch.empty_like, "Meta")
    with pytest.raises(RuntimeError, match="too wide"):
        library.ops.fused(torch.ones(3, device="cuda"))


def test_a_compiled_operator_allocates_what_its_fake_says(fake, library):
    library.define("widen(Tensor x, Tensor lengths) -> Tensor")
    library.impl("widen", lambda x, _: torch.empty(len(x), MiB, device="cuda"), "Meta")
    result = library.ops.widen(torch.ones(2, device="cuda"), torch.ones(2))
    assert (result.is_cuda, torch.cuda.max_memory_allocated() // MiB) == (True, 8)


@pytest.mark.parametrize("written", ["Tensor(a!)", "Tensor"])
def test_what_a_compiled_operator_writes_is_unknown(fake, library, written):
    library.define(f"step({written} out, Tensor x) -> ()")
    out, source = (torch.zeros(2, dtype=torch.int32, device="cuda") for _ in range(2))
    library.ops.step(out, source)
    with pytest.raises(UnsupportedError, match="unknown"):
        out.tolist()
    assert written == "Tensor" or source.tolist() == [0, 0]


def test_with_no_fake_and_no_rule_the_run_stops_by_name(fake, library):
    library.define("mystery(Tensor x) -> Tensor")
    with pytest.raises(UnsupportedError, match=f"{library.ns}::mystery .*register_rule"):
        library.ops.mystery(torch.randn(64 * MiB, device="cuda"))


def test_a_rule_stands_for_the_kernel(fake, library):
    library.define("pack(Tensor x, Tensor(a!) count, int width=4, *, bool wide=False) -> Tensor")
    library.define("workspace(int mebibytes) -> Tensor")

    @register_rule(f"{library.ns}::pack")
    def pack(x, count, width, *, wide):
        torch.empty(32 * MiB, dtype=torch.uint8, device="cuda")
        return x.new_empty(len(x), width + wide)

    register_rule(f"{library.ns}::workspace")(lambda n: torch.empty(n * MiB // 4, device="cuda"))
    count = torch.zeros(1, dtype=torch.int32, device="cuda")
    assert library.ops.pack(torch.ones(3, device="cuda"), count).shape == (3, 4)
    assert torch.cuda.max_memory_allocated() // MiB == 32
    with pytest.raises(UnsupportedError, match="unknown"):
        count.item()
    assert library.ops.workspace(2).nbytes == 2 * MiB


def test_a_rule_replaces_a_cpu_kernel_only_if_it_says_so(fake, library):
    library.define("view(Tensor x) -> Tensor")
    library.impl("view", torch.clone, "CPU")
    for on_the_host in False, True:
        register_rule(f"{library.ns}::view", on_the_host=on_the_host)(borrow)
        assert library.ops.view(torch.ones(1)).is_cuda == on_the_host


@pytest.mark.parametrize("names", [(), ("fused",), ("aten::mm",), (print,)])
def test_a_rule_needs_an_operators_name(names):
    with pytest.raises(InputError):
        register_rule(*names)


def test_subclasses_and_dispatch_modes_see_the_card(fake):
    seen = []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str((result := function(*args, **kwargs or {})).device))
            return result

    tensor = torch.ones(1, device="cuda")
    with Watching():
        tensor.exp()
    assert seen == ["cuda:0"]


def test_a_borrowed_tensor_shares_values_and_owns_nothing(fake):
    owner, host = torch.zeros(MiB, device="cuda"), torch.zeros(2)
    alias, view = borrow(owner[4:]), borrow(host)
    owner[4], host[1] = 5, 6
    assert (alias[0].item(), view.tolist(), alias.data_ptr()) == (5, [0, 6], owner[4:].data_ptr())
    del owner
    assert (torch.cuda.memory_allocated(), view.is_cuda) == (0, True)


def test_a_dlpack_capsule_of_raw_memory_becomes_a_tensor(fake):
    raw, shape = fake.malloc(64 * MiB), (ctypes.c_int64 * 2)(4, 16 * MiB)
    # The data, CUDA's first card, two dimensions of unsigned bytes, the shape, and no more.
    words = raw.address, 2, 2 | 1 << 32 | 8 << 40 | 1 << 48, ctypes.addressof(shape), 0, 0, 0, 0
    described = (ctypes.c_uint64 * 8)(*words)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    tensor = torch.from_dlpack(make(("PyCapsule_New", ctypes.pythonapi))(described, b"dltensor", 0))
    assert (tensor.data_ptr(), tensor.dtype, tensor.is_cuda) == (raw.address, torch.uint8, True)
    assert (math.prod(tensor.shape), torch.cuda.memory_allocated()) == (64 * MiB, 0)


def test_torch_npu_is_a_package_whose_operators_take_rules(ascend):
    import torch_npu
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL
    from torch_npu.npu.utils import get_cann_version

    assert ProcessGroupHCCL.Options().hccl_config == {}
    assert (get_cann_version(), torch_npu.npu.get_soc_version()) == (torch.version.cann, 223)
    weight = torch.ones(17, 17, dtype=torch.float16, device="npu")
    tiled = torch_npu.npu_format_cast(weight, torch_npu.Format.FRACTAL_NZ)
    assert (torch_npu.get_npu_format(tiled), tiled.untyped_storage().nbytes()) == (29, 32 * 32 * 2)
    with pytest.raises(UnsupportedError, match="npu::npu_made_up"):
        torch_npu.npu_made_up(weight)
    register_rule("npu::npu_made_up")(lambda x: x.new_empty(3))
    assert torch_npu.npu_made_up(weight).shape == (3,)


def test_several_results_in_one_list_of_outs_are_returned(fake, library):
    library.define("attend(Tensor x, *, Tensor(a!)[] out) -> (Tensor(a!), Tensor(a!))")
    outs = [torch.zeros(size, dtype=torch.int64, device="cuda") for size in (2, 3)]
    results = library.ops.attend(torch.ones(1, device="cuda"), out=outs)
    assert [each.data_ptr() for each in results] == [each.data_ptr() for each in outs]
    with pytest.raises(UnsupportedError, match="unknown"):
        outs[1].tolist()
