"""What a plan says beside its figures."""

import shlex
from collections.abc import Iterator

from kvbudget import format_size
from kvbudget.planning import Request
from kvbudget.planning.toolkit import as_args, flag
from kvbudget_sglang._fraction import AITER_LONGEST_UNSCALED, AITER_SCALE
from kvbudget_sglang._planner import Outcome
from kvbudget_sglang._releases import RELEASES
from kvbudget_sglang._settings import Settings


def notes(request: Request, outcome: Outcome) -> Iterator[str]:
    deployment, pools = outcome.deployment, outcome.pools
    settings, release = deployment.settings, deployment.release
    if settings.mem_fraction_static is None:
        fraction = f"{deployment.fraction:.4g}"
        yield f"The static fraction, {fraction}, is the default of SGLang {release.version}."
        if release is not RELEASES[0]:
            yield "Earlier releases chose other fractions; give yours with --mem-fraction-static."
        if request.card.board_bytes is None and not deployment.hardware.amd:
            yield "It goes by nvidia-smi's total, which is not known for this card."
    if deployment.scaled_for_aiter:
        yield (
            f"The aiter backend multiplies the fraction by {AITER_SCALE}, even a given one, for a "
            f"context above {AITER_LONGEST_UNSCALED:,}."
        )
    if (groups := settings.attn_dp_size) > 1:
        yield f"The pool is one of {groups}: each attention group has its own."
    if pools.window_tokens:
        yield f"Windowed layers have a pool of their own, of {pools.window_tokens:,} tokens."
    if pools.slots:
        yield (
            f"The cache includes {pools.slots:,} slots of recurrent state, and SGLang runs "
            f"{pools.requests:,} requests at most."
        )
    if borrowed := outcome.weights.borrowed_bytes:
        yield f"The weights include {format_size(borrowed)} that the draft frees after sizing."
    if deployment.hardware.amd and "SGLANG_USE_AITER" not in request.environment:
        yield "AITER is taken to be on, as in SGLang's images; if not, set SGLANG_USE_AITER=0."


def warnings(given: Settings, outcome: Outcome) -> Iterator[str]:
    loaded, generation = outcome.deployment.loaded, outcome.deployment.hardware.generation
    if 0 < generation < 9 and (loaded.sparse or loaded.compressed):
        yield "This is memory alone: sparse attention's usual kernels need Hopper or later."
    plan, deployment = outcome.plan, outcome.deployment
    yield from deployment.loaded.files.warnings
    if mismatch := outcome.weights.mismatch:
        yield f"Weights are counted from the config: {mismatch}."
    for name, meaning in given.renamed().items() if deployment.release is RELEASES[0] else ():
        today = shlex.join(
            as_args({key: each for key, each in meaning.items() if key != "dp_size"})
        )
        fix = f"write {today}" if today else "drop it"
        yield f"SGLang 1.0 no longer takes {flag(name)}; {fix}."
    if given.kv_cache_dtype == "fp8":
        yield "SGLang's name for an fp8 cache is fp8_e4m3."
    if plan.fits and plan.cache.kv_tokens < deployment.context:
        yield (
            f"The pool holds {plan.cache.kv_tokens:,} tokens, fewer than the context of "
            f"{deployment.context:,}. SGLang starts, and refuses or cuts longer requests."
        )
    if plan.fits and plan.memory.headroom.bytes < 0:
        yield "What the pools leave free is probably too little for graphs and a full batch."
