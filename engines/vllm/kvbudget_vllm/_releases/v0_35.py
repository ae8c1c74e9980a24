"""vLLM 0.35, whose pipeline stages agree on a block size and drop spare embeddings."""

import attrs

from kvbudget_vllm._releases import v0_34

RELEASE = attrs.evolve(
    v0_34.RELEASE,
    name="vllm-0.35",
    checkpoints_delta_nets=lambda card: True,
    aligns_all_stages=True,
    spare_embeddings=frozenset({"cohere", "cohere2", "gemma2"}),
    spare_heads=frozenset(
        {"chatglm", "falcon", "gemma4_text", "gpt2", "granitemoe", "mixtral", "opt", "phimoe"}
    ),
)
