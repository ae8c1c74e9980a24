"""What one rank loads and runs as it starts, in the terms in which that is played."""

from kvbudget import MiB
from kvbudget.models import (
    Shard,
    Split,
    Weights,
    ceil_div,
    shards,
    vocab_rows,
)
from kvbudget.planning import Request
from kvbudget_vllm import _loading, _scratch
from kvbudget_vllm._features import Features
from kvbudget_vllm._graphs import compiling_is_charged
from kvbudget_vllm._hardware import blas_workspace_bytes
from kvbudget_vllm._quirks import quirks, residual_streams
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._startup import Encoding, Work
from kvbudget_vllm._tensors import Logits

_PROMPT_LOGPROB_ROWS = 1024
_INPUT_BYTES = 16 * MiB


def _sorts_of_shard(weights: Weights, split: Split, layers: range) -> tuple[Shard, ...]:
    """Like parts reuse one another's blocks, so one of each sort gives the same peak as all."""
    shares = shards(weights.model, split)
    distinct = dict.fromkeys(weights.model.layers[layers.start : layers.stop])
    return tuple(dict.fromkeys(shares[part] for layer in distinct for part in layer))


def _unfused(shard: Shard) -> Shard:
    """Transformers' attention rotates its queries and keys in several copies."""
    copies = shard.temporaries[-1:] * 3 if shard.caches else ()
    return shard._replace(temporaries=shard.temporaries + copies)


def describe_work(
    request: Request,
    release: Release,
    settings: Settings,
    features: Features,
    layers: range,
    tensors: tuple[int, ...],
) -> Work:
    model, split, batch = features.model, features.parallel.split, features.batch
    length, element_bytes = features.context.length, features.dtypes.element_bytes
    first, last = layers.start == 0, layers.stop == len(model.layers)
    compiles, warms_up = features.compilation.compiles, features.sizing.extensible
    sorts = request.reuse(_sorts_of_shard, features.weights, split, layers)
    if not (features.built.native or compiles):
        sorts = tuple(map(_unfused, sorts))
    rows = vocab_rows(model, split)
    logits = Logits(batch.sequences, rows * split.ranks, split.ranks, element_bytes)
    prompt_rows = min(_PROMPT_LOGPROB_ROWS, batch.tokens, length)
    prompt_logits = logits._replace(
        rows=max(prompt_rows, batch.sequences * release.spreads_prompts)
    )
    encoding = None
    if model.tower and first and not settings.skip_mm_profiling:
        tokens = max(batch.tokens, min(model.tower.item_tokens, length))
        encoding = Encoding(model.tower, tokens, split.tower_ranks)
    expands = any(shard.context_width for shard in sorts)
    expands &= quirks(model).profiles_context and request.card.platform != "ascend"
    charged = compiles and first
    charged = charged and compiling_is_charged(features.variables, release, cold=request.cold)
    token_counts = 4 * batch.sequences * model.vocab * (last and release.charges_token_counts)
    # That runner also has a bit for each of those counts, its inputs, and cuBLAS's workspace.
    inputs = token_counts // 32 + _INPUT_BYTES + blas_workspace_bytes(request.card)
    scratch = _scratch.scratch(features, spreads_prompts=release.spreads_prompts)
    copies = [*_loading.latent_copies(features, layers)] if release.copies_latent_weights else []
    table_bytes = rows * model.embedding_width * element_bytes
    if release.copies_embeddings and not features.weights.quantization:
        copies += [table_bytes] * (first + last)
    block = model.config.optional_size("attn_res_block_size")  # Each one's output is kept.
    work = Work(
        allocator=request.card.allocator,
        tensors=(*_loading.allocations(features, layers, tensors), *copies),
        buffer_bytes=token_counts + inputs * release.charges_token_counts,
        shards=tuple(map(features.experts.running, sorts)),
        hidden=model.hidden,
        element_bytes=element_bytes,
        tokens=batch.tokens,
        context_tokens=_scratch.context_tokens(features) if expands else 0,
        encoding=encoding,
        sampler=release.card_sampler(request.card, features.variables) or release.sampler,
        logits=logits if last else None,
        prompt_logits=prompt_logits if last and warms_up else None,
        compiles=compiles,
        warms_up=warms_up,
        compiled_embedding_bytes=table_bytes if charged else 0,
        expert_batches=split.expert_replicas,
        streams=residual_streams(model),
        kept_states=ceil_div(layers.stop, block) if block else 0,
        short_prompts=length < batch.tokens,
        expandable_segments=request.card.platform == "ascend",  # vllm-ascend turns them on.
        scratch=scratch,
    )
    if features.speculation and last:
        from kvbudget_vllm._speculation.memory import speculating

        return speculating(work, features.speculation, features)
    return work
