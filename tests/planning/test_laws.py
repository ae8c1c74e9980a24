import attrs
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from kvbudget import InputError, MiB, open_device
from kvbudget.planning import plan
from kvbudget_vllm._parallel import split_layers
from kvbudget_vllm._tensors import load
from tests.planning.models import CONFIGS

NAMES = [
    "llama",
    "gemma3",
    "gemma4",
    "llama4",
    "deepseek-v3",
    "qwen3-next",
    "nemotron-h",
    "mistral",
]
FLAGS = st.fixed_dictionaries(
    {"engine": st.sampled_from(["vllm-0.33", "vllm-0.35", "vllm-0.36"])},
    optional={
        "tensor_parallel_size": st.sampled_from([2, 4]),
        "pipeline_parallel_size": st.sampled_from([2, 3]),
        "max_model_len": st.integers(100, 32768),
        "max_num_batched_tokens": st.sampled_from([1024, 16384]),
        "kv_cache_dtype": st.just("fp8"),
        "enforce_eager": st.just(True),
        "enable_prefix_caching": st.just(False),
        "gpu_memory_utilization": st.floats(0.3, 1),
    },
)
CARDS = st.integers(1024, 16384).map(lambda size: f"{size}MiB")
CACHES = st.integers(MiB, 8192 * MiB)


@pytest.fixture(scope="module")
def folders(model):
    return {name: model(name) for name in NAMES}


def as_flags(chosen):
    for name, value in chosen.items():
        yield from (
            [f"--{'' if value else 'no-'}{name}"]
            if isinstance(value, bool)
            else [f"--{name}", value]
        )


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(NAMES), CARDS, FLAGS, st.none() | CACHES, st.booleans())
def test_every_advised_change_fits_and_a_pin_keeps_the_blocks(
    folders, cli, name, card, flags, cache, chunked
):
    if cache:
        flags |= {"kv_cache_memory_bytes": cache}
    if not chunked and "max_num_batched_tokens" not in flags:
        flags |= {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    command = ["plan", folders[name], "--device", card, "--json", *as_flags(flags)]
    first = cli(*command)
    assert first.code == (0 if first.json["fits"] else 1)
    for advice in first.json["advice"]:
        assert cli(*command, *advice["args"]).code == 0
    if first.json["fits"]:
        pinned = cli(*command, *first.json["pin_args"])
        assert pinned.code == 0
        assert pinned.json["cache"] == first.json["cache"]
    else:
        assert first.json["shortfall_bytes"] > 0


@settings(max_examples=60)
@given(st.sampled_from(NAMES), FLAGS, st.integers(MiB, 1024 * MiB))
def test_the_largest_model_len_fits_and_one_token_more_does_not(folders, name, flags, cache):
    def planned(**changes):
        fixed = {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.9, "max_num_seqs": 1}
        return plan(folders[name], "h200", advice=False, **flags | fixed | changes)

    longest = planned().cache.largest_model_len
    assume(longest >= 16)
    assert planned(max_model_len=longest).fits
    assert planned(max_model_len=-1).settings["max_model_len"] == longest
    if longest < CONFIGS[name]["max_position_embeddings"]:
        assert not planned(max_model_len=longest + 1).fits
    else:
        with pytest.raises(InputError, match="above the model's limit"):
            planned(max_model_len=longest + 1)


@settings(max_examples=25)
@given(st.sampled_from(NAMES), FLAGS, st.integers(0, 512), st.booleans())
def test_the_same_holds_where_the_context_changes_the_profile_run(
    folders, name, flags, spare, chunked
):
    flags = flags | {"gpu_memory_utilization": 0.9, "enable_chunked_prefill": chunked}
    flags |= {"max_num_seqs": 1, "enable_prefix_caching": False}
    flags.pop("max_num_batched_tokens", None)
    roomy = plan(folders[name], "64GiB", advice=False, **flags).memory
    card = str(int((roomy.requested.bytes - roomy.kv_cache.bytes + spare * MiB) / 0.9))

    def planned(**changes):
        return plan(folders[name], card, advice=False, **flags | changes)

    first = planned()
    longest = first.cache.largest_model_len
    assume("utilization" not in str(first.problem))  # The card is too full, whatever the context.
    assume(0 < longest < CONFIGS[name]["max_position_embeddings"])
    assert planned(max_model_len=longest).fits
    assert not planned(max_model_len=longest + 1).fits


def test_a_warm_up_that_lacks_room_is_advised_a_lower_utilization(folders):
    """Pipeline stages make two communicators after the cache has been sized."""
    flags = {"engine": "vllm-0.33", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    found = plan(folders["llama"], "12GiB", gpu_memory_utilization=0.94, **flags)
    assert "once the cache has its size" in found.problem
    ((name, share),) = (advice.args for advice in found.advice)
    assert name == "--gpu-memory-utilization" and float(share) < 0.94
    assert plan(folders["llama"], "12GiB", gpu_memory_utilization=float(share), **flags).fits


@settings(max_examples=60)
@given(st.sampled_from(NAMES), FLAGS, st.integers(2048, 65536), st.integers(0, 4096))
def test_more_memory_never_gives_fewer_blocks(folders, name, flags, size, extra):
    """Below 70 GiB: a larger card than that also gets larger batches by default."""
    small, large = (
        plan(folders[name], f"{each}MiB", advice=False, **flags) for each in (size, size + extra)
    )
    assert small.cache.num_blocks <= large.cache.num_blocks
    assert small.cache.largest_model_len <= large.cache.largest_model_len


@settings(max_examples=60)
@given(st.sampled_from(NAMES), CARDS, FLAGS)
def test_the_parts_add_up_and_the_blocks_lie_within_the_cache(folders, name, card, flags):
    found = plan(folders[name], card, advice=False, **flags)
    total, requested, context, *inside, headroom = attrs.astuple(found.memory, recurse=False)
    used = sum(figure.bytes for figure in inside)
    assert context.bytes + used + headroom.bytes == total.bytes
    if headroom.bytes >= 0:  # Otherwise the parts include what the warm-up takes after sizing.
        assert used == requested.bytes if found.engine == "vllm-0.33" else used <= requested.bytes
    assert all(each.low <= each.bytes <= each.high for each in (context, *inside, headroom))
    cheapest = min(stage.block_bytes for stage in found.stages)
    assert found.cache.num_blocks * cheapest <= max(0, found.memory.kv_cache.bytes)
    assert found.cache.resident_requests >= found.fits


@given(
    st.lists(st.integers(1, 300 * MiB) | st.integers(1, 40).map(MiB.__mul__), max_size=5),
    st.integers(1, 30),
    st.sampled_from(["cuda", "ascend"]),
)
def test_loading_copies_together_takes_what_loading_each_does(sizes, copies, allocator):
    together, singly = (open_device(f"fake:1024GiB,allocator={allocator}") for _ in range(2))
    load(together, sizes * copies)
    for size in sizes * copies:
        singly.allocate(size)
    padding = 2 * MiB * (allocator == "ascend")  # Its 32 extra bytes take one more segment step.
    assert 0 <= together.reserved() - singly.reserved() <= padding
    assert 0 <= together.allocated() - singly.allocated() <= padding


@given(st.integers(1, 200), st.integers(1, 16))
def test_stages_share_all_layers_evenly_and_the_last_gets_no_extra(layers, stages):
    counts = split_layers(layers, stages)
    assert (sum(counts), len(counts)) == (layers, stages)
    assert counts[-1] == min(counts) >= max(counts) - 1
