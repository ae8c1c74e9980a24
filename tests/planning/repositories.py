"""Models' files by name, of which the safetensors hold headers alone."""

import json
import math

from tests.planning.models import CONFIGS

HIDDEN, WIDTH, VOCAB, LAYERS = 256, 512, 1024, 2
CONFIG = CONFIGS["llama"] | {
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "vocab_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
PARAMS = {"dim": HIDDEN, "hidden_dim": WIDTH, "vocab_size": VOCAB, "n_layers": 3, "n_heads": 4}


def as_json(fields):
    return json.dumps(fields).encode()


def header(shapes):
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    return len(text := as_json(entries)).to_bytes(8, "little") + text


def tensors(layers=LAYERS, prefix="model.", hidden=HIDDEN):
    """The norms are left out, so that a count from these differs from the config's."""
    tables = {f"{prefix}embed_tokens.weight": [VOCAB, hidden], "lm_head.weight": [VOCAB, hidden]}
    rows = 4 * hidden + 3 * WIDTH
    return tables | {f"{prefix}layers.{i}.all.weight": [rows, hidden] for i in range(layers)}


def saved_bytes(shapes):
    return 2 * sum(map(math.prod, shapes.values()))


def sharded(shapes, stem="model", *, index=True):
    names = {name: f"{stem}-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(shapes)}
    files = {
        file: header({name: shape for name, shape in shapes.items() if names[name] == file})
        for file in names.values()
    }
    return files | (
        {f"{stem}.safetensors.index.json": as_json({"weight_map": names})} if index else {}
    )


OWN, MISTRAL = tensors(), tensors(3, prefix="")
ADAPTER = header({f"base_model.model.model.layers.{i}.q.lora_A.weight": [8, 256] for i in (0, 1)})
BASE = {"config.json": as_json(CONFIG)}
BOTH_FORMATS = BASE | sharded(OWN) | {"params.json": as_json(PARAMS)}
# The files, and the tensors that count; None where the config has to do.
REPOSITORIES = {
    "single": (BASE | {"model.safetensors": header(OWN)}, OWN),
    "indexed": (BASE | sharded(OWN) | {"model.safetensors": header(tensors(hidden=300))}, OWN),
    "unindexed": (BASE | sharded(OWN, index=False) | {"probe.safetensors": header(MISTRAL)}, OWN),
    "adapter-beside": (BASE | {"w.safetensors": header(OWN), "lora.safetensors": ADAPTER}, OWN),
    "adapter-alone": (BASE | {"adapter_model.safetensors": ADAPTER}, None),
    "another-model": (BASE | {"model.safetensors": header(tensors(hidden=64))}, None),
    "consolidated": (BOTH_FORMATS | {"consolidated.safetensors": header(MISTRAL)}, MISTRAL),
    "consolidated-shards": (BOTH_FORMATS | sharded(MISTRAL, "consolidated"), MISTRAL),
    "params-without-their-weights": (BOTH_FORMATS, OWN),
    "escaping-index": (
        BASE | {"model.safetensors.index.json": as_json({"weight_map": {"a": "../w.safetensors"}})},
        None,
    ),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder
