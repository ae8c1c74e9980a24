"""Cards by the names that drivers, Kubernetes and kvbudget itself print."""

import pytest

from kvbudget import DeviceInfo, GiB, InputError, open_device
from kvbudget.cards import find_card, list_cards, read_cards
from kvbudget.planning import plan
from kvbudget_fake import FakeDevice
from tests.planning.models import QWEN3_8B

NAMES = {
    "h100-80gb": ["H100", "NVIDIA-H100-80GB-HBM3", "h100 sxm5 80G", "nvidia-h100-mega-80gb"],
    "h100-pcie": ["NVIDIA-H100-PCIe", "H100 PCIe 80GB"],
    "h200": ["nvidia-h200-141gb", "NVIDIA H200 NVL"],
    "h20": ["NVIDIA H20", "H20 96GB"],
    "a100-80gb": ["NVIDIA A100 80GB PCIe", "A100-80G", "nvidia-a100-80gb"],
    "a100-40gb": ["NVIDIA-A100-PCIE-40GB", "nvidia-tesla-a100"],
    "a10": ["NVIDIA A10"],
    "a10g": ["nvidia.com/gpu.product=NVIDIA-A10G"],
    "t4": ["nvidia-tesla-t4", "Tesla-T4-SHARED"],
    "l4": ["cloud.google.com/gke-accelerator: nvidia-l4", "L4 24GB"],
    "v100-32gb": ["Tesla V100-PCIE-32GB"],
    "rtx-4090": ["NVIDIA-GeForce-RTX-4090", "4090"],
    "rtx-pro-6000": ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"],
    "mi300x": ["AMD_Instinct_MI300X_OAM", "AMD Instinct MI300X VF"],
    "ascend-910b-32gb": ["Ascend910B4", "910B4"],
    "ascend-910b-64gb": ["Ascend910B4-1", "910B3"],
}


@pytest.mark.parametrize("key", NAMES)
def test_other_names(key):
    for name in NAMES[key]:
        assert find_card(name).key == key, name
        assert open_device(f"fake:{name}").describe().name == find_card(key).name


def test_every_name_of_a_card_finds_it_alone():
    for card in list_cards():
        for name in filter(None, (card.key, card.name, card.driver_name, *card.aliases)):
            assert find_card(name) == card, name
            assert open_device(f"fake:{name}").describe() == card.info, name


@pytest.mark.parametrize(
    "name",
    [
        *("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 3090 Ti", "NVIDIA L40", "RTX 4090 48GB"),
        *("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "NVIDIA A10-8Q", "NVIDIA GH200 144G HBM3e", "MI300A"),
    ],
)
def test_a_relative_with_other_memory_is_not_taken_for_the_card(name):
    with pytest.raises(InputError, match="unknown card"):
        plan(QWEN3_8B, name)


def test_a_device_outside_the_catalogue_has_its_generations_kernels():
    info = DeviceInfo(name="Quadro RTX 8000", platform="cuda", compute_capability=(7, 5))
    assert plan(QWEN3_8B, FakeDevice(48 * GiB, info=info)).settings["dtype"] == "float16"


def test_a_card_inherits_all_but_its_names(tmp_path):
    path = tmp_path / "cards.toml"
    path.write_text(
        '[a]\nplatform = "p"\nname = "First"\ntotal_bytes = "1GiB"\n'
        'overheads = { library_bytes = "1KiB" }\n'
        '[b]\nlike = "a"\noverheads = { host_bytes = 5 }\n'
    )
    _, second = read_cards(path)
    assert (second.name, second.total_bytes) == ("b", GiB)
    assert (second.overheads.library_bytes, second.overheads.host_bytes) == (1024, 5)
    path.write_text('[a]\nplatform = "p"\ntotal = 1\n')
    with pytest.raises(InputError, match="total"):
        read_cards(path)
