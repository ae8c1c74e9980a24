"""How a model is spread over cards."""

import itertools
from typing import NamedTuple

from kvbudget import InputError, UnsupportedError
from kvbudget.models import Attention, Experts, Model, Section, Split
from kvbudget_vllm._implementations import Built
from kvbudget_vllm._quirks import keeps_shared_experts_whole, tower_quirks
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables

_PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"
_VOCAB_MULTIPLE = 64


class Parallel(NamedTuple):
    """``stages`` has each pipeline stage's layers, which ``split`` divides among its ranks."""

    split: Split
    stages: tuple[range, ...]
    replicas: int

    @property
    def ranks(self) -> int:
        """The ranks that talk to one another."""
        return self.split.ranks * len(self.stages) * self.split.expert_replicas

    @property
    def cards(self) -> int:
        return self.split.ranks * len(self.stages) * self.replicas


def choose_parallel(
    model: Model, settings: Settings, expert_tile: tuple[int, int], variables: Variables
) -> Parallel:
    if settings.enable_expert_parallel and not model.has(Experts):
        raise InputError("this model has no experts; drop --enable-expert-parallel")
    if settings.pipeline_parallel_size > 1 and any(
        isinstance(part, Attention) and part.borrows_cache for part in model.parts
    ):
        raise UnsupportedError("pipeline stages are not modelled for layers that share a cache")
    ranks, sharded = settings.tensor_parallel_size, tower_quirks(model).sharded
    whole = sharded == "never" or (sharded != "always" and settings.mm_encoder_tp_mode == "data")
    split = Split(
        ranks=ranks,
        tower_ranks=ranks if model.tower and not whole else 1,
        expert_replicas=settings.data_parallel_size if model.has(Experts) else 1,
        expert_parallel=settings.enable_expert_parallel,
        expert_tile=expert_tile,
        vocab_multiple=_VOCAB_MULTIPLE,
        whole_shared_experts=keeps_shared_experts_whole(model, settings),
    )
    listed = variables.vllm_pp_layer_partition
    counts = _partition(len(model.layers), settings.pipeline_parallel_size, listed)
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return Parallel(split, tuple(itertools.starmap(range, bounds)), settings.data_parallel_size)


def split_layers(layer_count: int, stage_count: int) -> list[int]:
    """Layers per pipeline stage. Leftovers go one each from the second-last stage backwards."""
    share, leftover = divmod(layer_count, stage_count)
    favoured = range(stage_count - 1 - leftover, stage_count - 1)
    return [share + (stage in favoured) for stage in range(stage_count)]


def _partition(layer_count: int, stage_count: int, listed: str) -> list[int]:
    if stage_count > layer_count:
        raise InputError(
            f"--pipeline-parallel-size {stage_count} is above the model's {layer_count} layers"
        )
    if not listed:
        return split_layers(layer_count, stage_count)
    counts = [int(each) if each.strip().isdecimal() else 0 for each in listed[:4000].split(",")]
    if len(counts) != stage_count or sum(counts) != layer_count or not all(counts):
        raise InputError(
            f"{_PARTITION_VARIABLE}={listed:.80} must split {layer_count} layers into "
            f"{stage_count} stages; change or unset it"
        )
    return counts


def stage_sections(model: Model, built: Built, layers: range) -> tuple[Section, ...]:
    """The parts of the checkpoint that the stage with these layers loads."""
    first, last = layers.start == 0, layers.stop == len(model.layers)
    embeds = first or built.spare_embedding
    scores = last or built.spare_head
    held = {"embedding": embeds or (scores and model.tied), "tower": first or built.spare_tower}
    before = [name for name, wanted in held.items() if wanted]
    return (*before, *layers, *(["head"] if scores and not model.tied else []))
