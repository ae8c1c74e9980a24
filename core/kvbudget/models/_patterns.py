"""Which layers are windowed, recurrent or routed, where a config does not list them."""

from collections.abc import Callable

from kvbudget.models._config import Config

Pattern = Callable[[Config, int], bool]
"""Whether the layer with this index is of some sort."""


def always(config: Config, index: int) -> bool:
    return True


def all_but_every(key: str, default: int) -> Pattern:
    """All layers but every nth, where n is the field ``key``."""
    return lambda config, index: (index + 1) % config.size(key, default) != 0


def even(config: Config, index: int) -> bool:
    return index % 2 == 0


def past_window_layers(config: Config, index: int) -> bool:
    return index >= config.size("max_window_layers", 28, least=0)


def even_window_layers(config: Config, index: int) -> bool:
    return even(config, index) and not past_window_layers(config, index)


def with_rope(config: Config, index: int) -> bool:
    listed = config.per_layer("no_rope_layers", config.size("num_hidden_layers"))
    usual = all_but_every("no_rope_layer_interval", 4)
    return bool(listed[index]) if listed else usual(config, index)


def without_rope(config: Config, index: int) -> bool:
    return not with_rope(config, index)


def qwen_routed(config: Config, index: int) -> bool:
    step = config.size("decoder_sparse_step", 1)
    return (index + 1) % step == 0 and index not in config.items("mlp_only_layers")


def deepseek_routed(config: Config, index: int) -> bool:
    return (
        config.optional_size("num_experts") is not None
        and index >= config.size("first_k_dense_replace", 0, least=0)
        and index % config.size("moe_layer_freq", 1) == 0
    )


def llama4_routed(config: Config, index: int) -> bool:
    step = config.size("interleave_moe_layer_step", 1, least=0)
    return config.get("num_experts") != 0 and step > 0 and (index + 1) % step == 0


def indexed_layers(config: Config, count: int) -> list[bool]:
    if listed := config.per_layer("indexer_types", count):
        return [kind != "shared" for kind in listed]
    key = "index_topk_pattern"
    if pattern := config.get(key):
        listed = list(pattern) if isinstance(pattern, str) else config.items(key)
        return [kind not in ("S", "shared") for kind in (listed + ["F"] * count)[:count]]
    step = config.size("index_topk_freq", 1)
    offset = config.size("index_skip_topk_offset", 2, least=0)
    return [max(index - offset + 1, 0) % step == 0 for index in range(count)]
