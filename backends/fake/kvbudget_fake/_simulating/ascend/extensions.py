"""Loading extensions that link to CANN, which is absent. They bring schemas and shape rules."""

import ctypes
import re
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

import torch

from kvbudget.planning.emulated import Simulation
from kvbudget_fake._emulation.libraries import elf
from kvbudget_fake._simulating.loading import load_stub, needed_libraries

_VENDORS = {"libtorch_npu.so", "libascendcl.so"}
_TORCHS_OWN = re.compile(r"_ZNK?(5torch|3c10|2at)\d")
_TORCH_FOLDER = Path(torch.__file__).parent / "lib"
_ANSWER_ZERO = ctypes.CFUNCTYPE(ctypes.c_long)(lambda: 0)
_kept: list[object] = []


def _stand_in_for_cann(path: Path) -> None:
    needed = needed_libraries(path)
    if _VENDORS.isdisjoint(needed):
        return
    _, symbols = elf.read_needs(path)
    present = ctypes.CDLL(None), ctypes.CDLL(str(_TORCH_FOLDER / "libtorch_python.so"))
    # Weak symbols, which begin so, must stay undefined.
    wanted = [each for each in symbols if each and not each.startswith(("_ITM_", "__gmon", "_ZTH"))]
    missing = [name for name in wanted if not any(_defines(each, name) for each in present)]
    if foreign := list(filter(_TORCHS_OWN.match, missing)):  # It would load, and define nothing.
        raise ImportError(f"{path.name} was built for another torch, which has {foreign[0]}")
    address = ctypes.cast(_ANSWER_ZERO, ctypes.c_void_p).value or 0
    load_stub(f"for-{path.name}", dict.fromkeys(missing, address))
    for name in needed:
        if name.endswith(".so") and not (_TORCH_FOLDER / name).exists():
            load_stub(name, {})


def _defines(library: Any, symbol: str) -> bool:
    try:
        ctypes.c_char.in_dll(library, symbol)
    except ValueError:
        return False
    return True


def install(simulation: Simulation) -> None:
    create = ExtensionFileLoader.create_module

    def create_module(loader: Any, spec: Any) -> Any:
        _stand_in_for_cann(Path(spec.origin))
        return create(loader, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[assignment,method-assign]
    if torch.version.cuda is None:
        # The usual torchvision cannot load its kernels beside a CPU build, yet describes these.
        def define_absent(_extension: object) -> None:
            _kept.append(library := torch.library.Library("torchvision", "FRAGMENT"))
            for name in "nms", "qnms":
                if not hasattr(torch.ops.torchvision, name):
                    library.define(f"{name}(Tensor boxes, Tensor scores, float limit) -> Tensor")

        simulation.on_import("torchvision.extension", define_absent)
