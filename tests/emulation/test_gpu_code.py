"""Ordinary GPU tests. They know nothing of the fake, and with `-m hardware` they run on a GPU."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbudget import GiB, MiB

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint")
nn, cuda = torch.nn, torch.cuda
pytestmark = pytest.mark.usefixtures("gpu")


def mebibytes(count, **options):
    return torch.empty(count * MiB, dtype=torch.uint8, **{"device": "cuda"} | options)


def test_every_way_to_name_the_device_gives_the_same_one():
    host = torch.ones(2)
    made = [
        *(host.to(name) for name in ("cuda", "cuda:0", 0, torch.device("cuda", 0))),
        *(host.cuda(), host.cuda(0), host.cuda(non_blocking=True), host.to(host.cuda())),
        *(host.type(cuda.FloatTensor), host.type_as(host.cuda()), host.cuda().new_ones(2)),
        *(torch.ones_like(host, device="cuda"), torch.tensor([1.0, 1.0], device="cuda")),
        *(torch.as_tensor(host.numpy(), device="cuda"), torch.asarray(host, device="cuda")),
        torch.ones(2, device=torch.accelerator.current_accelerator()),
        torch.ones(2, device=cuda.current_device()),
    ]
    for each in made:
        assert (each.device, each.is_cuda, each.get_device()) == (torch.device("cuda:0"), True, 0)
        assert (each.type(), each.tolist()) == ("torch.cuda.FloatTensor", [1, 1])


def test_a_default_device_places_modules_until_it_is_unset():
    torch.set_default_device("cuda")
    try:
        assert nn.Linear(4, 4).weight.is_cuda and torch.tensor([1]).is_cuda
        assert torch.get_default_device() == torch.device("cuda:0")
        with torch.device("cpu"):
            assert torch.ones(1).is_cpu
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu and torch.ones(1, device="cuda").is_cuda


def test_the_namespaces_agree_and_follow_allocations():
    free, before = cuda.mem_get_info()[0], cuda.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    mebibytes(512)
    held = mebibytes(256)
    assert cuda.memory_allocated() == torch.accelerator.memory_allocated() == before + held.nbytes
    assert torch.accelerator.max_memory_allocated() == before + 512 * MiB
    assert free - torch.accelerator.get_memory_info()[0] == 512 * MiB
    assert cuda.mem_get_info()[1] == cuda.get_device_properties("cuda:0").total_memory


def test_statistics_summary_and_snapshot_describe_the_blocks():
    cuda.reset_accumulated_memory_stats()
    mebibytes(11)
    held = mebibytes(11)
    stats = cuda.memory_stats()
    assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (2, 1)
    assert stats["requested_bytes.all.allocated"] == 22 * MiB
    assert "GPU reserved memory" in cuda.memory_summary(abbreviated=True)
    segments = cuda.memory_snapshot()
    assert sum(each["total_size"] for each in segments) == cuda.memory_reserved()
    (block,) = next(each for each in segments if each["address"] == held.data_ptr())["blocks"]
    assert (block["size"], block["requested_size"]) == (12 * MiB, 11 * MiB)


def test_a_memory_fraction_caps_the_allocator_but_not_the_reading():
    total = cuda.mem_get_info()[1]
    cuda.set_per_process_memory_fraction(GiB / total)
    try:
        mebibytes(600)
        held = mebibytes(700)
        with pytest.raises(cuda.OutOfMemoryError, match="allowed"):
            mebibytes(600)
        assert cuda.get_per_process_memory_fraction() == pytest.approx(GiB / total)
        assert cuda.mem_get_info()[1] == total
    finally:
        cuda.set_per_process_memory_fraction(1.0)
    assert mebibytes(600).data_ptr() != held.data_ptr()


@pytest.mark.parametrize("new_stream", [lambda: cuda.Stream(), lambda: torch.Stream("cuda")])
def test_streams_do_not_share_cached_blocks(new_stream):
    stream, before = new_stream(), cuda.memory_reserved()
    mebibytes(64)
    stream.wait_stream(cuda.current_stream())
    with stream:
        assert cuda.current_stream().stream_id == stream.stream_id
        mebibytes(64).record_stream(cuda.default_stream())
    assert cuda.current_stream() == cuda.default_stream()
    assert cuda.memory_reserved() - before == 128 * MiB


@pytest.mark.filterwarnings("ignore:kvbudget")
@pytest.mark.parametrize("owner", [cuda, torch])
def test_events_time_only_when_asked_to(owner):
    start, end, untimed = (owner.Event(enable_timing=timed) for timed in (True, True, False))
    for event in start, end, untimed:
        event.record()
    end.synchronize()
    assert isinstance(end, torch.Event) or owner is cuda
    assert end.query() and start.elapsed_time(end) >= 0
    with pytest.raises((ValueError, RuntimeError), match="enable_timing"):
        start.elapsed_time(untimed)


def test_a_graph_replays_on_new_inputs():
    given, graph = torch.zeros(4, device="cuda"), cuda.CUDAGraph()
    with cuda.graph(graph):
        assert cuda.is_current_stream_capturing()
        result = given * 2 + 1
    for value in 1, 5:
        given.fill_(value)
        graph.replay()
        assert result.tolist() == [2 * value + 1] * 4


def test_a_graph_copies_to_pinned_memory_at_each_replay():
    given, graph = torch.zeros(2, device="cuda"), cuda.CUDAGraph()
    host = torch.zeros(2, pin_memory=True)
    with cuda.graph(graph):
        host.copy_(given + 1, non_blocking=True)
    assert host.tolist() == [0, 0]
    given.fill_(4)
    graph.replay()
    cuda.synchronize()
    assert host.tolist() == [5, 5]


def test_a_capture_leaves_other_threads_running():
    def elsewhere():
        with cuda.stream(stream):
            return cuda.is_current_stream_capturing(), (given + 1).tolist()

    given, stream = torch.ones(2, device="cuda") + 1, cuda.Stream()
    capture = cuda.graph(cuda.CUDAGraph(), capture_error_mode="thread_local")
    with ThreadPoolExecutor() as pool, capture:
        given.add_(10)
        assert pool.submit(elsewhere).result() == (False, [3, 3])


def test_graphs_share_a_pool_which_outlasts_the_cache_but_not_them():
    pool, graphs = cuda.graph_pool_handle(), [cuda.CUDAGraph(), cuda.CUDAGraph()]
    before = cuda.memory_reserved()
    for index in 0, 1:
        with cuda.graph(graphs[index], pool=pool):
            mebibytes(256).zero_()
    cuda.empty_cache()
    assert 256 * MiB <= cuda.memory_reserved() - before <= 258 * MiB
    graphs.clear()
    cuda.empty_cache()
    assert cuda.memory_reserved() == before


def test_a_graphed_module_trains():
    layer, batch = nn.Linear(8, 8).cuda(), torch.randn(2, 8, device="cuda")
    plain = copy.deepcopy(layer)
    graphed = cuda.make_graphed_callables(layer, (torch.zeros_like(batch),))
    for model in graphed, plain:
        model(batch).sum().backward()
    torch.testing.assert_close(layer.weight.grad, plain.weight.grad)


def test_a_memory_pool_keeps_its_blocks_while_it_lives():
    before, pool = cuda.memory_reserved(), cuda.MemPool()
    with cuda.use_mem_pool(pool):
        mebibytes(64)
    cuda.empty_cache()
    assert cuda.memory_reserved() - before == 64 * MiB
    del pool
    cuda.empty_cache()
    assert cuda.memory_reserved() == before


def test_pinned_memory_is_host_memory():
    before = cuda.memory_allocated()
    data = torch.utils.data.TensorDataset(torch.arange(8.0))
    (batch,) = next(iter(torch.utils.data.DataLoader(data, batch_size=4, pin_memory=True)))
    for each in batch, torch.ones(4).pin_memory(), torch.zeros(4, pin_memory=True):
        assert each.is_pinned() and each.is_cpu and not each.clone().is_pinned()
    assert cuda.memory_allocated() == before
    assert batch.to("cuda", non_blocking=True).tolist() == [0, 1, 2, 3]


OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters),
    "adamw_fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "adamw_capturable": lambda parameters: torch.optim.AdamW(parameters, capturable=True),
    "sgd_fused": lambda parameters: torch.optim.SGD(parameters, momentum=0.9, fused=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, foreach=False),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_mixed_precision_training_learns_and_does_not_grow(make):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)).cuda()
    batch, labels = torch.randn(16, 8).cuda(), torch.randint(3, (16,)).cuda()
    optimizer, scaler = make(model.parameters()), torch.amp.GradScaler(init_scale=256)
    losses, levels = [], []
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(batch), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        levels.append(cuda.memory_allocated())
    assert losses[-1] < losses[0] and levels[-1] == levels[1]


@pytest.mark.filterwarnings("ignore:kvbudget")
def test_a_large_model_is_saved_loaded_copied_and_converted():
    before, size = cuda.memory_allocated(), 16 * MiB
    model, file = nn.Linear(2048, 2048, bias=False).cuda(), io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(state)
    twin = copy.deepcopy(model)
    assert cuda.memory_allocated() - before == 3 * size
    del state
    assert twin.half().weight.dtype == torch.float16 and model.cpu().weight.is_cpu
    gc.collect()
    assert cuda.memory_allocated() - before == size // 2


def test_a_deep_copy_takes_the_whole_storage_once():
    whole = mebibytes(32)
    before = cuda.memory_allocated()
    first, second = copy.deepcopy([whole[:4], whole[2:6]])
    assert (cuda.memory_allocated() - before, second.data_ptr() - first.data_ptr()) == (32 * MiB, 2)


def test_older_idioms_work():
    file = io.BytesIO()
    torch.save(torch.ones(3, 2), file)
    batch = torch.load(io.BytesIO(file.getvalue()), map_location=lambda data, _: data.cuda())
    model = nn.DataParallel(nn.LazyLinear(5).cuda(), device_ids=[0])
    assert model(batch).device == model(batch.cpu()).device == torch.device("cuda:0")


def test_checkpointing_lowers_the_peak():
    layers = nn.Sequential(*[nn.Sequential(nn.Tanh(), nn.Dropout()) for _ in range(9)])
    batch, peaks = torch.randn(4 * MiB, device="cuda", requires_grad=True), []
    split = checkpoint.checkpoint_sequential
    for forward in layers, lambda x: split(layers, 3, x, use_reentrant=False):
        cuda.reset_peak_memory_stats()
        forward(batch).sum().backward()
        peaks.append(cuda.max_memory_allocated())
        batch.grad = None
    assert peaks[1] < 0.75 * peaks[0]


def test_a_failed_backward_pass_keeps_no_gradients():
    weight = torch.ones(4 * MiB, device="cuda", requires_grad=True)
    before = cuda.memory_allocated()
    first, second = weight.exp(), weight.sin()
    second.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first * second).sum().backward()
    del first, second
    gc.collect()
    assert cuda.memory_allocated() == before


def test_a_custom_function_and_hooks_see_the_device():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, tensor):
            seen.append((tensor.device.type, tensor.dtype))
            return tensor * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            return gradient * torch.full((), 2, device="cuda")

    weight = torch.ones(2, device="cuda", requires_grad=True)
    weight.register_hook(lambda gradient: seen.append((gradient.device.type, gradient.dtype)))
    with torch.autocast("cuda"), torch.autograd.graph.save_on_cpu(pin_memory=True):
        Double.apply(weight.half()).square().sum().backward()
    assert (seen, weight.grad.tolist()) == ([("cuda", torch.float32)] * 2, [8, 8])


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_saved_storage_returns_to_the_device():
    file = io.BytesIO()
    torch.save(torch.arange(4, device="cuda").untyped_storage(), file)
    assert torch.load(io.BytesIO(file.getvalue())).device == torch.device("cuda:0")


def test_random_state_is_saved_and_restored():
    with torch.random.fork_rng(devices=[0]):
        first = torch.rand(4, device="cuda")
    assert torch.equal(first, torch.rand(4, device="cuda"))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2, 2),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: nn.Linear(2, 2)(x),
        lambda x: x @ x.half(),
        lambda x: x @ x.view(4, 1),
        lambda x: x.long() @ x.long(),
        lambda x: x.view(3),
        lambda x: x.long().add_(x),
        lambda x: x.numpy(),
        lambda x: x.pin_memory(),
        lambda x: x.cpu()[x.long()],
        lambda x: bool(x),
        lambda x: cuda.current_stream(99),
    ],
)
def test_mistakes_are_errors(mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(2, 2, device="cuda"))
