"""What every release of vllm-ascend changes in the vLLM that it is plugged into."""

from typing import Any

import attrs

from kvbudget import Budget, UnsupportedError
from kvbudget.models import CompressedAttention, DeltaAttention, GatedDeltaNet, Indexer, Mamba2
from kvbudget_vllm import _quantization, _rules
from kvbudget_vllm._attention.backend import ANY, Backends, Blocks, Layer, only_backend
from kvbudget_vllm._batch import smallest_defaults
from kvbudget_vllm._options import Options
from kvbudget_vllm._release import Release

METHODS = {
    "ascend": _quantization.Method(["ascend"]),
    "compressed-tensors": _quantization.Method(["compressed-tensors"]),
    "fp8": _quantization.Method(["fp8"]),
}
UNMODELLED: dict[type, str] = {
    CompressedAttention: "a compressed cache",
    DeltaAttention: "Kimi delta attention",
    Mamba2: "Mamba-2 layers",
}


def _equal_values(layer: Layer) -> str | None:
    return "needs values as wide as keys" if layer.value_size != layer.head_size else None


_ATTENTION = ANY._replace(name="ascend", blocks=lambda layer: Blocks((128,), exact=True))
_LATENT = _ATTENTION._replace(name="ascend_mla", latent=True)
_SPARSE = _LATENT._replace(name="ascend_sfa", sparse=True)
_ON_310P = only_backend(
    _ATTENTION._replace(head_sizes=range(257), limits=[_equal_values]),
    _LATENT._replace(majors=()),
)


def _order(layer: Layer) -> list[str]:
    if layer.sparse and not layer.latent:
        raise UnsupportedError("sparse attention by blocks is not modelled for vllm-ascend")
    return [(_SPARSE if layer.sparse else _LATENT if layer.latent else _ATTENTION).name]


def variables(of_vllm: Options) -> Options:
    return of_vllm.revised(
        harmless="""ASCEND_HOME_PATH COMPILE_CUSTOM_KERNELS CXX_COMPILER C_COMPILER HCCL_SO_PATH
            SOC_VERSION VLLM_ASCEND_ENABLE_BATCH_MEMCPY VLLM_VERSION""",
        features={
            "communicators": "HCCL_BUFFSIZE",
            "sequence parallelism": "VLLM_ASCEND_ENABLE_FLASHCOMM1=0",
        },
    )


def halved(budget: Budget) -> Budget:
    """The 310P's operators take their workspaces from the other half."""
    available = budget.available_bytes
    return attrs.evolve(budget, reserves={"workspace": max(0, available - available // 2)})


def plugged_into(vllm: Release, **changes: Any) -> Release:
    """``changes`` are what is particular to one release of the plugin."""
    usual: dict[str, Any] = {
        "platforms": ("ascend",),
        "by_card": {},
        "quantizations": METHODS,
        "batch_defaults": smallest_defaults,  # The platform declines to report its total memory.
        "charges_token_counts": False,
        "compiles": False,
        "rule": _rules.additive,
        "extensible": False,
        "reserves_graphs": False,
        "backends": Backends({}, _order).with_rows(_ATTENTION, _LATENT, _SPARSE),
        "block_size": 128,
        "block_size_is_forced": True,
        "quantized_cache": False,
        "checkpoints_delta_nets": lambda card, part: False,
        "unmodelled_parts": UNMODELLED,
    }
    release = attrs.evolve(vllm, **usual | changes)
    unmodelled = UNMODELLED | {
        GatedDeltaNet: "gated delta nets on the 310P",
        Indexer: "sparse attention on the 310P",
    }
    return release.vary(
        "310p",
        backends=_ON_310P,
        copies_embeddings=True,
        reads_cache_bytes=False,
        unmodelled_parts=unmodelled,
    )
