"""torch's allocator settings. tests/backends holds the rules against the vendors' allocators."""

import pytest

from kvbudget import GiB, InputError, MiB, open_device
from kvbudget_fake import emulate

torch = pytest.importorskip("torch")


def reserved_for(mebibytes, device="cuda"):
    held = torch.empty(mebibytes * MiB, dtype=torch.uint8, device=device)
    return getattr(torch, held.device.type).memory_reserved() // MiB


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("text", "reserved"),
    [
        ("", 1030),
        (" expandable_segments : True , pinned_num_register_threads:8,", 1040),
        ("roundup_power2_divisions:[256:1,>:4]", 1280),
        ("expandable_segments:True,large_segment_size_mb:100", 1100),
    ],
)
def test_the_environment_is_obeyed(monkeypatch, name, text, reserved):
    monkeypatch.setenv(name, text)
    assert open_device("fake:4GiB").memory_limits().page_bytes == 2 * MiB  # Only torch reads it.
    with emulate(open_device("fake:4GiB")):
        assert reserved_for(1030) == reserved


def test_a_variable_counts_until_torch_first_uses_the_card(monkeypatch):
    with emulate(open_device("fake:4GiB")):
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        assert reserved_for(1030) == 1040


def test_each_vendor_reads_its_own_variable(monkeypatch):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    with emulate(open_device("fake:4GiB")):
        assert reserved_for(1024) == 1024
    with emulate(open_device("fake:4GiB,allocator=ascend")):
        assert reserved_for(1024, "npu") == 1040


def test_a_fraction_in_the_environment_is_a_limit(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.5")
    with emulate(open_device("fake:64GiB")) as fake:
        assert fake.memory_limits().most_reserved_bytes == 32 * GiB
        assert torch.cuda.get_per_process_memory_fraction() == 0.5
        with pytest.raises(torch.OutOfMemoryError, match=r"32\.00 GiB allowed"):
            reserved_for(33 * 1024)


def test_a_split_limit_can_be_set_for_a_while(fake):
    assert reserved_for(100) == 100
    before = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:20")
    assert reserved_for(30) == 130
    torch._C._accelerator_setAllocatorSettings(before)
    assert reserved_for(60) == 130


@pytest.mark.parametrize(
    "text",
    [
        *("colour:blue", "max_split_size_mb:19", "max_split_size_mb", "max_split_size_mb=64"),
        *("expandable_segments:true", "garbage_collection_threshold:1", "backend:x"),
        *("roundup_power2_divisions:3", "per_process_memory_fraction:1.5", "page_size:1g"),
    ],
)
def test_what_torch_refuses_is_refused(monkeypatch, text):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", text)
    with pytest.raises(InputError, match="PYTORCH_ALLOC_CONF"), emulate(open_device("fake:1GiB")):
        pass


def test_the_drivers_own_pool_is_labelled_an_estimate(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    with pytest.warns(RuntimeWarning, match="estimated"), emulate(open_device("fake:1GiB")):
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def test_without_caching_memory_goes_straight_back(monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    with emulate(open_device("fake:4GiB")):
        held = torch.empty(GiB, dtype=torch.uint8, device="cuda")
        assert (torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()) == (3 * GiB, 0)
        del held
        assert torch.cuda.mem_get_info()[0] == 4 * GiB
