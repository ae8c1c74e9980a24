"""A model on a card under an engine, with every default settled as that engine settles it."""

import os
from collections.abc import Iterator, Mapping

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._layout.groups import LayerCache, Paging, group_layers, round_up
from kvbudget._layout.pool import Pool, split_layers, stage_ranges
from kvbudget.planning._cards import Card
from kvbudget.planning._compilation import Compilation, read_compilation
from kvbudget.planning._engines import Engine
from kvbudget.planning._files import ModelFiles
from kvbudget.planning._models.checkpoint import Section
from kvbudget.planning._models.model import Model, read_model
from kvbudget.planning._models.parts import (
    Attention,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    Mamba2,
    Split,
)
from kvbudget.planning._models.quantization import ONLINE_FP8, Quantization
from kvbudget.planning._models.weights import Weights, shards
from kvbudget.planning._settings import Settings

_DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_KERNEL_BLOCK = 16  # Attention kernels take blocks of any multiple of this, but for these:
_LATENT_KERNEL_BLOCKS = {"flashinfer_mla": 32, "flashmla": 64, "cutlass_mla": 128}
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_DELTA_NET_CHUNK = 64
_PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Request:
    """What stays the same while advice tries other settings."""

    files: ModelFiles
    card: Card
    engine: Engine
    offline: bool
    cold: bool


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Deployment:
    request: Request
    settings: Settings
    compilation: Compilation
    model: Model
    weights: Weights
    split: Split
    stages: tuple[range, ...]
    dtype: str
    cache_dtype: str
    length: int
    batch_tokens: int
    sequences: int
    extensible: bool
    utilization: float

    @property
    def longest_length(self) -> int:
        return max(self.length, self.model.longest_length)

    @property
    def compiles(self) -> bool:
        return self.request.engine.compiles and self.compilation.compiles

    @property
    def has_fp8_kernel(self) -> bool:
        """Whether vLLM could read an fp8 cache. Before Ada only FlashInfer can, from Ampere on."""
        card, model = self.request.card, self.model
        if card.generation is None or card.generation >= (8, 9):
            return True
        return not (
            card.older_than(8)
            or self.settings.attention_backend not in ("auto", "flashinfer")
            or self.cache_dtype.endswith("per_token_head")
            or model.family.beyond_flashinfer
            or model.has(LatentAttention)
            or (model.tower and model.tower.unsplit_items)
            or any(
                isinstance(part, Attention) and part.head_dim not in _FLASHINFER_HEAD_SIZES
                for part in model.parts
            )
        )

    def sections(self, layers: range) -> list[Section]:
        """The parts of the checkpoint that the stage with these layers loads."""
        model, engine = self.model, self.request.engine
        first, last = layers == self.stages[0], layers == self.stages[-1]
        embeds = first or model.family_name in engine.spare_embeddings | engine.spare_heads
        scores = last or model.family_name in engine.spare_heads
        held = {"embedding": embeds or (scores and model.tied), "tower": True}
        before: list[Section] = [name for name, wanted in held.items() if wanted]
        return [*before, *layers, *(["head"] if scores and not model.tied else [])]

    def pool(self) -> Pool:
        caches = {part: shard.cache for part, shard in shards(self.model, self.split).items()}
        layers = {
            index: cache
            for index, layer in enumerate(self.model.layers)
            for part in layer
            if (cache := caches[part])
        }
        settings, paging = self.settings, self._paging()
        for index in list(self._unaligned(layers)):
            layers[index] = attrs.evolve(layers[index], span=paging.block_size)
        overlapped = settings.async_scheduling_depth - 1 if settings.async_scheduling else 0
        return Pool(
            groups=group_layers(layers, paging),
            in_flight_tokens=(len(self.stages) + overlapped) * self.batch_tokens,
        )

    def _unaligned(self, layers: Mapping[int, LayerCache]) -> Iterator[int]:
        """Recurrent layers whose block keeps its first size, for want of attention on a stage."""
        if self.settings.enable_prefix_caching and not self.request.engine.aligns_all_stages:
            for stage in self.stages:
                caching = [index for index in stage if index in layers]
                if all(layers[index].kind == "recurrent" for index in caching):
                    yield from caching

    def _paging(self) -> Paging:
        settings, engine = self.settings, self.request.engine
        multiple = _LATENT_KERNEL_BLOCKS.get(settings.attention_backend, _KERNEL_BLOCK)
        block_size = settings.block_size or round_up(engine.block_size, multiple)
        if engine.block_size_is_forced and (
            settings.enable_prefix_caching or settings.enable_chunked_prefill
        ):
            block_size = engine.block_size
        if block_size % multiple:
            raise InputError(f"--block-size must be a multiple of {multiple}, not {block_size}")
        paging = Paging(block_size=block_size, hybrid=not settings.disable_hybrid_kv_cache_manager)
        delta_net = self.model.has(GatedDeltaNet)
        if not (delta_net or self.model.has(Mamba2)):
            return paging
        if engine.checkpoints_delta_nets is None:
            raise UnsupportedError(
                f"recurrent layers (Mamba-2, gated delta nets) are not modelled for {engine.name}, "
                "which pads their pages by a rule of its own"
            )
        if not settings.enable_prefix_caching:
            return attrs.evolve(paging, state_span=self.length)
        # With prefix caching a request holds its state, the one before, and perhaps a checkpoint.
        checkpoints = not delta_net or engine.checkpoints_delta_nets(self.request.card)
        alignment = _DELTA_NET_CHUNK if delta_net and checkpoints else 1
        return attrs.evolve(paging, state_blocks=2 + checkpoints, state_alignment=alignment)


def deploy(request: Request, settings: Settings) -> Deployment:
    """Raises ``InputError`` for settings that the engine itself would refuse."""
    files, engine = request.files, request.engine
    model = read_model(
        files.config, accepts=settings.accepts, windows=not settings.disable_sliding_window
    )
    _check_parallelism(model, settings)
    dtype = _dtype(model, settings.dtype, request.card)
    quantization = _quantization(files, settings.quantization)
    cache_dtype = settings.kv_cache_dtype
    if cache_dtype == "auto":
        cache_dtype = "fp8" if quantization and quantization.fp8_cache else dtype
    if model.family.ignores_cache_dtype:
        cache_dtype = dtype
    if cache_dtype not in _DTYPE_BYTES and not engine.quantized_cache:
        raise UnsupportedError(f"a {cache_dtype} cache is not modelled for {engine.name}")
    length = _length(model, settings.max_model_len)
    batch_tokens, sequences = _batch(request, settings, model, length)
    extensible = _extensible(engine, settings)
    whole = files.checkpoint and files.checkpoint.holds_layers(len(model.layers))
    return Deployment(
        request=request,
        settings=settings,
        compilation=read_compilation(settings),
        model=model,
        weights=Weights(
            model=model,
            quantization=quantization,
            checkpoint=files.checkpoint if whole and quantization is not ONLINE_FP8 else None,
            element_bytes=_DTYPE_BYTES[dtype],
        ),
        split=_split(model, settings, quantization, dtype, cache_dtype),
        stages=stage_ranges(_partition(len(model.layers), settings.pipeline_parallel_size)),
        dtype=dtype,
        cache_dtype=cache_dtype,
        length=length,
        batch_tokens=batch_tokens,
        sequences=sequences,
        extensible=extensible,
        utilization=settings.gpu_memory_utilization or (1.0 if extensible else engine.utilization),
    )


def _check_parallelism(model: Model, settings: Settings) -> None:
    if settings.enable_expert_parallel and not model.has(Experts):
        raise InputError("this model has no experts; drop --enable-expert-parallel")
    if settings.data_parallel_size > 1 and model.has(Experts):
        raise UnsupportedError(
            "--data-parallel-size spreads experts over the replicas, which is not modelled; "
            "plan with --tensor-parallel-size"
        )
    if settings.pipeline_parallel_size > 1 and any(
        isinstance(part, Attention) and part.borrows_cache for part in model.parts
    ):
        raise UnsupportedError("pipeline stages are not modelled for layers that share a cache")


def _dtype(model: Model, chosen: str, card: Card) -> str:
    refused = {}
    if card.older_than(8):
        refused["bfloat16"] = f"{card.info.name} has no bfloat16"
    if model.family.refuses_float16:
        refused["float16"] = f"vLLM refuses float16 for {model.family_name}"
    usable = [dtype for dtype in _DTYPE_BYTES if dtype not in refused]
    if chosen in refused:
        raise InputError(f"{refused[chosen]}; pass --dtype {usable[0]}")
    if chosen != "auto":
        return chosen
    return model.dtype if model.dtype in usable and model.dtype != "float32" else usable[0]


def _quantization(files: ModelFiles, chosen: str | None) -> Quantization | None:
    """For a quantized checkpoint, the flag only picks kernels."""
    if files.quantization or chosen in (None, "None"):
        return files.quantization
    if chosen != "fp8":
        raise UnsupportedError(
            f"--quantization {chosen} is not modelled for an unquantized checkpoint; "
            "plan the quantized checkpoint, or use fp8"
        )
    return ONLINE_FP8


def _split(
    model: Model, settings: Settings, quantization: Quantization | None, dtype: str, cache: str
) -> Split:
    states = (settings.mamba_ssm_cache_dtype, model.state_dtype, settings.mamba_cache_dtype, dtype)
    ranks, tower = settings.tensor_parallel_size, model.tower
    return Split(
        ranks=ranks,
        tower_ranks=tower.ranks_sharing(ranks, settings.mm_encoder_tp_mode) if tower else 1,
        expert_parallel=settings.enable_expert_parallel,
        pad_experts=quantization is not None and quantization.pad_experts,
        cache_element_bytes=_DTYPE_BYTES.get(cache, 1),
        cache_scale_bytes=8 if cache.endswith("per_token_head") else 0,
        convolution_element_bytes=_DTYPE_BYTES.get(settings.mamba_cache_dtype, _DTYPE_BYTES[dtype]),
        state_element_bytes=next(_DTYPE_BYTES[name] for name in states if name in _DTYPE_BYTES),
    )


def _length(model: Model, chosen: int | None) -> int:
    if chosen is None or chosen == -1:
        return model.default_length
    allowed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if chosen > model.longest_length and not allowed:
        raise InputError(
            f"--max-model-len {chosen} is above the model's limit of {model.longest_length}; "
            "lower it, or raise max_position_embeddings with --hf-overrides"
        )
    return chosen


def _batch(request: Request, settings: Settings, model: Model, length: int) -> tuple[int, int]:
    tokens, sequences = request.engine.batch_defaults(request.card, offline=request.offline)
    if settings.performance_mode == "throughput":
        tokens, sequences = 2 * tokens, 2 * sequences
    if not settings.enable_chunked_prefill:
        tokens = max(tokens, length)
    if model.tower and model.tower.unsplit_items:
        tokens = max(tokens, model.tower.item_tokens)
    sequences = settings.max_num_seqs or sequences
    tokens = settings.max_num_batched_tokens or min(tokens, sequences * length)
    sequences = settings.max_num_seqs or min(sequences, tokens)
    if tokens < sequences:
        raise InputError(
            f"--max-num-seqs {sequences} is above the {tokens} batched tokens; "
            "lower it, or raise --max-num-batched-tokens"
        )
    if tokens < length and not settings.enable_chunked_prefill:
        raise InputError(
            f"without chunked prefill a batch must hold a request of {length} tokens; "
            "raise --max-num-batched-tokens, or lower --max-model-len"
        )
    return tokens, sequences


def _extensible(engine: Engine, settings: Settings) -> bool:
    sizes = (settings.kv_cache_memory_bytes, settings.num_gpu_blocks_override, settings.kv_tokens)
    if settings.kv_tokens and (sizes[0] or sizes[1]):
        raise InputError("--kv-tokens sets the cache's size; drop the other flag that does")
    possible = engine.extensible and not any(sizes)
    if settings.enable_extensible_kv_cache and not possible:
        cause = "a fixed cache size" if engine.extensible else engine.name
        raise InputError(f"--enable-extensible-kv-cache cannot be used with {cause}; drop it")
    return possible and settings.enable_extensible_kv_cache is not False


def _partition(layer_count: int, stage_count: int) -> list[int]:
    if stage_count > layer_count:
        raise InputError(
            f"--pipeline-parallel-size {stage_count} is above the model's {layer_count} layers"
        )
    listed = os.environ.get(_PARTITION_VARIABLE)
    if not listed:
        return split_layers(layer_count, stage_count)
    counts = [int(each) if each.strip().isdecimal() else 0 for each in listed.split(",")]
    if len(counts) != stage_count or sum(counts) != layer_count or not all(counts):
        raise InputError(
            f"{_PARTITION_VARIABLE}={listed} must split {layer_count} layers into {stage_count} "
            "stages; change or unset it"
        )
    return counts
