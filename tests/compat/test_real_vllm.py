"""The drop-in beside the installed vLLM's own code, 0.35 or 0.36, on the emulated fake."""

import dataclasses
import inspect
import random
import socket
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import kvbudget
from kvbudget import GiB, MiB
from kvbudget.compat import vllm as ours
from kvbudget_fake import FakeDevice, emulate

pytestmark = pytest.mark.vllm

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture(scope="module")
def theirs():
    """vLLM's module, on a platform that stands for a fork's."""
    import torch
    import vllm.platforms
    from vllm.platforms.interface import Platform, PlatformEnum

    class ForkPlatform(Platform):
        _enum = PlatformEnum.OOT
        device_name, device_type = "cuda", "cpu"
        current_device = staticmethod(lambda: "cuda:0")
        get_device_name = staticmethod(lambda device_id=0: "fake")
        get_device_total_memory = staticmethod(lambda device_id=0: 80 * GiB)
        get_current_memory_usage = staticmethod(lambda device: torch.cuda.memory_allocated(device))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vllm.platforms, "_current_platform", ForkPlatform())
        from vllm.utils import mem_utils

        patch.setattr(mem_utils, "current_platform", vllm.platforms.current_platform)
        yield mem_utils


def test_every_name_is_there_with_the_same_parameters(theirs):
    def parameters(function):
        return [(each.name, each.kind, repr(each.default)) for each in function.parameters.values()]

    defined = {
        name: value
        for name, value in vars(theirs).items()
        if getattr(value, "__module__", None) == theirs.__name__ and not name.startswith("_")
    }
    assert len(defined) == 10 + hasattr(theirs, "PeakTracker")
    for name, value in defined.items():
        mine = getattr(ours, name)
        assert parameters(inspect.signature(mine)) == parameters(inspect.signature(value)), name
        members = (each for each in vars(value) if inspect.isclass(value) and each[0] != "_")
        assert [each for each in members if not hasattr(mine, each)] == [], name
    for name in ("KiB_bytes", "MiB_bytes", "GiB_bytes"):
        assert getattr(ours, name) == getattr(theirs, name)


def figures(module, seed):
    import torch

    rng = random.Random(seed)

    def tensors(count):
        sizes = (int(2 ** rng.uniform(0, 30)) for _ in range(count))
        return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]

    card = FakeDevice(total_bytes=80 * GiB, context_bytes=500 * MiB)
    card.neighbour().malloc(rng.randrange(8 * GiB))
    with emulate(card):
        kept = tensors(3)
        baseline = module.MemorySnapshot()
        with module.DeviceMemoryProfiler(baseline.device_) as loading:
            kept += tensors(20)
        card.malloc(rng.randrange(GiB))
        with module.memory_profiling(baseline, loading.consumed_memory) as result:
            kept += tensors(20)[::7]
            card.malloc(rng.randrange(GiB))
        result.profile_time = 0
        snapshots = [baseline, result.before_profile, result.after_profile]
        snapshots.append(result.after_profile - baseline)
        for each in snapshots:
            each.timestamp = 0
        texts = [repr(each) for each in (result, *snapshots)]
        fields = [dataclasses.asdict(each) for each in (result, *snapshots)]
        return fields, texts, [each.device_ for each in snapshots], module.device_memory_info()


@pytest.mark.parametrize("seed", range(10))
def test_the_same_allocations_give_the_same_figures_and_text(theirs, seed):
    assert figures(ours, seed) == figures(theirs, seed)


@pytest.fixture
def compiling(theirs):
    """vLLM's own monitor around a compile."""
    if not hasattr(theirs, "PeakTracker"):
        pytest.skip("this vLLM charges the compile peak")
    from vllm.compilation.monitor import monitor_torch_compile

    config = MagicMock(compile_debug_dump_path=lambda: None)
    return lambda **options: monitor_torch_compile(config, **options)


def cold_start(compiling, seed):
    """Spikes, some of them inside compiles that are or are not discarded."""
    import torch

    rng = random.Random(seed)
    for _ in range(6):
        with rng.choice([nullcontext, compiling, lambda: compiling(discard_peak=False)])():
            torch.empty(rng.randrange(5, 4000) * 2 * MiB, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("seed", range(8))
def test_vllms_compile_monitor_reaches_the_drop_in(theirs, compiling, seed):
    def non_kv_bytes(module):
        with emulate(FakeDevice(80 * GiB)), module.memory_profiling(module.MemorySnapshot()) as got:
            cold_start(compiling, seed)
        return got.non_kv_cache_memory, got.torch_peak_increase, got.after_profile.torch_peak

    def tracked(module):
        with emulate(FakeDevice(80 * GiB)):
            token = module.active_peak_tracker.set(tracker := module.PeakTracker("cuda:0"))
            cold_start(compiling, seed)
            module.active_peak_tracker.reset(token)
            return tracker.peak(), tracker.take_excluded_floor(), tracker.peak(), tracker.device

    assert tracked(ours) == tracked(theirs)
    assert non_kv_bytes(ours) == (expected := non_kv_bytes(theirs))
    with emulate(FakeDevice(80 * GiB)):
        available = ours.determine_available_memory(
            ours.MemorySnapshot(), lambda: cold_start(compiling, seed), gpu_memory_utilization=0.5
        )
    assert available == 40 * GiB - expected[0]


@pytest.mark.parametrize("seed", range(5))
def test_our_request_is_vllms(theirs, seed):
    from vllm.config import CacheConfig
    from vllm.v1.worker.utils import request_memory

    rng = random.Random(seed)
    total, utilization = rng.randrange(200 * GiB), rng.uniform(0.1, 1)
    baseline = ours.MemorySnapshot(device=FakeDevice(total_bytes=total))
    requested = request_memory(baseline, CacheConfig(gpu_memory_utilization=utilization))
    assert requested == kvbudget.rules.requested(total, utilization)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gpu_memory_utilization": 0.5}, 40 * GiB - 3 * GiB - 256 * MiB),
        ({"kv_cache_memory_bytes": 5 * GiB}, 5 * GiB),
    ],
)
def test_vllm_loads_the_guides_worker_and_gets_its_budget(
    theirs, settings, expected, monkeypatch, tmp_path, request
):
    import torch.distributed as dist
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheTensor

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("KVBUDGET_LOCK_DIR", str(tmp_path))
    # A child process would not have the fork's platform.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect_model: inspect_model())
    config = EngineArgs(
        model=str(EXAMPLES / "models" / "qwen3-8b"),
        worker_cls="vllm_worker.Worker",
        skip_tokenizer_init=True,
        enforce_eager=True,
        **settings,
    ).create_engine_config()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    with kvbudget.use_device(FakeDevice(total_bytes=80 * GiB), names=["fake:0"]) as card:
        executor = UniProcExecutor(config)
        request.addfinalizer(dist.destroy_process_group)
        assert executor.determine_available_memory() == [expected]
        with pytest.raises(kvbudget.LockTimeoutError):
            kvbudget.startup_lock(card, timeout=0).__enter__()
        tensor = KVCacheTensor(size=expected, layers=[], layer_stride=0, block_stride=0)
        executor.driver_worker.initialize_from_config([KVCacheConfig(1, [tensor], [])])
        with kvbudget.startup_lock(card, timeout=0):
            assert card.allocated() == 2 * GiB + expected
