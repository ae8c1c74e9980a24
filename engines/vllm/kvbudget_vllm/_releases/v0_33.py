"""vLLM 0.33, which sizes its cache once, from a profile run."""

from kvbudget.cards import Card
from kvbudget_vllm import _rules
from kvbudget_vllm._batch import defaults_by_memory
from kvbudget_vllm._flags import FLAGS
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._release import Release
from kvbudget_vllm._tensors import widening_sampler


def _has_flashinfer_prefill(card: Card) -> bool:
    return cuda_major(card) in (9, 10, 12)


RELEASE = Release(
    name="vllm-0.33",
    title="vLLM",
    platforms=("cuda", "rocm"),
    flags=FLAGS,
    utilization=0.92,
    rule=_rules.after_profile,
    batch_defaults=defaults_by_memory,
    sampler=widening_sampler,
    block_size=16,
    checkpoints_delta_nets=_has_flashinfer_prefill,
    aligns_all_stages=False,
    spare_embeddings=frozenset({"cohere", "cohere2", "gemma2", "qwen3_5_moe_text", "qwen3_5_text"}),
    spare_heads=frozenset(
        {
            *("chatglm", "falcon", "gemma", "gemma3_text", "gemma4_text", "gpt2", "gpt_oss"),
            *("granitemoe", "granitemoehybrid", "mixtral", "nemotron_h", "olmoe", "opt", "phimoe"),
            *("qwen2_moe", "qwen3_moe", "qwen3_next"),
        }
    ),
)
