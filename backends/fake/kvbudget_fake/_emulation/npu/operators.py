"""torch_npu's own operators. Where its wheel is installed, that gives their schemas and shapes."""

import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kvbudget_fake._driver.ledger import round_up
from kvbudget_fake._emulation.launching import cannot_run
from kvbudget_fake._emulation.mode import with_translation
from kvbudget_fake._emulation.rules import rule_for
from kvbudget_fake._imports import patched

FORMATS = {"UNDEFINED": -1, "NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_NZ": 29}
_NAMESPACES = "npu", "atb"
_SHAPE_RULES = "meta/_meta_registrations.py", "atb/_atb_meta_registrations.py"
_SEVERAL_OUTS = re.compile(r"(?<=, )(Tensor\(a!\) \w+(?:, Tensor\(\w!\) \w+)+)\) -> \(Tensor\(a!.*")


def find(name: str) -> Callable[..., Any]:
    """Give ``torch_npu.NAME``. Libraries import such names freely, so only a call is refused."""
    if not name.startswith(("npu_", "_npu_")):
        found = [getattr(torch.ops, each) for each in _NAMESPACES if not name.startswith("__")]
        if not any(hasattr(namespace, name) for namespace in found):
            raise AttributeError(f"the emulated torch_npu has no attribute {name!r}")
    for namespace in (getattr(torch.ops, each) for each in _NAMESPACES):
        if hasattr(namespace, name):
            operator: Callable[..., Any] = getattr(namespace, name)
            return operator

    def by_rule(*args: Any, **kwargs: Any) -> Any:
        if rule := rule_for(f"npu::{name}") or rule_for(f"atb::{name}"):
            return with_translation(rule)(*args, **kwargs)
        raise cannot_run(f"npu::{name}")

    return by_rule


@functools.cache
def define() -> list[object]:
    """Define the operators, once and for good. Return what must be kept alive for that."""
    try:
        wheel = Path(str(importlib.metadata.distribution("torch_npu").locate_file("torch_npu")))
    except importlib.metadata.PackageNotFoundError:
        return []
    if hasattr(torch.ops.npu, "npu_rms_norm"):  # The real library has been loaded.
        return []
    kept: list[object] = []
    for namespace, schemas in _schemas(wheel).items():
        kept.append(library := torch.library.Library(namespace, "FRAGMENT"))
        for schema in {text.partition("(")[0]: text for text in schemas}.values():
            library.define(_as_registered(schema))
    register = torch.library.Library.impl

    def sparing_aten(library: Any, *args: Any, **kwargs: Any) -> None:
        if library.ns != "aten":
            register(library, *args, **kwargs)

    with patched({"torch.library.Library.impl": sparing_aten}):
        paths = [wheel / "op_plugin" / path for path in _SHAPE_RULES]
        return kept + [_execute(path) for path in paths if path.exists()]


def _schemas(wheel: Path) -> dict[str, list[str]]:
    """The wheel lists its own operators in a file, and ATB's only inside that library."""
    yaml = importlib.import_module("yaml")  # torch_npu needs it too.
    listing = wheel / "csrc/aten/npu_native_functions_by_codegen.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    own = yaml.load(listing.read_bytes(), loader)["custom"] if listing.exists() else []
    library = wheel / "lib/libop_plugin_atb.so"
    binary = library.read_bytes() if library.exists() else b""
    found = re.findall(rb"(?<=\0)_?npu_[\w.]+\(Tensor[ -~]* -> [ -~]+", binary)
    return {"npu": [each["func"] for each in own], "atb": [each.decode() for each in found]}


def _as_registered(schema: str) -> str:
    """Unlike its listing, torch_npu says input for self, and takes several outputs as one list."""

    def as_one_list(outs: re.Match[str]) -> str:
        return f"Tensor(a!)[] out) -> ({', '.join(['Tensor(a!)'] * outs[1].count('!'))})"

    schema = re.sub(r" self\b", " input", schema)
    return _SEVERAL_OUTS.sub(as_one_list, schema) if "*" in schema else schema


def _execute(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def format_of(tensor: Any) -> int:
    """Give a tensor's format, or the one that a number names."""
    if not isinstance(tensor, torch.Tensor):
        return int(tensor)
    return int(getattr(tensor.untyped_storage(), "npu_format", FORMATS["ND"]))


def _stored_count(shape: torch.Size, itemsize: int, code: int) -> int:
    """The fractal format keeps a matrix in padded tiles of 16 by 16, or by 32 single bytes."""
    if code != FORMATS["FRACTAL_NZ"] or len(shape) < 2:
        return int(shape.numel())
    rows, columns = shape[-2:]
    tiled = round_up(rows, 16) * round_up(columns, 32 if itemsize == 1 else 16)
    return int(shape[:-2].numel() * tiled)


def cast_format(tensor: torch.Tensor, acl_format: Any, *_: Any, **__: Any) -> Any:
    if format_of(tensor) == format_of(acl_format):
        return tensor
    options = {"dtype": tensor.dtype, "device": tensor.device, "acl_format": acl_format}
    return empty_with_format(tensor.shape, **options).copy_(tensor)


def empty_with_format(size: Any, *, acl_format: Any = FORMATS["ND"], **options: Any) -> Any:
    options.pop("base_addr_aligned_kb", None)
    code, shape = format_of(acl_format), torch.Size(size)
    count = _stored_count(shape, (options.get("dtype") or torch.get_default_dtype()).itemsize, code)
    result = torch.empty(count, **options)[: shape.numel()].view(shape).detach()
    result.untyped_storage().npu_format = code
    return result


def set_format(tensor: torch.Tensor, acl_format: Any, *_: Any, **__: Any) -> torch.Tensor:
    tensor.data = cast_format(tensor.detach(), acl_format)
    return tensor
