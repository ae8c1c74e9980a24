"""The pools of tokens: one for all layers, or a second one for windowed layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvbudget import InputError
from kvbudget.models import Attention, Indexer, ceil_div, round_up
from kvbudget_sglang._attention import element_bytes
from kvbudget_sglang._deployment import Deployment
from kvbudget_sglang._model import AnyAttention, attention_by_layer

_WINDOW_RATIO = 0.8
_SCALE_BYTES, _SCALED_ELEMENTS = 4, 128
_UNLIMITED = 1 << 62


class TokenPool(NamedTuple):
    """One pipeline stage's pools, which take ``fixed_bytes`` and ``token_bytes`` for each token.

    The window pool has ``window_ratio`` times the tokens, or else ``fixed_window_tokens``. A
    running request has at most ``window_per_request`` of them.
    """

    page: int
    token_bytes: float
    fixed_bytes: int = 0
    window: int = 0
    window_ratio: float = 0
    fixed_window_tokens: int = 0
    window_per_request: int = 0

    @property
    def page_bytes(self) -> int:
        return int(self.page * self.token_bytes)

    def tokens_within(self, nbytes: int) -> int:
        if not self.token_bytes:
            return _UNLIMITED
        return int(max(0, nbytes - self.fixed_bytes) // self.token_bytes)

    def nbytes(self, tokens: int) -> int:
        return self.fixed_bytes + int(tokens * self.token_bytes)

    def window_tokens(self, tokens: int, ceiling: int | None = None) -> int:
        if self.fixed_window_tokens:
            return min(self.fixed_window_tokens, ceiling or _UNLIMITED)
        return int(tokens * self.window_ratio) // self.page * self.page

    @property
    def least_tokens(self) -> int:
        """A window pool that grows with the other must be longer than a window and a page."""
        page = self.page
        if not (self.window and self.window_ratio):
            return page
        needed = round_up(self.window + page + 1, page)
        tokens = max(page, (math.ceil(needed / self.window_ratio) // page - 1) * page)
        while self.window_tokens(tokens) < needed:
            tokens += page
        return tokens


def token_pool(deployment: Deployment, layers: range) -> TokenPool:
    loaded, page = deployment.loaded, deployment.kernels.page
    attending = [index for index in layers if loaded.attention[index]]
    if deployment.kernels.window:
        return _windowed(deployment, layers)
    index_bytes = sum(_index_bytes(deployment, index) for index in attending)
    main_bytes = len(attending) * _layer_bytes(deployment, _of_kind(loaded.attention, full=True))
    draft_bytes = _dflash_bytes(deployment)
    if attending and (count := _draft_layers(deployment)):
        # A draft is charged at the target's rate, whatever its own shape.
        rate = main_bytes + index_bytes * (not loaded.sparse)
        draft_bytes = int(rate * count / len(attending))
        draft_bytes += count * _sparse_index_bytes(deployment) if loaded.sparse else 0
    return TokenPool(page, main_bytes + index_bytes + draft_bytes)


def uncharged_draft_bytes(deployment: Deployment) -> int:
    """What a token takes in a draft's pool that the budget knows nothing of."""
    speculation = deployment.speculation
    if not (speculation and speculation.draft) or speculation.charged_layers:
        return 0
    parts = filter(None, attention_by_layer(speculation.draft.model))
    return sum(_layer_bytes(deployment, part) for part in parts)


def _of_kind(parts: Sequence[AnyAttention | None], *, full: bool) -> AnyAttention:
    """SGLang has one shape for its full layers, and one for its windowed layers."""
    present = [part for part in parts if part]
    return next((part for part in present if _is_full(part) == full), present[0])


def _is_full(part: AnyAttention) -> bool:
    return not isinstance(part, Attention) or part.kind == "full"


def _layer_bytes(deployment: Deployment, part: AnyAttention, element: int | None = None) -> int:
    kernels = deployment.kernels
    element = element or kernels.element_bytes
    if isinstance(part, Attention):
        heads = max(1, part.kv_heads // deployment.attention_ranks)
        return heads * (part.head_dim + part.value_dim) * element
    if kernels.packed_latents:
        return _with_scales(part.latent_rank) + 2 * part.rope_dim
    return (part.latent_rank + part.rope_dim) * element


def _with_scales(elements: int) -> int:
    return elements + elements // _SCALED_ELEMENTS * _SCALE_BYTES


def _sparse_index_bytes(deployment: Deployment) -> int:
    return _with_scales(deployment.loaded.model.config.size("index_head_dim"))


def _index_bytes(deployment: Deployment, layer: int) -> int:
    """A layer that reuses an earlier one's choice of tokens has no index."""
    loaded, hardware, kernels = deployment.loaded, deployment.hardware, deployment.kernels
    if not any(isinstance(part, Indexer) for part in loaded.model.layers[layer]):
        return 0
    if loaded.sparse:
        return _sparse_index_bytes(deployment)
    sparse = loaded.model.config.section("sparse_attention_config")
    keys_only = sparse.per_layer("sparse_disable_index_value", len(loaded.model.layers))
    fp8_kernels = hardware.hopper or (hardware.sm100 and kernels.backend == "trtllm_mha")
    fp8 = hardware.gfx950 or (fp8_kernels and kernels.cache_dtype == "fp8_e4m3")
    element = 1 if fp8 else element_bytes(deployment.dtype)
    return (1 if keys_only and keys_only[layer] else 2) * sparse.size("sparse_index_dim") * element


def _draft_layers(deployment: Deployment) -> int:
    speculation = deployment.speculation
    return speculation.charged_layers if speculation and speculation.algorithm != "dflash" else 0


def _dflash_bytes(deployment: Deployment) -> int:
    """DFlash is charged by its own shape, and its cache ignores the target's scales."""
    speculation = deployment.speculation
    if not (speculation and speculation.draft and speculation.algorithm == "dflash"):
        return 0
    given = deployment.settings.kv_cache_dtype
    element = deployment.kernels.element_bytes if deployment.loaded.sparse else element_bytes(given)
    parts = filter(None, attention_by_layer(speculation.draft.model))
    return sum(_layer_bytes(deployment, part, element) for part in parts)


def _windowed(deployment: Deployment, layers: range) -> TokenPool:
    loaded, settings, kernels = deployment.loaded, deployment.settings, deployment.kernels
    kinds = [_is_full(part) for index in layers if (part := loaded.attention[index])]
    if all(kinds):
        raise InputError("a pipeline stage would have no windowed layer; lower --pp-size")
    full = _layer_bytes(deployment, _of_kind(loaded.attention, full=True))
    narrow = _layer_bytes(deployment, _of_kind(loaded.attention, full=False))
    full_bytes = full * (kinds.count(True) + _draft_layers(deployment))
    window_bytes, draft_bytes = narrow * kinds.count(False), _dflash_bytes(deployment)
    page, each = kernels.page, window_per_request(deployment)
    if not any(kinds):
        return TokenPool(page, window_bytes + full_bytes + draft_bytes, window_ratio=1)
    decodes_only = settings.disaggregation_mode == "decode"
    bounded = settings.disable_radix_cache and (decodes_only or deployment.chunk > 0)
    if bounded and deployment.request_limit:
        # With no prefixes to keep, the windows of the running requests are all that is needed.
        tokens = each * deployment.request_limit
        if decodes_only:
            tokens += (kernels.window + page) * deployment.transfer_slots
        else:
            tokens += (1 + deployment.overlaps) * deployment.chunk + page
        tokens = round_up(tokens, page)
        pool = TokenPool(page, full_bytes + draft_bytes, tokens * window_bytes)
        return pool._replace(fixed_window_tokens=tokens, window_per_request=each)
    ratio = settings.swa_full_tokens_ratio or _WINDOW_RATIO
    token_bytes = full_bytes + ratio * window_bytes + draft_bytes
    return TokenPool(page, token_bytes, 0, kernels.window, ratio, window_per_request=each)


def window_per_request(deployment: Deployment) -> int:
    """A window, the tokens that have left it since the last eviction, and the next step's."""
    speculation, page = deployment.speculation, deployment.kernels.page
    newer = deployment.release.window_allows_page_ahead
    behind = deployment.variables.eviction_interval
    if speculation is None:
        return deployment.kernels.window + behind + 2 * page
    decodes_only = deployment.settings.disaggregation_mode == "decode"
    behind *= 1 if newer and decodes_only else speculation.tokens
    steps, branches, tokens = speculation.steps or 1, speculation.branches, speculation.tokens
    if page > 1 and not (newer or deployment.overlaps):
        steps = round_up(steps + page * (branches > 1), page)
        ahead = max(steps * branches, round_up(tokens, page))
    else:
        if page > 1 and branches > 1 and speculation.draft:
            steps = ceil_div(page - 1 + steps, page) * page
        ahead = max(steps * branches, tokens) * (1 + (newer or deployment.overlaps))
    return deployment.kernels.window + behind + page + ahead + (page - 1) * newer
