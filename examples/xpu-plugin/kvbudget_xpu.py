"""Intel GPUs through ``torch.xpu``: the whole of a backend for a torch device."""

from kvbudget.torch_backend import TorchBackend, TorchDevice


class XpuDevice(TorchDevice):
    device_type = "xpu"


backend = TorchBackend(XpuDevice)
