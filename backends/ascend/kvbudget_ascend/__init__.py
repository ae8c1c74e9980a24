"""Huawei Ascend NPUs through ``torch_npu``."""

from pathlib import Path

from kvbudget.torch_backend import TorchBackend

__all__ = ["backend"]

backend = TorchBackend(
    "kvbudget_ascend._device:AscendDevice",
    aliases=["npu"],
    cards=Path(__file__).with_name("cards.toml"),
)
