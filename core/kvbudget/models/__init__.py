"""Models' shapes, from their configs and checkpoints: what every engine plans from."""

from kvbudget._units import ceil_div, round_up
from kvbudget.models._checkpoint import Section
from kvbudget.models._config import Config
from kvbudget.models._files import Location, ModelFiles, read_files
from kvbudget.models._model import Model, read_model, text_config
from kvbudget.models._parts import (
    Attention,
    DeltaAttention,
    Experts,
    GatedDeltaNet,
    Kind,
    LatentAttention,
    Mamba2,
    Matrix,
    RecurrentState,
    Shard,
    Split,
    TokenCache,
)
from kvbudget.models._quantization import Format, Quantization
from kvbudget.models._sparse import CompressedAttention, Indexer
from kvbudget.models._vision import Tower
from kvbudget.models._weights import Weights, count_weights, shards, vocab_rows

__all__ = [
    "Attention",
    "CompressedAttention",
    "Config",
    "DeltaAttention",
    "Experts",
    "Format",
    "GatedDeltaNet",
    "Indexer",
    "Kind",
    "LatentAttention",
    "Location",
    "Mamba2",
    "Matrix",
    "Model",
    "ModelFiles",
    "Quantization",
    "RecurrentState",
    "Section",
    "Shard",
    "Split",
    "TokenCache",
    "Tower",
    "Weights",
    "ceil_div",
    "count_weights",
    "read_files",
    "read_model",
    "round_up",
    "shards",
    "text_config",
    "vocab_rows",
]
