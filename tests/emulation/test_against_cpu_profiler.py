"""The emulation allocates what torch's profiler records when the same code really runs on a CPU."""

from collections import Counter
from itertools import accumulate

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:kvbudget.*profiler")

REQUESTS, TOKENS, WIDTH, HEADS = 3, 40, 64, 4
HIDDEN_BYTES = REQUESTS * TOKENS * WIDTH * 4
# A Python number becomes a host tensor on either device, which only the CPU's record includes.
SCALAR_BYTES = 8


def infer(model, tokens):
    with torch.inference_mode():
        model(tokens)


def train(model, tokens):
    model(tokens, labels=tokens).loss.backward()
    model.zero_grad()


def both_records(fake, step, attention, shared_heads):
    """Give the CPU's and the fake's changes of memory, in bytes and in order."""
    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=shared_heads,
        vocab_size=500,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    tokens = torch.randint(500, (REQUESTS, TOKENS))
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as recorded:
        step(model, tokens)
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    real = [each.nbytes() for each in events if each.name() == "[memory]"]

    model, tokens, emulated = model.cuda(), tokens.cuda(), []
    step(model, tokens)  # cuBLAS takes its workspaces.
    signs = {"allocate": 1, "release": -1}
    with fake.observe(lambda event: emulated.append(event.nbytes * signs.get(event.kind, 0))):
        step(model, tokens)
    return [[each for each in record if abs(each) > SCALAR_BYTES] for record in (real, emulated)]


def sizes(record):
    return Counter(each for each in record if each > 0)


def test_inference_allocates_and_frees_the_same_sizes_in_the_same_order(fake):
    real, emulated = both_records(fake, infer, "eager", shared_heads=2)
    assert len(real) > 200
    assert emulated == real


def test_fused_attention_differs_only_by_the_cpu_kernels_own_buffers(fake):
    real, emulated = both_records(fake, infer, "sdpa", shared_heads=HEADS)
    log_sum_exp = REQUESTS * HEADS * TOKENS * 4
    (tile,) = set(sizes(real) - sizes(emulated)) - {log_sum_exp}
    assert emulated == [each for each in real if abs(each) not in (log_sum_exp, tile)]


def test_training_differs_only_by_summed_gradients_and_softmaxs_product(fake):
    real, emulated = both_records(fake, train, "eager", shared_heads=HEADS)
    assert not sizes(real) - sizes(emulated)
    scores = REQUESTS * HEADS * TOKENS * TOKENS * 4
    assert set(sizes(emulated) - sizes(real)) <= {HIDDEN_BYTES, scores}
    assert max(accumulate(emulated)) == max(accumulate(real))
    assert sum(emulated) == sum(real) == 0
