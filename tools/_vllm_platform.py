"""vLLM's own CUDA or ROCm platform over a card that is only described.

Every kernel library that vLLM's image has is taken to be there.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import tempfile
from typing import Any, NamedTuple
from unittest.mock import MagicMock

_scratch = tempfile.TemporaryDirectory()
# Without the first four, vLLM probes the network and reports its use.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HAS_FLASHINFER_CUBIN="1",
    HF_HUB_OFFLINE="1",
    CUDA_VISIBLE_DEVICES="",  # vLLM then keeps Triton, although it has no driver.
    HIP_VISIBLE_DEVICES="",
    VLLM_LOGGING_LEVEL="CRITICAL",
    VLLM_CACHE_ROOT=_scratch.name,
)


class Card(NamedTuple):
    name: str
    gib: int
    capability: tuple[int, int]
    architecture: str | None = None


CARDS = {
    "t4": Card("Tesla T4", 14, (7, 5)),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", 79, (8, 0)),
    "l4": Card("NVIDIA L4", 22, (8, 9)),
    "h100-80gb": Card("NVIDIA H100 80GB HBM3", 79, (9, 0)),
    "b200": Card("NVIDIA B200", 178, (10, 0)),
    "rtx-pro-6000": Card("NVIDIA RTX PRO 6000 Blackwell Server Edition", 94, (12, 0)),
    "mi300x": Card("AMD Instinct MI300X", 191, (9, 4), "gfx942"),
    "mi355x": Card("AMD Instinct MI355X", 287, (9, 5), "gfx950"),
    "r9700": Card("AMD Radeon AI PRO R9700", 31, (12, 0), "gfx1201"),
}
# Modules are matched by how their names begin.
_COMMON_KERNELS = ("vllm._C", "vllm._moe_C", "cuda", "torchvision", "xgrammar")
_CUDA_KERNELS = ("flashinfer", "tokenspeed_mla", "cutlass", "quack", "vllm._flashmla")
_CUDA_KERNELS += ("vllm.vllm_flash_attn._vllm_fa",)
_ROCM_KERNELS = ("aiter", "flash_attn", "vllm._rocm_C")
_CUTLASS_CAPABILITIES = {
    "cutlass_scaled_mm_supports_fp8": (8, 9),
    "cutlass_scaled_mm_supports_block_fp8": (9, 0),
    "cutlass_group_gemm_supported": (9, 0),
    "cutlass_scaled_mm_supports_fp4": (10, 0),
}


class _Kernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, card: Card) -> None:
        self._names = _COMMON_KERNELS + (_ROCM_KERNELS if card.architecture else _CUDA_KERNELS)

    def find_spec(self, name: str, *_: Any) -> Any:
        if name.startswith(self._names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: Any) -> Any:
        return MagicMock(__name__=spec.name, __spec__=spec, __path__=[], __version__="99")

    def exec_module(self, module: Any) -> None:
        module.get_trtllm_gen_multi_ctas_kv_counter_bytes.return_value = 1


def install_platform(name: str) -> None:
    """Call this before anything else imports vLLM."""
    import torch
    import transformers

    card = CARDS[name]
    sys.meta_path.insert(0, _Kernels(card))
    major, minor = card.capability
    properties = MagicMock(major=major, minor=minor, gcnArchName=card.architecture)
    properties.configure_mock(
        name=card.name, total_memory=card.gib << 30, multi_processor_count=132, is_integrated=False
    )
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.get_device_capability = lambda *_: card.capability
    torch.cuda.current_device = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.cuda._lazy_init = lambda: sys.exit("vLLM reached for the card")

    class OnMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if kwargs and str(kwargs.get("device")).startswith(("cuda", "0")):
                kwargs["device"] = "meta"
            return function(*args, **kwargs or {})

    OnMeta().__enter__()

    import vllm.platforms

    vllm.platforms._current_platform = _platform(card)

    torch.library.register_fake = lambda *_, **__: lambda function: function
    torch.ops._C = torch.ops._moe_C = torch.ops._rocm_C = operators = MagicMock()
    for question, least in _CUTLASS_CAPABILITIES.items():
        getattr(operators, question).return_value = card.capability >= least

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # A child would lack the platform.
    # MiMo's repository defines its config in code, as Qwen2's under another name.
    mimo = type("MiMoConfig", (transformers.Qwen2Config,), {"model_type": "mimo"})
    transformers.AutoConfig.register("mimo", mimo)


def _platform(card: Card) -> Any:
    from vllm.platforms.interface import DeviceCapability

    if card.architecture:
        from vllm.platforms.rocm import RocmPlatform as Platform
    else:
        from vllm.platforms.cuda import NonNvmlCudaPlatform as Platform

    answers = {
        "get_device_name": card.name,
        "get_device_total_memory": card.gib << 30,
        "get_device_capability": DeviceCapability(*card.capability),
        "get_cuda_runtime_major": 13,
        "device_count": 64,
        "current_device": "meta",
        "is_pin_memory_available": False,
    }
    for member, answer in answers.items():
        setattr(Platform, member, staticmethod(lambda *_, answer=answer, **__: answer))
    Platform.device_type = "meta"
    return Platform()
