"""DeepSeek-V4's pools: a window, two compressed caches, an index, and the compressors' states."""

from kvbudget import InputError
from kvbudget.models import round_up
from kvbudget_sglang._deployment import Deployment
from kvbudget_sglang._pools.tokens import TokenPool, window_per_request

_WINDOW_RATIO = 0.1
_FLOAT32 = 4
_SCALE_BYTES = 8


def compressed_pool(deployment: Deployment, layers: range) -> TokenPool:
    """A layer keeps an entry for every 4 or 128 tokens, or only its window."""
    config, settings = deployment.loaded.model.config, deployment.settings
    speculation, page = deployment.speculation, deployment.kernels.page
    ratios = config.per_layer("compress_ratios", layers.stop)[layers.start :]
    short, long = ratios.count(4), ratios.count(128)
    width, index_width = config.size("head_dim"), config.size("index_head_dim")
    # AMD's unified kernels keep 16-bit entries, and each request's window in a ring of its own.
    unified = deployment.hardware.amd and deployment.variables.unified_compressed_cache
    online = deployment.variables.online_compression
    if speculation and (online or speculation.tokens > 10):
        raise InputError("DeepSeek-V4 verifies up to 10 tokens, and none with online compression")

    def entry_bytes(entries: int) -> float:
        """FP8, with a 16-bit rotary part and scales, in a page padded to whole entries' data."""
        data = width + config.size("qk_rope_head_dim")
        return 2 * width if unified else round_up(entries * (data + _SCALE_BYTES), data) / entries

    index_bytes = index_width + index_width // 128 * _FLOAT32
    if deployment.hardware.amd and settings.enable_deepseek_v4_fp4_indexer:
        index_bytes = index_width // 2 + index_width // 32
    short_ring, long_ring = (16, 256) if speculation else (8, 128)
    short_state = 4 * (width + index_width) * _FLOAT32
    window_bytes = entry_bytes(page) * len(layers) + short_ring / page * short_state * short
    ratio = settings.swa_full_tokens_ratio or _WINDOW_RATIO
    compressed = (entry_bytes(page // 4) + index_bytes) / 4 * short
    compressed += entry_bytes(page // 128) / 128 * long
    with_draft = (len(layers) + bool(speculation)) / len(layers)
    token_bytes = ((0 if unified else ratio) * window_bytes + compressed) * with_draft

    rows = (deployment.request_limit or 0) + deployment.transfer_slots + 1
    if online:
        # AMD's kernels keep their ring of 128 rows beside the requests'.
        fixed = (
            (rows + (long_ring if deployment.hardware.amd else 1) + 1) * 3 * width * _FLOAT32 * long
        )
    else:
        fixed = round_up((rows + 1) * long_ring + 1, 128) * 2 * width * _FLOAT32 * long
    window = deployment.kernels.window
    if not unified:
        each = window_per_request(deployment)
        return TokenPool(page, token_bytes, fixed, window, ratio, window_per_request=each)
    ring = window + (speculation.tokens - 1 if speculation else 0)
    fixed += int(rows * ring * 2 * width * len(layers) * with_draft)
    fixed += round_up((rows + 1) * short_ring + 1, 4) * short_state * short
    return TokenPool(page, token_bytes, fixed, window_ratio=ratio)
