"""The kernel that vLLM chooses for routed experts: how it pads them, and what it keeps."""

from typing import Literal, NamedTuple

from kvbudget.cards import Card
from kvbudget.models import Experts, Format, Model, Quantization, Shard
from kvbudget_vllm._hardware import assumed_capability
from kvbudget_vllm._quirks import has_usual_routing

MXFP4 = Format(4, scale_bits=8, tile_inputs=32)
_NVFP4 = MXFP4._replace(tile_inputs=16)


class ExpertKernel(NamedTuple):
    """``tile`` is what a rank's share of an expert's inputs and width are padded to.

    Between batches it ``keeps`` both of the workspaces that Triton's does, one that is cut in two,
    only its output, or nothing. The rest of its work is in temporaries.
    """

    tile: tuple[int, int] = (1, 1)
    keeps: Literal["both", "one", "output", "nothing"] = "both"

    def running(self, shard: Shard) -> Shard:
        """A part's share, as this kernel would run it."""
        if not shard.workspaces or self.keeps == "both":
            return shard
        _, raised, inputs, *_ = shard.matrices[0]
        active = shard.workspaces[1] // max(raised, inputs)
        rows = active * raised, active * inputs
        if self.keeps == "one":
            return shard._replace(workspaces=rows)
        kept = (inputs,) if self.keeps == "output" else ()
        return shard._replace(workspaces=kept, temporaries=(*shard.temporaries, *rows))


def choose_expert_kernel(
    model: Model, quantization: Quantization | None, named: str, card: Card, expert_parallel: bool
) -> ExpertKernel:
    """``named`` is the value of --moe-backend."""
    if not model.has(Experts):
        return ExpertKernel()
    stored = expert_format(model, quantization)
    major = assumed_capability(card)[0] if card.platform == "cuda" else None
    if named == "auto" and major:
        named = _usual_kernel(model, stored, major, expert_parallel)
    tile = _mxfp4_tile(model, named, card) if stored == MXFP4 else (1, 1)
    if named == "flashinfer_trtllm":
        padded = (1, 128) if stored in (None, _NVFP4) else tile
        return ExpertKernel(padded, "output" if expert_parallel else "nothing")
    if named.startswith("flashinfer"):
        return ExpertKernel((1, 32) if stored is None else tile, "output")
    if named == "humming":
        return ExpertKernel((1, 64), "one")
    return ExpertKernel(tile, "nothing" if named == "triton" and stored == MXFP4 else "both")


def _usual_kernel(model: Model, stored: Format | None, major: int, expert_parallel: bool) -> str:
    gpt_oss, routed = model.family_name == "gpt_oss", has_usual_routing(model)
    if stored is None:
        if gpt_oss or major not in (9, 10):
            return "triton"
        return "flashinfer_trtllm" if major == 10 and routed else "flashinfer_cutlass"
    if stored.bits == 8:
        if major == 10:
            return "flashinfer_trtllm"
        return "flashinfer_cutlass" if major == 9 and expert_parallel else "triton"
    if major == 10 and stored in (MXFP4, _NVFP4):
        return "flashinfer_trtllm"
    if major == 9:
        return "triton" if gpt_oss and stored == MXFP4 else "humming"
    return "flashinfer_cutlass" if major == 12 and stored == _NVFP4 else "marlin"


def expert_format(model: Model, quantization: Quantization | None) -> Format | None:
    """That of the last layer with experts."""
    for index in reversed(range(len(model.layers)) if quantization else ()):
        for part in model.layers[index]:
            if isinstance(part, Experts) and quantization:
                return quantization.format_of(index, f"{part.name}.0.up_proj")
    return None


def _mxfp4_tile(model: Model, named: str, card: Card) -> tuple[int, int]:
    if card.platform == "rocm":
        return (256, 256) if model.family_name == "gpt_oss" else (128, 128)
    if named.startswith(("flashinfer_cutlass", "deep_gemm", "cutlass")):
        return 128, 128
    if named.startswith(("triton", "humming")):
        return 1, 64
    return 256, 128  # Marlin's and TensorRT-LLM's.
