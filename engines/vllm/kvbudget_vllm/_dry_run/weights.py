"""Dummy weights, and what a real checkpoint would have decided."""

import json
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader import dummy_loader, weight_utils
from vllm.model_executor.models import utils

from kvbudget.planning import Assumption
from kvbudget.planning.emulated import Host

_SMALL_BYTES = 4096
_LARGEST_HEADER_BYTES = 100 << 20


def use_dummy_weights(host: Host, config: Any) -> None:
    """Random values would only be forgotten, and making them takes copies that loading does not."""
    fill, load = (
        weight_utils.initialize_single_dummy_weight,
        dummy_loader.DummyModelLoader.load_weights,
    )

    def fill_if_small(tensor: Any, *args: Any, **kwargs: Any) -> None:
        if tensor.nbytes <= _SMALL_BYTES:
            fill(tensor, *args, **kwargs)
        elif tensor.is_floating_point():
            host.simulation.forget(tensor)

    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        load(loader, model, model_config)
        if model_config.model != config.model_config.model:
            _settle_sharing(host, config, model, model_config)
        elif hasattr(model_config, "maybe_untie_word_embeddings"):
            _doubt_tying(host, config)

    for module in weight_utils, dummy_loader:
        module.initialize_single_dummy_weight = fill_if_small
    dummy_loader.DummyModelLoader.load_weights = load_weights


def _doubt_tying(host: Host, config: Any) -> None:
    """vLLM loads a head that is saved beside a tied embedding, and keeps it if the two differ."""
    model = config.model_config
    tied = getattr(model.hf_config, "tie_word_embeddings", False)
    if tied and any(each.endswith("lm_head.weight") for each in _tensor_names(Path(model.model))):
        nbytes = model.get_vocab_size() * model.get_hidden_size() * model.dtype.itemsize
        nbytes //= config.parallel_config.tensor_parallel_size
        text = "The checkpoint's head was taken to be a copy of the embedding that it is tied to."
        host.assume(Assumption(text=text, figure="weights", above_bytes=nbytes))


def _settle_sharing(host: Host, config: Any, draft: Any, draft_config: Any) -> None:
    """A drafter shares the target's embedding and head, unless its checkpoint has its own."""
    if not hasattr(draft, "has_own_embed_tokens"):
        return
    if names := _tensor_names(Path(draft_config.model)):
        for name in names:
            utils.process_eagle_weight(draft, name)
        return
    # A head over a smaller vocabulary can only be the drafter's own.
    vocabulary = config.model_config.get_vocab_size()
    if (getattr(draft_config.hf_config, "draft_vocab_size", None) or vocabulary) != vocabulary:
        utils.process_eagle_weight(draft, "lm_head.weight")
    tables = [
        each.nbytes
        for name, each in draft.named_parameters()
        if "embed_tokens" in name or "lm_head" in name
    ]
    text = (
        "The drafter's checkpoint has no safetensors headers here, so it was taken to share the "
        "model's embedding, and a head of the same size."
    )
    host.assume(Assumption(text=text, figure="weights", above_bytes=sum(tables)))


def _tensor_names(folder: Path) -> list[str]:
    names: list[str] = []
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            try:
                names += json.loads(file.read(min(length, _LARGEST_HEADER_BYTES)))
            except ValueError:  # Such as a pointer that Git LFS left in the file's place.
                return []
    return names
