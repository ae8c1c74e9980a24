"""LoRA: every adapted layer keeps zeroed slots for the largest adapters that may be loaded."""

from collections.abc import Iterator
from typing import NamedTuple

from kvbudget import InputError, format_size
from kvbudget.models import Experts, Matrix, Model, Split, shards
from kvbudget_vllm._allowances import Allowance, Worker

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_WITHOUT_LORA = (
    "falcon",
    "gpt2",
    "kimi_linear",
    "mimo_v2_flash",
    "minimax_m3",
    "minimax_m3_vl_text",
)
# These families' experts have one adapter for their gate and up projections together.
_FUSED_EXPERTS = ("gemma4_text", "gpt_oss", "qwen3_5_moe_text", "qwen3_vl_moe")
# A fused matrix goes by one member's name here. Each member has an adapter of its own.
_MEMBERS = {
    "q_proj": ("qkv_proj", "q_proj", "k_proj", "v_proj"),
    "up_proj": ("gate_up_proj", "gate_proj", "up_proj"),
    "in_proj_qkv": ("in_proj_qkvz", "in_proj_qkv", "in_proj_z"),
    "kv_a_proj_with_mqa": ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa"),
}


class _Slots(NamedTuple):
    rank: int
    expert_rank: int
    sharded: bool
    targets: tuple[str, ...]


def allowances(worker: Worker) -> Iterator[Allowance]:
    request, _, settings, features, layers = worker
    split, rank = features.parallel.split, settings.max_lora_rank
    expert_rank = settings.max_expert_lora_rank or rank
    if rank not in _RANKS:
        raise InputError(f"--max-lora-rank must be one of {', '.join(map(str, _RANKS))}")
    if expert_rank > rank:
        raise InputError("--max-expert-lora-rank is above --max-lora-rank; lower it")
    if settings.fully_sharded_loras and rank % split.ranks:
        raise InputError(
            f"{split.ranks} ranks cannot share a rank of {rank}; raise --max-lora-rank"
        )
    if settings.enable_eplb or "mega" in settings.moe_backend:
        raise InputError(
            "LoRA cannot be used with --enable-eplb or a fused expert kernel; drop one"
        )
    if features.model.family_name in _WITHOUT_LORA:
        raise InputError(f"vLLM has no LoRA for {features.model.family_name}; drop --enable-lora")
    if (speculation := features.speculation) and (
        features.batch.tokens < features.batch.sequences * (1 + speculation.tokens)
    ):
        raise InputError(
            "with LoRA a batch must hold every sequence's speculative tokens; "
            "lower --max-num-seqs, or raise --max-num-batched-tokens"
        )
    slots = _Slots(rank, expert_rank, settings.fully_sharded_loras, settings.lora_target_modules)
    elements = request.reuse(_slot_elements, features.model, split, layers, slots)
    nbytes = elements * settings.max_loras * features.dtypes.element_bytes
    note = f"Slots for LoRA adapters take {format_size(nbytes)}, counted as weights."
    yield Allowance(note, "weights", nbytes, nbytes // 8, nbytes // 8)


def _slot_elements(model: Model, split: Split, layers: range, slots: _Slots) -> int:
    fused = model.family_name in _FUSED_EXPERTS or model.wrapper in _FUSED_EXPERTS
    sizes = {}
    for part, shard in shards(model, split).items():
        experts = part if isinstance(part, Experts) else None
        whole = experts is not None and (fused or not experts.gated)
        sizes[part] = sum(
            _adapter_elements(matrix, split, slots, routed=bool(experts), whole=whole)
            for matrix in shard.matrices
        )
    return sum(sizes[part] for layer in model.layers[layers.start : layers.stop] for part in layer)


def _adapter_elements(
    matrix: Matrix, split: Split, slots: _Slots, *, routed: bool, whole: bool
) -> int:
    last = matrix.name.rpartition(".")[2]
    fused, *members = _MEMBERS.get(last, (last, last))
    names = {fused, *members, *["experts"] * routed}
    if slots.targets and names.isdisjoint(slots.targets):
        return 0
    inputs, outputs = (1 if whole else len(members)) * matrix.inputs, matrix.outputs
    # One half is already split with its matrix, and --fully-sharded-loras splits the other.
    if slots.sharded and matrix.splits_inputs:
        outputs //= split.ranks
    elif slots.sharded:
        inputs //= split.ranks
    return matrix.copies * (slots.expert_rank if routed else slots.rank) * (inputs + outputs)
