"""Huawei Ascend NPUs through ``torch_npu``."""

from pathlib import Path

from kvbudget.torch_backend import TorchBackend
from kvbudget_ascend._device import AscendDevice

__all__ = ["backend"]

backend = TorchBackend(AscendDevice, aliases=["npu"], cards=Path(__file__).with_name("cards.toml"))
