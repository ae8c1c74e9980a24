"""An engine release is one entry. Here it is vLLM 0.6, whose figures for OPT-125m are published."""

import attrs
import pytest

from kvbudget import GiB, KiB, MiB
from kvbudget.cards import Card
from kvbudget.planning import Request
from kvbudget_vllm import VllmEngine, _rules
from kvbudget_vllm._releases import v0_33
from kvbudget_vllm._tensors import held, spike
from tests.planning.models import OPT_125M

CUBLAS_WORKSPACE = 8 * MiB + 128 * KiB


def sorting_sampler(device, logits):
    """vLLM 0.6 applies top-k and top-p by sorting every row of float32 logits."""
    count = logits.rows * logits.columns
    floats, indices, mask = 4 * count, 8 * count, count
    device.allocate(CUBLAS_WORKSPACE)
    with held(device, logits.nbytes, floats, floats, indices):
        # torch.sort numbers the elements, and its radix sort needs a second copy of the pairs.
        spike(device, indices, floats + indices)
        spike(device, mask, floats, floats, mask, floats)


@pytest.fixture
def opt_125m(model):
    card = Card(key="bare", platform="cuda", total_bytes=10 * GiB, context_bytes=0)

    def plan_under(rule):
        changes = {"name": "vllm-0.6", "utilization": 0.9, "sampler": sorting_sampler}
        changes |= {"card_sampler": lambda *_: None, "charges_token_counts": False}
        engine = VllmEngine(attrs.evolve(v0_33.RELEASE, rule=rule, **changes))
        request = Request(model=str(model(OPT_125M)), card=card)
        return engine.plan(request, engine.flags.read({"enforce_eager": True}))

    return plan_under


def test_opt_125m_peaks_and_gets_blocks_as_vllm_0_6_measured(opt_125m):
    found = opt_125m(_rules.additive)
    assert (found.settings["max_num_batched_tokens"], found.settings["max_num_seqs"]) == (2048, 256)
    peak = found.memory.requested.bytes - found.memory.kv_cache.bytes
    assert peak / GiB == pytest.approx(0.7077, abs=0.002)
    assert found.cache.block_size == 16
    assert found.cache.num_blocks == pytest.approx(15_095, abs=10)


def test_the_default_rule_also_charges_what_the_allocator_holds_unused(opt_125m):
    fewer = (
        opt_125m(_rules.additive).cache.num_blocks - opt_125m(_rules.after_profile).cache.num_blocks
    )
    assert fewer == pytest.approx(40, abs=15)
