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
    only its output, or nothing. The rest of its work is in temporaries, unless it has its own
    buffers. There, the second product's inputs have so many ``bits``. It works on
    the tokens of all ``replicas``.
    """

    name: str
    tile: tuple[int, int] = (1, 1)
    keeps: Literal["both", "one", "output", "nothing", "buffers"] = "both"
    bits: int = 16
    replicas: int = 1

    def running(self, shard: Shard) -> Shard:
        """A part's share, as this kernel would run it."""
        if not shard.workspaces or self.keeps == "both":
            return shard
        if self.keeps == "buffers":
            return shard._replace(workspaces=())
        _, raised, inputs, *_ = shard.matrices[0]
        active = shard.workspaces[1] // max(raised, inputs)
        if self.keeps == "one":
            return shard._replace(workspaces=(active * raised, active * inputs))
        width = shard.matrices[1].inputs
        if self.name == "flashinfer_cutlass":  # Both products use the same two buffers.
            width, outputs = max(width, inputs), max(raised, inputs)
        else:
            outputs = inputs
        rows = self.replicas * active * (width * self.bits // 16 + outputs)
        kept = (inputs,) if self.keeps == "output" else ()
        return shard._replace(workspaces=kept, temporaries=(*shard.temporaries, rows))


def choose_expert_kernel(
    model: Model,
    quantization: Quantization | None,
    card: Card,
    name: str,
    expert_parallel: bool,
    fused_on_hopper: bool,
) -> ExpertKernel:
    """``name`` is --moe-backend's. For ``fused_on_hopper``, see ``Release``."""
    if not model.has(Experts):
        return ExpertKernel(name)
    stored = expert_format(model, quantization)
    if name == "auto" and card.platform == "cuda":
        major = assumed_capability(card)[0]
        if stored is None:
            name = _unquantized_kernel(model, major, fused_on_hopper)
        else:
            name = _quantized_kernel(model, stored, major, expert_parallel)
    tile = _mxfp4_tile(model, name, card) if stored == MXFP4 else (1, 1)
    # With block scales, the gate, the projection and their product are each kept in FP8.
    bits = (
        16 if stored is None or stored == MXFP4 else 24 if stored.tile_outputs > 1 else stored.bits
    )
    if "mega" in name or "_ep_" in name:  # These work in the buffers through which tokens are sent.
        return ExpertKernel(name, keeps="buffers")
    if name == "flashinfer_trtllm":
        padded = (1, 128) if stored in (None, _NVFP4) else tile
        return ExpertKernel(name, padded, "output" if expert_parallel else "nothing", bits)
    if name.startswith("flashinfer"):
        padded = (1, 32) if name == "flashinfer_cutedsl" and stored is None else tile
        return ExpertKernel(name, padded, "output", min(bits, 16))
    if name == "humming":
        return ExpertKernel(name, (1, 64 if stored == MXFP4 else 128), "one")
    unkept = name.startswith(("aiter", "flydsl")) or (name == "triton" and stored == MXFP4)
    return ExpertKernel(name, tile, "nothing" if unkept else "both")


def _unquantized_kernel(model: Model, major: int, fused_on_hopper: bool) -> str:
    if model.family_name == "gpt_oss" or major not in ((9, 10) if fused_on_hopper else (10,)):
        return "triton"
    if major == 9:
        return "flashinfer_cutedsl"
    return "flashinfer_trtllm" if has_usual_routing(model) else "flashinfer_cutlass"


def _quantized_kernel(model: Model, stored: Format, major: int, expert_parallel: bool) -> str:
    if major == 10 and (stored.bits == 8 or stored in (MXFP4, _NVFP4)):
        return "flashinfer_trtllm"
    if stored.bits == 8:
        return "flashinfer_cutlass" if major == 9 and expert_parallel else "triton"
    if major == 9:
        return "triton" if model.family_name == "gpt_oss" and stored == MXFP4 else "humming"
    return "flashinfer_cutlass" if major == 12 and stored == _NVFP4 else "marlin"


def expert_format(model: Model, quantization: Quantization | None) -> Format | None:
    """That of the last layer with experts."""
    for index in reversed(range(len(model.layers)) if quantization else ()):
        for part in model.layers[index]:
            if isinstance(part, Experts) and quantization:
                return quantization.format_of(index, f"{part.name}.0.up_proj")
    return None


def _mxfp4_tile(model: Model, name: str, card: Card) -> tuple[int, int]:
    if card.platform == "rocm":
        return (256, 256) if model.family_name == "gpt_oss" else (128, 128)
    if name.startswith(("flashinfer_cutlass", "deep_gemm", "cutlass")):
        return 128, 128
    if name.startswith(("triton", "humming")):
        return 1, 64
    return 256, 128  # Marlin's and TensorRT-LLM's.
