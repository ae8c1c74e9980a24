"""What differs between the releases."""

from typing import NamedTuple

_GRAPHED_WITH_IMAGES = (
    "KimiK25ForConditionalGeneration",
    "KimiK3ForConditionalGeneration",
    "MiniMaxM3SparseForCausalLM",
    "MiniMaxM3SparseForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)


class Release(NamedTuple):
    """``version`` is the one whose code was followed.

    ``batches`` has, for cards under so many GiB, the prefill chunk and the largest decode graph
    below and from four ranks. ``graphed_with_images`` are the multimodal architectures that keep
    their prefill graphs, and ``text_only_forms`` the families that can leave out their tower.
    ``olmo2_on_fa3`` are generations of cards, and ``formats_on_gfx950`` quantizations that
    AMD's other cards lack.
    """

    name: str
    version: str
    batches: tuple[tuple[float, int, int, int], ...]
    graphed_with_images: tuple[str, ...]
    text_only_forms: tuple[str, ...]
    gemma4_backends: tuple[str, ...]
    olmo2_on_fa3: tuple[int, ...]
    formats_on_gfx950: tuple[str, ...]
    # A request limit sets the largest decode graph, where it used only to lower it.
    graphs_follow_requests: bool
    # The default fraction is chosen once the backend, and each group's prefill chunk, are known.
    fraction_comes_last: bool
    # Any model that mixes windowed and full layers has a window pool, not only those listed.
    windows_by_layer_types: bool
    # The default backend is one whose kernels take the model's head sizes.
    checks_head_sizes: bool
    # With AITER, gfx950 keeps a sparse latent cache in FP8 by default.
    sparse_fp8_on_gfx950: bool
    # Speculation keeps a short record of a gated delta net's steps, instead of whole states.
    compact_verification: bool
    # A decode-only server has state slots for the requests in transfer.
    slots_for_transfers: bool
    # A draft gives up its own embedding and head before free memory is read.
    draft_shares_early: bool
    # The fixed window pool allows for a decode step's tokens and then a page.
    window_allows_page_ahead: bool


V0_5 = Release(
    name="sglang-0.5",
    version="0.5.23",
    batches=(
        (20, 2048, 8, 8),
        (35, 4096, 48, 160),
        (60, 4096, 32, 160),
        (160, 8192, 256, 512),
        (float("inf"), 16384, 512, 512),
    ),
    graphed_with_images=_GRAPHED_WITH_IMAGES,
    text_only_forms=(),
    gemma4_backends=("aiter", "fa4", "triton", "trtllm_mha"),
    olmo2_on_fa3=(8, 9, 12),
    formats_on_gfx950=("mxfp4",),
    graphs_follow_requests=False,
    fraction_comes_last=False,
    windows_by_layer_types=False,
    checks_head_sizes=False,
    sparse_fp8_on_gfx950=False,
    compact_verification=False,
    slots_for_transfers=False,
    draft_shares_early=False,
    window_allows_page_ahead=False,
)
V1_0 = Release(
    name="sglang-1.0",
    version="1.0.1",
    batches=(V0_5.batches[0], (60, 4096, 128, 160), *V0_5.batches[-2:]),
    graphed_with_images=(
        *_GRAPHED_WITH_IMAGES,
        "Gemma4ForConditionalGeneration",
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLMoeForConditionalGeneration",
    ),
    text_only_forms=("gemma4", "kimi_k3", "minimax_m3_vl"),
    gemma4_backends=("aiter", "fa3", "fa4", "triton", "trtllm_mha"),
    olmo2_on_fa3=(8, 9),
    formats_on_gfx950=("modelopt FP8", "mxfp4"),
    graphs_follow_requests=True,
    fraction_comes_last=True,
    windows_by_layer_types=True,
    checks_head_sizes=True,
    sparse_fp8_on_gfx950=True,
    compact_verification=True,
    slots_for_transfers=True,
    draft_shares_early=True,
    window_allows_page_ahead=True,
)
RELEASES = (V1_0, V0_5)
