"""``torch.compile`` keeps its meaning."""

import pytest

from kvbudget import GiB, MiB

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:kvbudget. compiled graphs", "ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture
def graphs():
    class Backend(list):
        def __call__(self, graph, inputs):
            self.append([str(each.device) for each in inputs if torch.is_tensor(each)])
            return graph

    return Backend()


def test_a_backend_gets_each_graph_and_the_code_sees_its_card(kind, graphs):
    def work(x):
        assert x.device.type == kind and x.is_cuda == (kind == "cuda")
        x = x + torch.ones(2, device=x.device)
        torch._dynamo.graph_break()
        return (x * 3).to(f"{kind}:0")

    compiled = torch.compile(work, backend=lambda *given: graphs(*given))
    for _ in range(2):
        result = compiled(torch.ones(2, device=f"{kind}:1"))
    assert (result.tolist(), result.device.index) == ([6, 6], 0)
    assert graphs == [[f"{kind}:1"]] * 2


def test_a_break_in_a_full_graph_is_an_error(fake):
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: print(x + 1), fullgraph=True)(torch.ones(2, device="cuda"))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_compiled_module_trains_as_the_eager_one_does(fake, backend):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, device="cuda")
    compiled, batch = torch.compile(layer, backend=backend, fullgraph=True), torch.randn(2, 4, 16)
    assert compiled._orig_mod is layer
    gradients = []
    for model in layer, compiled:
        with torch.autocast("cuda", torch.bfloat16):
            output = model(batch.cuda())
        gradients.append(torch.autograd.grad(output[..., 0].sum(), layer.linear1.weight))
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0.02)


def test_a_default_device_inside_compiled_code(fake):
    @torch.compile(backend="eager")
    def work(x):
        with torch.device("cuda"):
            y = x + torch.ones(2)
            torch._dynamo.graph_break()
            return y + torch.ones(2)

    assert work(torch.ones(2, device="cuda")).tolist() == [3, 3]
    assert torch.ones(1, device="cuda").is_cuda


def test_unfused_figures_are_labelled(fake):
    with pytest.warns(RuntimeWarning, match="without fusion"):
        torch.compile(lambda x: x.sin().cos())(torch.ones(2, device="cuda"))


def causal(batch, head, row, column):
    return row >= column


def test_flex_attention_never_holds_its_scores(fake):
    from torch.nn.attention.flex_attention import flex_attention

    query = torch.randn(1, 8, 8192, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.compile(flex_attention)(query, query, query).sum().backward()
    assert 4 * query.nbytes < torch.cuda.max_memory_allocated() < 64 * MiB
    with pytest.warns(UserWarning, match="without torch.compile"), torch.no_grad():
        flex_attention(query, query, query)
    assert torch.cuda.max_memory_allocated() > 2 * GiB


def test_small_flex_attention_has_the_values_of_attention(fake):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query = torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
    bias = torch.randn(128, device="cuda")
    mask = create_block_mask(causal, None, None, 128, 128)
    flexible = torch.compile(flex_attention)(
        query, query, query, lambda score, b, h, row, column: score + bias[column], mask
    )
    added = bias + torch.full((128, 128), -torch.inf, device="cuda").triu(1)
    plain = torch.nn.functional.scaled_dot_product_attention(query, query, query, added)
    torch.testing.assert_close(flexible, plain, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each.square().sum(), query) for each in (flexible, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_kernel_that_torchs_own_code_calls_is_not_traced(kind):
    """DDP's reducer copies gradients from C++, under a frame that Dynamo skips."""

    def copy(target, source):
        with torch._C.DisableTorchFunction():
            target.copy_(source)

    torch._dynamo.eval_frame.skip_code(copy.__code__)
    torch._dynamo.utils.counters.clear()
    target = torch.zeros(2, device=kind)
    torch.compile(copy, backend="eager")(target, torch.ones(2, device=kind))
    assert target.tolist() == [1, 1]
    assert not torch._dynamo.utils.counters["frames"]["total"]
