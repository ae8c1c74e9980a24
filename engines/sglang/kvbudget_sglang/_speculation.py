"""Speculative decoding: how many tokens are drafted, and by what."""

from typing import NamedTuple

from kvbudget import InputError, UnsupportedError
from kvbudget.models import Attention, Config, Location, ModelFiles, read_files
from kvbudget.models.drafts import Draft, built_in_draft, read_draft
from kvbudget.planning import Request
from kvbudget_sglang import _model
from kvbudget_sglang._model import Loaded
from kvbudget_sglang._settings import Settings

DEFAULT_REQUESTS = 48
_NGRAM_BREADTH, _NGRAM_TOKENS, _DFLASH_TOKENS = 10, 12, 16
_MTP_LAYERS = "num_nextn_predict_layers"


class Speculation(NamedTuple):
    """``charged_layers`` of the draft's cache are paid for out of the pools' budget."""

    algorithm: str
    steps: int
    branches: int
    tokens: int
    draft: Draft | None
    charged_layers: int = 0
    built_in: bool = False


def speculation(request: Request, loaded: Loaded, settings: Settings) -> Speculation | None:
    algorithm, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm is None:
        return None
    _check(algorithm, loaded, settings)
    tokens = settings.speculative_num_draft_tokens
    if algorithm == "ngram":
        tokens = tokens or _NGRAM_TOKENS
        steps = settings.speculative_num_steps or tokens // _NGRAM_BREADTH
        return Speculation(algorithm, steps, _NGRAM_BREADTH, tokens, draft=None)
    if algorithm == "eagle" and path in (None, request.model):
        draft = request.reuse(_built_in, loaded)
        # Without a path, SGLang looks for the count in the target's config, where Qwen has none.
        layers = loaded.model.config.size(_MTP_LAYERS, int(path is not None), least=0)
        return Speculation(algorithm, *_tree(loaded, settings), draft, layers, built_in=True)
    if path is None:
        raise InputError(f"{algorithm.upper()} needs a draft; give --speculative-draft-model-path")
    location = Location(path, settings.speculative_draft_model_revision)
    try:
        files = request.reuse(read_files, location)
    except InputError as error:
        raise InputError(f"--speculative-draft-model-path: {error}") from None
    draft = request.reuse(_separate, files, algorithm, loaded)
    layers = len(draft.model.layers)
    if algorithm != "dflash":
        return Speculation(algorithm, *_tree(loaded, settings), draft, layers)
    if any(isinstance(part, Attention) and part.span for part in draft.model.parts):
        raise UnsupportedError("a DFlash draft with windowed layers is not modelled")
    config = Config(files.config, name="the draft's config.json")
    block = config.section("dflash_config").size(
        "block_size", config.size("block_size", 0), least=0
    )
    return Speculation(algorithm, 1, 1, tokens or block or _DFLASH_TOKENS, draft, layers)


def _check(algorithm: str, loaded: Loaded, settings: Settings) -> None:
    if settings.pp_size > 1:
        raise UnsupportedError("speculation with pipeline stages is not modelled; drop --pp-size")
    if settings.attn_dp_size > 1 and algorithm in ("ngram", "standalone"):
        raise InputError(f"SGLang has no {algorithm.upper()} with data-parallel attention")
    if settings.attn_dp_size > 1 and algorithm == "dflash" and not settings.enable_dp_lm_head:
        raise InputError("DFLASH with data-parallel attention needs --enable-dp-lm-head")
    if loaded.compressed and (algorithm, settings.speculative_eagle_topk) != ("eagle", 1):
        raise InputError("DeepSeek-V4 speculates with EAGLE and --speculative-eagle-topk 1")
    if algorithm == "eagle" and loaded.model.family_name == "mimo_v2_flash":
        raise UnsupportedError("multi-layer EAGLE, which MiMo-V2 uses, is not modelled")


def _built_in(loaded: Loaded) -> Draft:
    return built_in_draft(loaded.model, loaded.quantization)


def _separate(files: ModelFiles, algorithm: str, target: Loaded) -> Draft:
    if algorithm != "standalone":
        return read_draft(files, algorithm, target.model)
    whole = _model.read(files)
    return Draft(whole.model, whole.quantization, own_head=not whole.model.tied, own_embedding=True)


def _tree(loaded: Loaded, settings: Settings) -> tuple[int, int, int]:
    """The steps, branches and tokens, which are given together or not at all."""
    steps, branches = settings.speculative_num_steps, settings.speculative_eagle_topk
    tokens = settings.speculative_num_draft_tokens
    if steps is None and branches is None and tokens is None:
        standalone = settings.speculative_algorithm == "standalone"
        wide = loaded.architecture == "LlamaForCausalLM" and not standalone
        return (5, 4, 8) if wide else (3, 1, 4)
    if steps and branches == 1:
        return steps, 1, steps + 1
    if steps and branches and tokens:
        return steps, branches, tokens
    raise InputError(
        "give --speculative-num-steps, --speculative-eagle-topk and "
        "--speculative-num-draft-tokens together, or none of them"
    )
