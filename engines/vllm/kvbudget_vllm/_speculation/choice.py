"""From --speculative-config to a method, a number of tokens and perhaps a draft."""

from typing import NamedTuple

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.models import Config, Location, Model, ModelFiles, Quantization, read_files
from kvbudget.models.drafts import (
    Draft,
    built_in_draft,
    built_in_dspark,
    read_draft,
    speculator_defaults,
)
from kvbudget.planning import Request
from kvbudget_vllm._batch import model_limit
from kvbudget_vllm._caching import is_recurrent
from kvbudget_vllm._implementations import as_configured
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings

_FLAG = "--speculative-config"
_MOST_TOKENS = 1024
_LOOKUPS = ("ngram", "ngram_gpu", "suffix")
_PARALLEL = ("dflash", "dspark")
_METHODS = (*_LOOKUPS, "mtp", "eagle", "eagle3", *_PARALLEL, "draft_model")
# Where no method is given, vLLM looks for these in the draft's name.
_IN_A_NAME = {"eagle-": "eagle", "eagle3": "eagle3", "dflash": "dflash", "dspark": "dspark"}
_SUFFIX_TOKENS = 8
_HARMLESS = """code_revision disable_padded_drafter_batch draft_load_config draft_temperature_scale
    dspark_draft_topk enforce_eager fly_entropy_threshold fly_entropy_top_k fly_window_size
    index_share_for_mtp_iteration max_model_len num_speculative_tokens_per_batch_size
    prompt_lookup_max prompt_lookup_min rejection_sample_method suffix_decoding_corpus_tokens
    suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
    suffix_decoding_max_tree_depth suffix_decoding_min_token_prob synthetic_acceptance_length
    synthetic_acceptance_rates use_local_argmax_reduction"""
_OWN_SETTINGS = ("attention_backend", "kv_cache_dtype", "moe_backend")
_YARN = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")


class Speculation(NamedTuple):
    """``settings`` are the draft's. With ``keeps_logits`` its scores are kept for verifying."""

    method: str
    tokens: int
    draft: Draft | None
    files: ModelFiles | None
    settings: Settings
    keeps_logits: bool

    @property
    def in_parallel(self) -> bool:
        """Whether the draft proposes all its tokens in one pass."""
        return self.method in _PARALLEL

    @property
    def longest_context(self) -> int | None:
        """vLLM shortens the context to what a draft's positions reach, if it cannot extend them."""
        if self.draft is None or self.files is None:
            return None
        if self.method == "draft_model":
            return model_limit(self.draft.model)
        config = self.draft.model.config
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        original = rope.optional_size("original_max_position_embeddings")
        scaled = original and (rope.text("rope_type") or rope.text("type")) in _YARN
        return int(original * rope.number("factor", 1)) if original and scaled else None


def choose_speculation(
    request: Request,
    release: Release,
    settings: Settings,
    model: Model,
    quantization: Quantization | None,
) -> Speculation:
    config = Config(settings.speculative_config or {}, name=_FLAG)
    name, own = config.text("model"), None
    method = _method(config.text("method"), name)
    built_in = name == request.model and method in ("mtp", "dspark")
    if name and not built_in and method not in _LOOKUPS:
        own = _draft_files(request, name, config.text("revision") or None)
    kind, tokens = speculator_defaults(own.config) if own else ("", None)
    method = method or kind or _by_name(name)
    draft = _draft(request, release, method, own, model, quantization)
    tokens = config.optional_size("num_speculative_tokens") or tokens or (draft and draft.tokens)
    tokens = tokens or (_SUFFIX_TOKENS if method == "suffix" else None)
    if not tokens or tokens > _MOST_TOKENS:
        raise InputError(f"{_FLAG} needs 'num_speculative_tokens', from 1 to {_MOST_TOKENS}")
    modules = (draft.tokens if draft and method == "mtp" else None) or 1
    if tokens > modules and tokens % modules:
        raise InputError(
            f"'num_speculative_tokens' is no multiple of the {modules} MTP modules; change it"
        )
    speculation = Speculation(
        method=method,
        tokens=tokens,
        draft=draft,
        files=own,
        settings=_draft_settings(config, settings, method),
        keeps_logits=config.text("draft_sample_method") == "probabilistic",
    )
    _check_the_rest(config, settings, method)
    return speculation


def _method(method: str, name: str) -> str:
    """Empty where the draft's own files or name decide."""
    if not method:
        return "ngram" if name in ("ngram", "[ngram]") else ""
    method = "mtp" if method.endswith("_mtp") else method.strip("[]")
    if method not in _METHODS:
        raise UnsupportedError(
            f"the speculative method {method!r:.40} is not modelled; those that are: "
            f"{', '.join(_METHODS)}"
        )
    return method


def _by_name(name: str) -> str:
    return next((each for part, each in _IN_A_NAME.items() if part in name.lower()), "draft_model")


def _draft_files(request: Request, name: str, revision: str | None) -> ModelFiles:
    try:
        return request.reuse(read_files, Location(name, revision))
    except InputError as error:
        raise InputError(f"the draft in {_FLAG}: {error}") from None


def _draft(
    request: Request,
    release: Release,
    method: str,
    own: ModelFiles | None,
    target: Model,
    quantization: Quantization | None,
) -> Draft | None:
    if method in _LOOKUPS:
        return None
    if method == "mtp" and own is None:
        return request.reuse(built_in_draft, target, quantization)
    if method == "mtp" and own:
        model = request.reuse(as_configured, own, release.implementations).model
        return request.reuse(built_in_draft, model, own.quantization)
    if method == "dspark" and own is None:
        return request.reuse(built_in_dspark, target, quantization)
    if own is None:
        raise InputError(f"the method {method} needs a draft; name it as 'model' in {_FLAG}")
    if method != "draft_model":
        return request.reuse(read_draft, own, method, target)
    return request.reuse(_whole_model, own, release, target)


def _whole_model(files: ModelFiles, release: Release, target: Model) -> Draft:
    model = as_configured(files, release.implementations).model
    if model.vocab != target.vocab:
        raise InputError(
            f"the draft has a vocabulary of {model.vocab:,} and its target of {target.vocab:,}; "
            "use a draft with the same"
        )
    if model.tower or is_recurrent(model):
        raise UnsupportedError("a draft model with a tower or recurrent layers is not modelled")
    return Draft(model, files.quantization, 0, own_head=not model.tied, own_embedding=True)


def _draft_settings(config: Config, settings: Settings, method: str) -> Settings:
    fields = attrs.fields_dict(Settings)
    changes = {"attention_backend": "auto"} if method in _PARALLEL else {}
    if method == "dspark" and not config.text("model"):  # Its layers are of its target's kind.
        changes = {}
    for name in _OWN_SETTINGS:
        if value := config.text(name):
            changes[name] = fields[name].metadata["read"](value)
    return attrs.evolve(settings, **changes)  # type: ignore[arg-type]


def _check_the_rest(config: Config, settings: Settings, method: str) -> None:
    ranks = settings.tensor_parallel_size
    own_ranks = config.size("draft_tensor_parallel_size", ranks)
    if own_ranks not in (1, ranks):
        raise InputError(f"'draft_tensor_parallel_size' must be 1 or {ranks}; drop it")
    if own_ranks != ranks and method == "draft_model":
        raise UnsupportedError("a draft model on fewer ranks than its target is not modelled")
    if method in _PARALLEL:
        config.get("parallel_drafting")
    for key in sorted(config.fields.keys() - config.read - set(_HARMLESS.split())):
        if config.fields[key] not in (None, False):
            raise UnsupportedError(f"{key!r:.60} in {_FLAG} is not modelled")
