"""Multimodal wrappers: which text family each one holds, and the size of its vision tower."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from kvbudget.models._config import Config


@attrs.frozen(kw_only=True)
class Tower:
    """A vision transformer, in elements of the model's dtype.

    The largest image or video gives ``item_tokens`` tokens, each merged from ``patches_per_token``
    patches. ``beside_audio`` means that the model also has an audio tower, which is not counted.
    Of its elements, ``unsplit_elements`` are whole on every rank.
    """

    elements: int
    width: int
    mlp_width: int
    patches_per_token: int
    item_tokens: int
    beside_audio: bool = False
    unsplit_elements: int = 0


class Wrapper(NamedTuple):
    text_family: str
    tower: Callable[[Config, int], Tower]
    modalities: tuple[str, ...] = ("image",)


def _blocks(depth: int, width: int, mlp_width: int, *, gated: bool = False) -> int:
    return depth * width * (4 * width + (3 if gated else 2) * mlp_width)


def _qwen(config: Config, hidden: int) -> Tower:
    vision = config.section("vision_config", {"depth": 32, "hidden_size": 1280})
    width = vision.size("embed_dim", vision.size("hidden_size"))
    mlp_width = vision.size("intermediate_size", 4 * width)
    merged = vision.size("spatial_merge_size", 2) ** 2
    mergers = 1 + len(vision.items("deepstack_visual_indexes"))
    gated = config.text("model_type") == "qwen2_5_vl"
    patch = 3 * vision.size("temporal_patch_size", 2) * vision.size("patch_size", 14) ** 2
    return Tower(
        elements=_blocks(vision.size("depth"), width, mlp_width, gated=gated)
        + mergers * merged * width * (merged * width + hidden)
        + width * (patch + vision.size("num_position_embeddings", 0)),
        width=width,
        mlp_width=mlp_width,
        patches_per_token=merged,
        item_tokens=16384,  # The image processor's default limit on pixels.
    )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class _Encoder:
    """A tower described in the usual fields, with the published model's sizes as defaults."""

    depth: int = 27
    width: int = 1152
    mlp_width: int = 4304
    prefix: str = ""
    gated: bool = False
    patches_per_token: int = 4
    item_tokens: int
    pooled: bool = False
    whole_projector: bool = False

    def __call__(self, config: Config, hidden: int) -> Tower:
        vision = config.section("vision_config")
        width = vision.size(f"{self.prefix}hidden_size", self.width)
        mlp_width = vision.size(f"{self.prefix}intermediate_size", self.mlp_width)
        depth = vision.size(f"{self.prefix}num_hidden_layers", self.depth)
        merged = width * self.patches_per_token
        projector = width * hidden if self.pooled else merged * (merged + hidden)
        positions = 2 * width * vision.size("position_embedding_size", 0)
        wider_heads = depth * 4 * width * (vision.size("qkv_hidden_size", width) - width)
        blocks = _blocks(depth, width, mlp_width, gated=self.gated) + wider_heads
        return Tower(
            elements=blocks + projector + positions,
            width=width,
            mlp_width=mlp_width,
            patches_per_token=self.patches_per_token,
            item_tokens=self.item_tokens,
            unsplit_elements=projector * self.whole_projector,
            beside_audio=bool(config.get("audio_config")),
        )


def _minimax(config: Config, hidden: int) -> Tower:
    """Each patch is projected to the text's width, and only then are patches merged."""
    encoder = _Encoder(depth=32, width=1280, mlp_width=5120, item_tokens=16384, pooled=True)
    tower = encoder(config, 0)
    inner = config.size("projector_hidden_size", hidden)
    projectors = inner * (tower.width + (2 + tower.patches_per_token) * hidden)
    return attrs.evolve(tower, elements=tower.elements + projectors)


WRAPPERS = {
    "gemma3": Wrapper(
        "gemma3_text",
        _Encoder(patches_per_token=16, item_tokens=256, pooled=True),
    ),
    "gemma4": Wrapper(
        "gemma4_text",
        _Encoder(gated=True, patches_per_token=9, item_tokens=2496, pooled=True),
        ("image", "video"),
    ),
    "kimi_k25": Wrapper(
        "kimi_k2", _Encoder(prefix="vt_", whole_projector=True, item_tokens=4225), ("vision_chunk",)
    ),
    "kimi_k3": Wrapper(
        "kimi_linear",
        _Encoder(prefix="vt_", whole_projector=True, width=1024, mlp_width=4096, item_tokens=16384),
    ),
    "llama4": Wrapper(
        "llama4_text", _Encoder(depth=34, width=1408, mlp_width=5632, item_tokens=2448)
    ),
    "minimax_m3_vl": Wrapper("minimax_m3_vl_text", _minimax, ("image", "video")),
    "mistral3": Wrapper(
        "mistral",
        _Encoder(depth=24, width=1024, mlp_width=4096, gated=True, item_tokens=3025),
    ),
    "pixtral": Wrapper(
        "mistral", _Encoder(depth=24, width=1024, mlp_width=4096, gated=True, item_tokens=3025)
    ),
    "qwen2_5_vl": Wrapper("qwen2", _qwen, ("image", "video")),
    "qwen2_vl": Wrapper("qwen2", _qwen, ("image", "video")),
    "qwen3_5": Wrapper("qwen3_5_text", _qwen, ("image", "video")),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", _qwen, ("image", "video")),
    "qwen3_vl": Wrapper("qwen3", _qwen, ("image", "video")),
    "qwen3_vl_moe": Wrapper("qwen3_moe", _qwen, ("image", "video")),
}
