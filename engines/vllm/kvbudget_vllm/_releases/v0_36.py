"""vLLM 0.36, which leaves the peak of compiling out of its profile."""

import attrs

from kvbudget import GiB
from kvbudget.cards import Card
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._releases import v0_35
from kvbudget_vllm._tensors import Sampler, sorting_sampler
from kvbudget_vllm._variables import Variables

_FLAGS = v0_35.RELEASE.flags.revised(
    harmless="""all2all-timeout-seconds enable-prefill-hold/0 enable-prompt-token-ids/0
        endpoint-plugin-stop-timeout mm-encoder-fp8-scale-save-every-wrap/0 prefill-hold-max-wait
        prefill-hold-ttft-weight release-weight-page-cache/0""",
    features={
        "other weights": "model-share-config",
    },
)
_VARIABLES = v0_35.RELEASE.variables.revised(
    harmless="""AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_CONNECTION_STRING
        AZURE_STORAGE_ENDPOINT_SUFFIX AZURE_STORAGE_SAS_TOKEN VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME
        VLLM_ROCM_VIT_FP8_PAD_HEAD_DIM""",
    features={
        "models that are not modelled": """VLLM_DSV41_EXPERT_COUNTS~ VLLM_KIMI_K3_HYBRID_EP_MOE~
            VLLM_KIMI_K3_LOW_LATENCY_DECODE~""",
    },
    drops="VLLM_LOOPBACK_IP",
)


def _card_sampler(card: Card, variables: Variables) -> Sampler | None:
    """Its Triton kernel for top-k and top-p no longer serves Turing or Radeon cards."""
    sorts = cuda_major(card) == 7 or (card.architecture or "").startswith(("gfx11", "gfx120"))
    return sorting_sampler if sorts else v0_35.RELEASE.card_sampler(card, variables)


RELEASE = attrs.evolve(
    v0_35.RELEASE,
    name="vllm-0.36",
    flags=_FLAGS,
    variables=_VARIABLES,
    image_prefix_by_layer=True,
    card_sampler=_card_sampler,
    charges_compile_peak=False,
    reserves_filter_buffers=True,
    spreads_prompts=True,
    holds_dealt_states=True,
).vary("rocm", margin_floor_bytes=2 * GiB)
