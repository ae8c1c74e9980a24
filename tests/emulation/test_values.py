"""Small tensors have the values that a CPU computes; the rest follow the documented policy."""

import copy
import math
import re

import pytest

from kvbudget import MiB, UnsupportedError

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def unknown(*shape):
    return torch.randn(4 * MiB, device="cuda")[: math.prod(shape)].view(shape)


def assigned(x):
    x = x.clone()
    x[1:, ::2] = 7
    x[x < 0] = 0
    x[[0, 2]] += 1
    return x.t_().mul_(2)


FUNCTIONS = {
    "assigned": assigned,
    "scalars": lambda x: (2**x % 3 + 1 / x).clamp(max=2) + ((x > 0).long() & 1),
    "masked": lambda x: x[x > 0].cumsum(0) + x.masked_select(x > 0),
    "unique": lambda x: x.round().unique(),
    "sorted": lambda x: x.sort(0).values.topk(2).values,
    "softmax": lambda x: x.half().softmax(-1, torch.float32),
    "complex": lambda x: torch.view_as_real(torch.fft.fft(x).conj() * 1j),
    "linalg": lambda x: torch.linalg.solve(x @ x.t() + torch.eye(4, device=x.device), x),
    "bits": lambda x: torch.ones_like(x).view(torch.uint8),
    "counts": lambda x: x.argmax(0).bincount().repeat_interleave(x.argmax(0).bincount()),
    "one_hot": lambda x: F.one_hot(x.argmax(0)),
    "new": lambda x: x.new_tensor([1, 2]) + x.new(2).zero_() + torch.linspace(0, 1, 2).to(x),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_small_results_are_the_cpus(fake, function):
    host = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    result = function(host.cuda())
    assert result.device == torch.device("cuda:0")
    torch.testing.assert_close(result.cpu(), function(host))


MODULES = {
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.RMSNorm(16), nn.Softplus()),
}


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_a_small_model_trains_as_on_the_cpu(fake, make):
    torch.manual_seed(0)
    host, batch = make(), torch.randn(3, 4, 16)
    models = {"cpu": host, "cuda": copy.deepcopy(host).cuda()}
    for device, model in models.items():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            model(batch.to(device)).sin().mean().backward()
            optimizer.step()
    torch.testing.assert_close(models["cuda"].state_dict(), host.state_dict(), check_device=False)


def test_a_half_precision_batch_norm_updates_its_statistics(fake):
    layer = nn.BatchNorm1d(2, momentum=0.5).to("cuda", torch.float16)
    layer(torch.tensor([[1, 4], [3, 8]]).to("cuda", torch.float16)).sum().backward()
    assert (layer.running_mean.tolist(), layer.bias.grad.tolist()) == ([1, 3], [2, 2])


def test_random_values_follow_the_seed_and_spare_the_cpus_sequence(fake):
    torch.manual_seed(1)
    first, host = torch.randn(5, device="cuda").tolist(), torch.rand(1)
    torch.manual_seed(1)
    assert torch.rand(1) == host
    assert torch.randn(5, device="cuda").tolist() == first != torch.randn(5, device="cuda").tolist()
    draws = [
        torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(3)).tolist()
        for _ in range(2)
    ]
    assert draws[0] == draws[1]


def test_large_tensors_of_one_value_keep_it(fake):
    ones = torch.ones(4096, 4096, device="cuda")
    assert (ones * 3 + ones).sum().item() == 4 * 4096**2
    assert (ones @ (2 * ones[:, :100]))[5, 7].item() == 8192
    assert ones.half().mean(0)[:2].tolist() == [1, 1]
    assert torch.equal(torch.ones(4096, 4096).cuda(), ones)
    ones[0] = 2
    with pytest.raises(UnsupportedError):
        bool(ones.sum() > 0)


def test_unknown_floats_read_as_nan_with_a_warning_at_the_callers_line(fake):
    with pytest.warns(RuntimeWarning, match="gives NaN") as caught:
        assert math.isnan(unknown(8).sum().item())
        assert unknown(8).cpu().isnan().all()
    assert {each.filename for each in caught} == {__file__}


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: bool(x[0] > 0),
        lambda x: bool(x.sum()),
        lambda x: x.long().tolist(),
        lambda x: x.to("cpu", torch.long),
        lambda x: x[x > 0],
        torch.unique,
    ],
)
def test_decisions_on_unknown_values_are_refused(fake, ask):
    with pytest.raises(UnsupportedError, match="needs values that are unknown"):
        ask(unknown(8))


def test_a_write_of_unknown_values_reaches_every_view(fake):
    base = torch.arange(8, device="cuda")
    view = base[:4]
    base[2:4] = unknown(2).long()
    with pytest.raises(UnsupportedError):
        view.tolist()
    base.fill_(1)
    assert view.tolist() == [1] * 4


def test_routing_on_unknown_scores_is_balanced_and_reading_it_warns(fake):
    experts = unknown(64, 16).topk(2).indices
    with pytest.warns(RuntimeWarning, match="assumed value"):
        assert experts.flatten().bincount().tolist() == [8] * 16
        assert (experts[:, 0] != experts[:, 1]).all()
        assert unknown(1, 1000).argmax(-1).item() == 500


def test_unknown_values_count_as_finite_with_a_warning(fake):
    large = torch.randn(4 * MiB, device="cuda")
    with pytest.warns(RuntimeWarning, match="count as finite"):
        assert large.isfinite().all() and not (large.isnan().any() or large.sum().isinf())
    with pytest.raises(UnsupportedError):
        bool((large == large.clone()).all())
    assert torch.full_like(large, math.inf).isinf().all()


def test_positions_stay_known_beside_many_small_weights(fake):
    weights = [torch.randn(1, device="cuda").repeat(MiB) for _ in range(70)]
    assert torch.arange(MiB, device="cuda").diff().eq(1).all()
    with pytest.raises(UnsupportedError, match="256 MiB in all"):
        bool(weights[-1][0] > 0)


def test_printing_never_fails_and_takes_no_device_memory(fake):
    small, large = torch.arange(3, device="cuda"), unknown(2, 3)
    torch.cuda.reset_peak_memory_stats()
    assert f"{small}" == repr(small) == "tensor([0, 1, 2], device='cuda:0')"
    assert repr(large) == "tensor(..., size=(2, 3), device='cuda:0')"
    assert torch.cuda.max_memory_allocated() == fake.allocated()


def test_autocast_follows_cudas_rules(fake):
    layer, batch = nn.Linear(8, 8).cuda(), torch.randn(2, 8, device="cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        output = layer(batch)
        assert output.dtype == torch.bfloat16
        assert output.softmax(-1).dtype == F.layer_norm(output, (8,)).dtype == torch.float32
        assert (batch.cpu() @ batch.cpu().t()).dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert layer(batch).dtype == torch.float32
    output.sum().backward()
    assert layer.weight.grad.dtype == layer(batch).dtype == torch.float32
    with pytest.raises(RuntimeError, match="dtype"):
        layer(output)


def test_every_operator_that_cuda_autocasts_has_a_rule():
    from kvbudget_fake._emulation import autocast

    with_rule = {
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
    }
    # These are reached only from inside CUDA's kernels, or with named dimensions.
    spared = "cudnn_|_thnn_|_scaled_dot_product_flash|deprecated|[Dd]imname|names_"
    missing = {name for name in with_rule - set(autocast.kernels()) if name.find("::") < 0}
    assert len(with_rule) > 100
    assert not {name for name in missing if not re.search(spared, name)}


def test_a_gradient_scaler_steps_although_gradients_are_unknown(fake):
    model = nn.Linear(2048, 2048, device="cuda")
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
    with torch.autocast("cuda"):
        loss = model(unknown(4, 2048)).pow(2).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert len(optimizer.state) == 2
