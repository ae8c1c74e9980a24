"""The sizes of a checkpoint's tensors, summed into the sections that a plan places on ranks."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

Section = int | str
"""A layer's index, or "embedding", "head" or "tower"."""

_FLOATS = ("F64", "F32", "F16", "BF16")
_TOWER = re.compile(r"visual|vision|audio|multi_modal_projector|mm_projector|patch_merge")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
_HEAD = re.compile(r"lm_head|embed_out|output_layer|^(output|head)\.")
# Draft heads are loaded only for speculative decoding; masks and frequencies are recomputed.
_UNLOADED = re.compile(r"(^|\.)mtp|\.(attn|attention)\.(masked_)?bias$|rotary_emb\.|\.g_idx$")
_ADAPTER = re.compile(r"^base_model\.|\.lora_")
_SCALE = re.compile(r"scale|absmax|A_log")


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint:
    """Floating-point weights are cast to the model's dtype on loading; the rest load as saved."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._cast_elements: Counter[Section] = Counter()
        self._saved_bytes: Counter[Section] = Counter()
        for tensor in {each.name: each for each in tensors}.values():
            if _UNLOADED.search(tensor.name) or _ADAPTER.search(tensor.name):
                continue
            section = _section(tensor.name)
            if tensor.dtype in _FLOATS and not _SCALE.search(tensor.name):
                self._cast_elements[section] += math.prod(tensor.shape)
            else:
                self._saved_bytes[section] += tensor.nbytes

    def nbytes(self, section: Section, element_bytes: int) -> int:
        """What a section takes once loaded; 0 if the checkpoint lacks it."""
        return self._cast_elements[section] * element_bytes + self._saved_bytes[section]


def _section(name: str) -> Section:
    if _TOWER.search(name):
        return "tower"
    if found := _LAYER.search(name):
        return int(found[1])
    return "head" if _HEAD.search(name) else "embedding"
