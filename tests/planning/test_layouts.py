"""The layout search, held to planning every layout of its space one by one."""

import argparse
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbudget import InputError, UnsupportedError
from kvbudget.planning import choose_engine, find_layouts, plan
from tests.planning.models import CONFIGS, FP8, GEMMA3_27B, LLAMA_8B, QWEN3_8B, QWEN3_32B

MODELS = {
    "dense": LLAMA_8B,
    "windowed": GEMMA3_27B,
    "routed": CONFIGS["qwen3-moe"] | {"num_hidden_layers": 24},
    "latent": CONFIGS["deepseek-v3"] | {"num_hidden_layers": 8},
    "recurrent": CONFIGS["qwen3-next"] | {"num_hidden_layers": 24},
}


def held(folder, card, **chosen):
    """The requests that one cache holds and runs."""
    try:
        found = plan(folder, card, advice=False, **chosen)
    except (InputError, UnsupportedError):
        return 0
    return min(found.cache.resident_requests, found.settings["max_num_seqs"]) * found.fits


def splits(routed):
    for ranks, stages in itertools.product((1, 2, 4, 8), (1, 2, 3, 4, 6, 8)):
        split = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
        yield ranks * stages, 1, split
        if routed and ranks > 1:
            yield ranks * stages, 1, split | {"enable_expert_parallel": True}
        for replicas in (2, 4, 8) if routed and stages == 1 else ():
            shared = {"enable_expert_parallel": True, "data_parallel_size": replicas}
            yield ranks * replicas, replicas, split | shared


@settings(max_examples=20)
@given(
    name=st.sampled_from(sorted(MODELS)),
    card=st.sampled_from(["l40s", "h100-80gb", "b200", "mi300x"]),
    length=st.sampled_from([512, 2048, 4096]),
    wanted=st.integers(1, 1500),
)
def test_a_layout_holds_the_requests_and_none_with_fewer_cards_does(
    model, name, card, length, wanted
):
    folder = model(MODELS[name])
    for layout in find_layouts(folder, [card], wanted, max_model_len=length):
        command = choose_engine("vllm").flags.parse(argparse.ArgumentParser(), layout.args)
        chosen = command.settings | {"max_model_len": length}
        assert held(folder, card, **chosen) * layout.replicas == layout.requests >= wanted
        assert plan(folder, card, **chosen).cards * layout.servers == layout.cards

        fixed = {"max_model_len": length, "kv_cache_dtype": chosen.get("kv_cache_dtype")}
        for cards, caches, split in splits(name in ("routed", "latent", "recurrent")):
            for count in range(1, (layout.cards - 1) // cards + 1):
                each = -(-wanted // (count * caches))
                for limit in (None, each):
                    assert held(folder, card, max_num_seqs=limit, **split, **fixed) < each, split


def test_a_lossy_layout_is_an_alternative(cli):
    overrides = "--hf-overrides", json.dumps({"quantization_config": FP8})
    flags = "--max-model-len", 8192, "--requests", 200, *overrides
    result = cli("plan", QWEN3_32B, "--device", "h100-80gb,h200", *flags, "--json")
    found = [(each["device"], each["cards"], each["lossy"]) for each in result.json["layouts"]]
    fp8 = ["--kv-cache-dtype", "fp8"]
    assert [row for row in found if row[2]] == [("H100 80GB", 4, fp8), ("H200", 2, fp8)]
    assert [lossy for _, _, lossy in found] == [[], fp8] * 2
    assert "memory alone" in cli("plan", QWEN3_32B, "--device", "h200", *flags).out


def test_a_given_size_stays():
    [layout] = find_layouts(QWEN3_8B, "h200", 1, tensor_parallel_size=4)
    assert (layout.cards, layout.args) == (4, ())


def test_a_card_that_cannot_hold_them_is_a_no(cli):
    result = cli("plan", QWEN3_32B, "--device", "1GiB", "--requests", 1, "--json")
    assert result.code == 1 and result.json["layouts"][0]["cards"] is None


def test_a_refusal_is_not_a_no():
    with pytest.raises(InputError, match="above the model's limit"):
        find_layouts(QWEN3_8B, ["h200", "l4"], 1, max_model_len=10**6)
