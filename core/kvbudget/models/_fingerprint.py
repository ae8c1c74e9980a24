"""A name for a model that survives its config being saved again."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

from kvbudget._errors import KVBudgetError
from kvbudget.models._config import Config
from kvbudget.models._model import read_model
from kvbudget.models._parts import Split
from kvbudget.models._quantization import quantization_in
from kvbudget.models._weights import count_weights

# Saved profiles hold the hash of these, so they must stay as they are.
_HASHED = (
    *("model_type", "hidden_size", "n_embd", "num_hidden_layers", "n_layer"),
    *("num_attention_heads", "n_head", "intermediate_size", "moe_intermediate_size", "vocab_size"),
)
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
# Another release may count a model's small tensors differently.
_SIZE_TOLERANCE = 0.002


def config_fingerprint(config: Mapping[str, Any]) -> str:
    """Name a model's family, sizes and weight format, however its ``config.json`` was saved.

    A profile labelled ``model`` with this value is accepted only for a model with the same one.
    """
    text = config.get("text_config") or config
    fields = {key: text[key] for key in _HASHED if text.get(key) is not None}
    fields["shared_heads"] = text.get("num_key_value_heads") or text.get("num_attention_heads")
    fields["experts"] = next(filter(None, map(text.get, _EXPERT_COUNTS)), None)
    quantization = config.get("quantization_config") or text.get("quantization_config") or {}
    described = json.dumps([fields, quantization.get("quant_method")], sort_keys=True)
    digest = hashlib.sha256(described.encode()).hexdigest()[:16]
    try:
        model = read_model(config)
        weights = count_weights(model, 2, quantization_in(Config(config)))
    except KVBudgetError:
        return digest
    sections = ["embedding", *range(len(model.layers)), *["head"] * (not model.tied)]
    return f"{digest}-{sum(weights.on_rank(sections, Split()))}"


def same_model(first: str, second: str) -> bool:
    """Compare fingerprints. One without a size, as format 1 stored them, matches any size."""
    (digest, _, size), (other_digest, _, other_size) = first.partition("-"), second.partition("-")
    if digest == other_digest and size.isdecimal() and other_size.isdecimal():
        return math.isclose(float(size), float(other_size), rel_tol=_SIZE_TOLERANCE)
    return digest == other_digest
