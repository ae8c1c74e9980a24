"""The batch, the graphs and the static fraction that SGLang chooses for a card."""

from typing import NamedTuple

from kvbudget import MiB
from kvbudget.models import Config, DeltaAttention, round_up
from kvbudget_sglang._attention import Choice, Kernels

AITER_SCALE = 0.85
AITER_LONGEST_UNSCALED = 8192
_PREFILL_SHAPES = (
    *range(4, 33, 4),
    *range(48, 257, 16),
    *range(288, 513, 32),
    *range(576, 1025, 64),
    *range(1280, 4097, 256),
)
_GRAPHED_DISPATCHERS = (
    *("none", "deepep", "deepep_v2", "megamoe"),
    *("flashinfer_megamoe", "flashinfer_nvlink_one_sided"),
)
# The layers and width that a tower's config has by default, where they are not ViT-L's.
_TOWERS = {"gemma3": (12, 768), "gemma4": (16, 768), "kimi_k25": (27, 1152), "llama4": (34, 768)}


class Batch(NamedTuple):
    """``chunk`` is for all attention groups together, and -1 where prefills are not chunked.

    ``decode_size`` is the requests of the largest decode graph, whether or not any is captured.
    """

    chunk: int
    decode_size: int
    decode_graphs: bool
    prefill_graphs: bool
    prefill_shapes: int
    prefill_size: int


def choose_batch(choice: Choice, kernels: Kernels, model_path: str, *, multimodal: bool) -> Batch:
    settings, release = choice.settings, choice.release
    board_gib = choice.hardware.board_mib / 1024
    _, chunk, narrow, wide = next(row for row in release.batches if board_gib < row[0])
    chunk = settings.chunked_prefill_size or chunk
    size = narrow if settings.tp_size < 4 else wide
    if limit := settings.max_running_requests:
        following = release.graphs_follow_requests
        size = max(1, limit // settings.attn_dp_size) if following else min(size, limit)
        if limit <= 512 and serves_qwen_on_hopper(choice, multimodal=multimodal):
            size = max(size, limit)
    size = max(settings.cuda_graph_bs_decode or [settings.cuda_graph_max_bs_decode or size])

    eager = release.fraction_comes_last and kernels.backend in ("flex_attention", "torch_native")
    decode = settings.cuda_graph_backend_decode
    if decode is None and (
        settings.disable_decode_cuda_graph or settings.disaggregation_mode == "prefill"
    ):
        decode = "disabled"
    prefill = not eager and _captures_prefills(choice, kernels, multimodal=multimodal)
    shapes, largest = _prefill_shapes(choice, chunk, model_path) if prefill else (0, 0)
    return Batch(chunk, size, decode != "disabled" and not eager, prefill, shapes, largest)


def serves_qwen_on_hopper(choice: Choice, *, multimodal: bool) -> bool:
    """SGLang has defaults of its own for Qwen3-VL on the large Hopper cards."""
    hardware = choice.hardware
    qwen = multimodal and choice.loaded.model.wrapper in ("qwen3_vl", "qwen3_vl_moe")
    return qwen and hardware.hopper and hardware.board_mib >= 60 * 1024


def _captures_prefills(choice: Choice, kernels: Kernels, *, multimodal: bool) -> bool:
    settings, loaded, release = choice.settings, choice.loaded, choice.release
    if settings.cuda_graph_backend_prefill:
        return settings.cuda_graph_backend_prefill != "disabled"
    on_trtllm = loaded.architecture == "DeepseekV3ForCausalLM" and kernels.prefill == "trtllm_mla"
    return not (
        choice.hardware.amd
        or settings.disable_prefill_cuda_graph
        or settings.disaggregation_mode == "decode"
        or settings.pp_size > 1
        or settings.enable_two_batch_overlap
        or settings.moe_a2a_backend not in _GRAPHED_DISPATCHERS
        or loaded.compressed
        or loaded.model.has(DeltaAttention)
        or (multimodal and loaded.architecture not in release.graphed_with_images)
        or (on_trtllm and release.fraction_comes_last)
    )


def _prefill_shapes(choice: Choice, chunk: int, model_path: str) -> tuple[int, int]:
    """How many shapes are captured, and the tokens of the largest."""
    settings = choice.settings
    given = settings.cuda_graph_max_bs_prefill
    largest = min(chunk, 8192) if choice.loaded.latent else chunk
    largest = min(largest, settings.max_total_tokens or largest)
    largest = given or (min(largest, 4096) if "llama-2" in model_path.lower() else largest)
    breakable = settings.cuda_graph_backend_prefill != "full"
    aligned = settings.moe_a2a_backend == "deepep" and breakable
    if aligned:
        largest = given or 2048
    per_group = chunk // settings.attn_dp_size
    clamps = choice.release.fraction_comes_last and settings.attn_dp_size > 1 and not given
    if clamps and largest > per_group:
        largest, aligned = per_group, False
    shapes = {round_up(n, 8) if aligned else n for n in _PREFILL_SHAPES if n <= largest}
    return len(shapes) + len(range(4608, largest + 1, 512)), max(0, largest)


def static_fraction(
    choice: Choice, kernels: Kernels, batch: Batch, context: int, *, multimodal: bool
) -> float:
    """The fraction as SGLang logs it: the user's or its own, after any scaling."""
    settings = choice.settings
    fraction = settings.mem_fraction_static
    if fraction is None:
        board = choice.hardware.board_mib
        fraction = round((board - _reserve_mib(choice, batch)) / board, 3)
        if multimodal and settings.disaggregation_mode != "decode":
            fraction *= _vision_factor(choice)
    return fraction * AITER_SCALE if aiter_scales(choice, kernels, context) else fraction


def aiter_scales(choice: Choice, kernels: Kernels, context: int) -> bool:
    spared = choice.settings.mem_fraction_static and choice.variables.aiter_keeps_fraction
    return kernels.backend == "aiter" and context > AITER_LONGEST_UNSCALED and not spared


def _reserve_mib(choice: Choice, batch: Batch) -> float:
    """SGLang measures neither activations nor graphs, and sets this much aside for them."""
    settings, late = choice.settings, choice.release.fraction_comes_last
    mode, groups = settings.disaggregation_mode, settings.attn_dp_size
    tokens = batch.chunk // groups * groups if late else batch.chunk
    if mode == "decode":
        usual = 256 if late and choice.loaded.compressed else batch.decode_size
        tokens = settings.max_running_requests or usual
        tokens *= settings.speculative_num_draft_tokens or 1
    elif tokens <= 0:
        tokens = settings.max_prefill_tokens
    reserve = 512 + 1.5 * max(tokens, 2048) + 128 * settings.tp_size * settings.pp_size
    decodes = batch.decode_graphs and mode != "prefill"
    deepep = settings.moe_a2a_backend == "deepep"
    reserve += 2 * batch.decode_size * decodes
    if groups > 1 and mode != "prefill":
        reserve += batch.decode_size * groups * (4.5 if batch.decode_size > 300 else 3)
    if batch.prefill_graphs and mode != "decode":
        reserve += 1536 if choice.loaded.latent else 8 * batch.prefill_shapes
        reserve += 1024 * (deepep and settings.cuda_graph_backend_prefill != "full")
    if choice.hardware.board_mib > 60 * 1024:
        reserve = max(reserve, 10240)
    return reserve + 2048 * (deepep and decodes)


def _vision_factor(choice: Choice) -> float:
    """The tower is compared with ViT-L, whose sizes stand in for any that go by other names."""
    wrapper = choice.loaded.model.wrapper or ""
    layers, width = _TOWERS.get(wrapper, (24, 1024))
    tower = Config(choice.loaded.files.config).section("vision_config")
    if wrapper == "kimi_k3":
        layers, width = tower.size("vt_num_hidden_layers", 27), tower.size("vt_hidden_size", width)
    elif wrapper != "minimax_m3_vl":  # SGLang keeps this one as a dict, and finds no sizes in it.
        layers, width = tower.size("num_hidden_layers", layers), tower.size("hidden_size", width)
    size = layers * width**2
    return 0.95 * max(0.8, min(1.05, 1.0 - 0.1 * (size / (24 * 1024**2) - 1.0)))


def image_reserve_bytes(choice: Choice, *, multimodal: bool) -> int:
    """What is taken off the budget for cached embeddings, and for images on their way in."""
    settings, variables = choice.settings, choice.variables
    if not multimodal:
        return 0
    embeddings, features = variables.embedding_cache_mib, variables.feature_cache_mib
    transport = settings.mm_feature_transport
    if serves_qwen_on_hopper(choice, multimodal=True) and not embeddings:
        embeddings = 0
        transport = transport or ("cuda_ipc" if settings.nnodes == 1 else "cpu")
        busy = transport == "cuda_ipc" and (settings.max_running_requests or 0) >= 400
        features = 3072 if features is None and busy else features
    on_card = (1024 if features is None else features) * (transport not in (None, "cpu"))
    return ((100 if embeddings is None else embeddings) + on_card) * MiB
