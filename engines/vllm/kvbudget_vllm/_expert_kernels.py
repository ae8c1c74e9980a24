"""The kernel that vLLM chooses for routed experts: how it pads them, and what it keeps."""

from typing import NamedTuple

from kvbudget.cards import Card
from kvbudget.models import Experts, Format, Model, Quantization
from kvbudget_vllm._hardware import assumed_capability
from kvbudget_vllm._quirks import has_usual_routing

MXFP4 = Format(4, scale_bits=8, tile_inputs=32)
_NVFP4 = MXFP4._replace(tile_inputs=16)


class ExpertKernel(NamedTuple):
    """``tile`` is what a rank's share of an expert's inputs and width are padded to."""

    tile: tuple[int, int] = (1, 1)


def choose_expert_kernel(
    model: Model, quantization: Quantization | None, named: str, card: Card
) -> ExpertKernel:
    """``named`` is the value of --moe-backend."""
    if not model.has(Experts):
        return ExpertKernel()
    stored = expert_format(model, quantization)
    major = assumed_capability(card)[0] if card.platform == "cuda" else None
    if stored == MXFP4:
        return ExpertKernel(_mxfp4_tile(model, named, card, major))
    fused = major == 10 and named in ("auto", "flashinfer_trtllm")
    if fused and (stored == _NVFP4 or (stored is None and has_usual_routing(model))):
        return ExpertKernel((1, 128))
    return ExpertKernel()


def expert_format(model: Model, quantization: Quantization | None) -> Format | None:
    """That of the last layer with experts."""
    for index in reversed(range(len(model.layers)) if quantization else ()):
        for part in model.layers[index]:
            if isinstance(part, Experts) and quantization:
                return quantization.format_of(index, f"{part.name}.0.up_proj")
    return None


def _mxfp4_tile(model: Model, named: str, card: Card, major: int | None) -> tuple[int, int]:
    if card.platform == "rocm":
        return (256, 256) if model.family_name == "gpt_oss" else (128, 128)
    if named.startswith(("flashinfer_cutlass", "deep_gemm", "cutlass")):
        return 128, 128
    if named.startswith(("triton", "humming")) or (named == "auto" and major == 9):
        return 1, 64
    return 256, 128  # Marlin's and TensorRT-LLM's.
