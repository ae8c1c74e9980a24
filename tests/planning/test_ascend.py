"""Each release of vllm-ascend by its own rules.

Figures marked "engine" are from that release's unmodified start-up on a fake 910B.
"""

import pytest

from kvbudget import GiB, InputError, MiB
from kvbudget.planning import choose_engine, plan
from tests.planning.models import GEMMA3_27B, LLAMA_8B

OLD, NEW = "vllm-ascend-0.23", "vllm-ascend-0.35"
SEVEN = {"kv_cache_memory_bytes": 7_000_000_000}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384}
UNSPLIT = {"enable_prefix_caching": False, "enable_chunked_prefill": False, "max_model_len": 2048}


@pytest.fixture
def planned(model):
    def plan_on(name, engine, card="ascend-910b-64gb", **settings):
        return plan(model(name), card, engine=engine, **settings)

    return plan_on


def test_the_bare_name_and_a_card_mean_the_newest():
    assert choose_engine("vllm-ascend").name == choose_engine(None, "ascend-910c").name == NEW


@pytest.mark.parametrize(
    ("name", "engine", "settings", "blocks", "tokens"),
    [
        ("gemma3", OLD, SEVEN, 6675, 435_709),
        ("gemma3", NEW, SEVEN, 953, 62_206),
        (
            "llama4",
            NEW,
            {"kv_cache_memory_bytes": 9 * 10**9, "tensor_parallel_size": 2, "max_model_len": 30000},
            4291,
            246_137,
        ),
        ("deepseek-v2", NEW, SEVEN | UNSPLIT | {"block_size": 256}, 3390, 867_840),
        (
            "qwen3",
            OLD,
            SEVEN | {"hf_overrides": {"rope_parameters": YARN}, "max_model_len": 65000},
            1907,
            244_005,
        ),
    ],
)
def test_the_engines_blocks_and_tokens(planned, name, engine, settings, blocks, tokens):
    cache = planned(name, engine, **settings).cache
    assert (cache.num_blocks, cache.kv_tokens) == (blocks, tokens)


@pytest.mark.parametrize(
    ("name", "engine", "peak", "cache"),
    [("qwen3", OLD, 0.077, 55.488), ("qwen3", NEW, 0.367, 55.198), ("gpt-oss", NEW, 0.492, 24.599)],
)
def test_the_engines_peak_and_cache(planned, name, engine, peak, cache):
    memory = planned(name, engine, enforce_eager=True).memory
    assert memory.activations.low <= peak * GiB <= memory.activations.high
    assert memory.kv_cache.bytes / GiB == pytest.approx(cache, abs=0.15)


def test_weights_lie_in_expandable_segments(model):
    """Ordinary segments would round each layer's 135 MiB matrix up. The engine reports 27.51."""
    sizes = {"num_hidden_layers": 48, "hidden_size": 5120, "intermediate_size": 13824}
    folder = model("qwen2", num_attention_heads=40, num_key_value_heads=8, **sizes)
    weights = plan(folder, "ascend-910b-64gb", engine=NEW).memory.weights
    assert weights.bytes / GiB == pytest.approx(27.51, abs=0.01)


def test_a_310p_copies_the_embeddings_and_samples_without_triton(model):
    """The engine reports 16.91 GiB of weights, a peak of 1.39 and a cache of 10.69."""
    settings = {"dtype": "float16", "enforce_eager": True, "max_model_len": 8192}
    memory = plan(model(LLAMA_8B), "ascend-310p", engine=NEW, **settings).memory
    assert memory.weights.bytes / GiB == pytest.approx(16.91, abs=0.01)
    assert memory.activations.bytes / GiB == pytest.approx(1.39, abs=0.05)
    assert memory.kv_cache.bytes / GiB == pytest.approx(10.69, abs=0.05)


def test_several_groups_shrink_the_cache_but_not_what_the_card_holds(planned):
    """The engine refuses this, with 4.82 GiB against the 6.2 that a request needs."""
    settings = {"tensor_parallel_size": 2, "max_model_len": 131072, "enforce_eager": True}
    long = {"hf_overrides": {"max_position_embeddings": 131072}}
    old, new = (planned(GEMMA3_27B, each, **settings, **long) for each in (OLD, NEW))
    assert old.fits and not new.fits
    assert new.memory.kv_cache.bytes / GiB == pytest.approx(4.82, abs=0.05)
    assert new.memory.headroom.bytes == pytest.approx(old.memory.headroom.bytes, abs=GiB / 4)


@pytest.mark.parametrize("card", ["ascend-910b-32gb", "ascend-310p"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "llama"])
def test_a_pin_keeps_the_blocks(cli, model, name, card):
    command = "plan", model(name), "--device", card, "--max-model-len", 4096, "--json"
    first = cli(*command)
    if name == "gemma4" and card == "ascend-310p":
        assert "does not take heads of 512" in first.err
    else:
        assert cli(*command, *first.json["pin_args"]).json["cache"] == first.json["cache"]


def test_only_0_23_starts_without_the_null_block(planned):
    """The engines do so."""
    exact = {"max_model_len": 1024, "kv_cache_memory_bytes": 8 * 7 * 128 * 4096}
    old, new = (planned("llama", engine, **exact) for engine in (OLD, NEW))
    assert old.fits and not new.fits
    assert "wait for ever" in old.warnings[0]


def test_only_0_23_extends_the_context_by_yarn(planned):
    stretched = {"hf_overrides": {"rope_parameters": YARN}}
    lengths = [planned("qwen3", each, **stretched).settings["max_model_len"] for each in (OLD, NEW)]
    assert lengths == [65536, 32768]


@pytest.mark.parametrize(("engine", "stages", "batches"), [(OLD, 1, 2), (OLD, 3, 3), (NEW, 3, 4)])
def test_batches_in_flight(planned, engine, stages, batches):
    cache = planned("mistral", engine, pipeline_parallel_size=stages).cache
    assert cache.blocks_per_request == (4096 + batches * 2048) // 128 + 1


@pytest.mark.parametrize("engine", [OLD, NEW])
def test_a_310p_keeps_half_for_workspaces_whatever_bytes_are_given(planned, engine):
    found = planned("llama", engine, "ascend-310p")
    memory = found.memory
    left = memory.requested.bytes - memory.weights.bytes - memory.activations.bytes
    assert 2 * memory.kv_cache.bytes == pytest.approx(left, abs=GiB / 2)
    given = planned("llama", engine, "ascend-310p", **SEVEN)
    assert given.cache == found.cache and "ignores --kv-cache-memory-bytes" in given.warnings[0]


@pytest.mark.parametrize(
    ("name", "engine", "card", "settings", "cause"),
    [
        ("llama", NEW, "ascend-910c", UNSPLIT | {"block_size": 64}, "multiple of 128"),
        ("deepseek-v2", OLD, "ascend-310p", {}, "does not run on this card"),
        ("llama", NEW, "ascend-310p", {"pipeline_parallel_size": 2}, "only by --tensor"),
        ("llama", OLD, "ascend-910c", {"environment": {"ASCEND_LAUNCH_BLOCKING": "1"}}, "unset"),
    ],
)
def test_refusals(planned, name, engine, card, settings, cause):
    with pytest.raises(InputError, match=cause):
        planned(name, engine, card, **settings)


def test_larger_communication_buffers_come_out_of_the_cache(planned):
    def cache(ranks, **environment):
        found = planned("llama", NEW, tensor_parallel_size=ranks, environment=environment)
        return found.memory.kv_cache.bytes

    assert cache(2) - cache(2, HCCL_BUFFSIZE="1024") == 2 * (1024 - 200) * MiB
    assert cache(1) == cache(1, HCCL_BUFFSIZE="1024")
