"""NVIDIA GPUs through ``torch.cuda``, and AMD GPUs as far as torch's ROCm build goes."""

from pathlib import Path

from kvbudget.torch_backend import TorchBackend

__all__ = ["backend"]

backend = TorchBackend(
    "kvbudget_cuda._device:CudaDevice",
    aliases=["rocm"],
    cards=Path(__file__).with_name("cards.toml"),
)
