"""Single operators, forward and backward."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.emulation.cases.defining import BRAIN, HALF, SINGLE, backward, floats, indices, operator

MATRIX, TRAINED = floats(2048, 4096), floats(2048, 4096, grad=True)
LOW, LOW_TRAINED = floats(2048, 4096, dtype=BRAIN), floats(2048, 4096, dtype=BRAIN, grad=True)
WEIGHT, BIAS = floats(1024, 4096, dtype=BRAIN), floats(1024, dtype=BRAIN)
GAIN = floats(4096, dtype=BRAIN, grad=True)
LOGITS = floats(256, 50272)
IMAGES, IMAGES_HALF = floats(16, 64, 64, 64), floats(16, 64, 64, 64, dtype=HALF)
IMAGES_TRAINED = floats(16, 64, 64, 64, grad=True)

operator("add_mixed_dtypes", torch.add, MATRIX, LOW)
operator("contiguous", lambda x: x.t().contiguous(), MATRIX)
operator("cat", lambda x: torch.cat([x, x.flip(0)], 1), MATRIX)
operator("stack", lambda x: torch.stack([x, x]), MATRIX)
operator("where", lambda x: torch.where(x > 0, x, 0.0), MATRIX)
operator("masked_fill", lambda x: x.masked_fill(x > 0, 0), MATRIX)
operator("repeat", lambda x: x.repeat(2, 1), LOW)
operator("repeat_interleave", lambda x: x.repeat_interleave(2, dim=0), LOW)
operator("pad", lambda x: F.pad(x, (0, 64)), MATRIX)
operator("roll", lambda x: x.roll(1, 1), MATRIX)
operator("triu", torch.triu, MATRIX)
operator("to_host_strided", lambda x: x[:, ::2].cpu(), lambda: torch.ones(2048, 4096).cuda())
operator("from_host_converted", lambda: torch.ones(2048, 4096).to("cuda", HALF))
operator("matmul", lambda x, w: x @ w.t(), LOW, WEIGHT)
operator("matmul_strided", lambda x, w: x[:, ::2] @ w[:, ::2].t(), LOW, WEIGHT)
operator("matmul_broadcast", torch.matmul, floats(8, 4, 256, 64), floats(8, 1, 64, 256))
operator("linear_bias", F.linear, LOW, WEIGHT, BIAS)
operator("linear_backward", backward(F.linear), LOW_TRAINED, WEIGHT)
operator("einsum", partial(torch.einsum, "bthd,bshd->bhts"), *[floats(4, 512, 8, 64)] * 2)
operator("matrix_vector", torch.mv, MATRIX, floats(4096))
operator("sum_all", torch.sum, MATRIX)
operator("sum_rows", lambda x: x.sum(-1), MATRIX)
operator("sum_columns", lambda x: x.sum(0), MATRIX)
operator("sum_widened", lambda x: x.sum(-1, dtype=SINGLE), LOW)
operator("sum_of_mask", lambda x: (x > 0).sum(), MATRIX)
operator("variance", lambda x: x.var(-1), MATRIX)
operator("logsumexp", lambda x: x.logsumexp(-1), MATRIX)
operator("cumsum", lambda x: x.cumsum(-1), LOGITS)
operator("softmax", lambda x: x.softmax(-1), LOGITS)
operator("softmax_strided", lambda x: x.t().softmax(-1), MATRIX)
operator("softmax_half_to_float", lambda x: x.softmax(-1, SINGLE), floats(2048, 4096, dtype=HALF))
operator("softmax_brain_to_float", lambda x: x.softmax(-1, SINGLE), LOW)
operator("softmax_backward", backward(lambda x: x.softmax(-1)), TRAINED)
operator("cross_entropy_backward", backward(F.cross_entropy), TRAINED, indices(4096, 2048))
operator("mse_loss", F.mse_loss, MATRIX, MATRIX)
operator("argmax", lambda x: x.argmax(-1), LOGITS)
operator("sort_logits", lambda x: x.sort(-1), LOGITS)
operator("sort_logits_brain", lambda x: x.sort(-1), floats(64, 128256, dtype=BRAIN))
operator("sort_short_rows", lambda x: x.sort(-1), MATRIX)
operator("sort_flat", torch.sort, indices(128, 1 << 20))
operator("sort_columns", lambda x: x.sort(0), floats(8192, 512))
operator("topk_logits", lambda x: x.topk(50), LOGITS)
operator("topk_router", lambda x: x.topk(8), floats(8192, 128))
operator("multinomial", lambda x: x.softmax(-1).multinomial(1), LOGITS)
operator("randperm", lambda: torch.randperm(1 << 20, device="cuda"))
operator("nonzero", torch.nonzero, lambda: torch.ones(1024, 1024, dtype=torch.bool).cuda())
operator("unique", torch.unique, lambda: torch.arange(1 << 20, device="cuda") % 1000)
operator("one_hot", lambda x: F.one_hot(x, 128), indices(128, 8192, 8))
operator("gather_rows", lambda x, rows: x[rows], MATRIX, indices(2048, 4096))
operator("index_add", lambda x, rows: x.index_add(0, rows, x), MATRIX, indices(2048, 2048))
operator("gather_rows_backward", backward(lambda x, rows: x[rows]), TRAINED, indices(2048, 4096))
operator("embedding_backward", backward(F.embedding), indices(2048, 8192), TRAINED)
operator("embedding_backward_short", backward(F.embedding), indices(2048, 1024), TRAINED)
operator("dropout_backward", backward(F.dropout), TRAINED)
operator("gated_backward", backward(lambda x: F.silu(x) * x + F.gelu(x)), LOW_TRAINED)
operator("layer_norm", lambda x: F.layer_norm(x, (4096,)), LOW)
operator("layer_norm_strided", lambda x: F.layer_norm(x.t(), (2048,)), LOW)
operator(
    "layer_norm_backward", backward(lambda x, w: F.layer_norm(x, (4096,), w)), LOW_TRAINED, GAIN
)
operator("rms_norm_backward", backward(lambda x, w: F.rms_norm(x, (4096,), w)), LOW_TRAINED, GAIN)
operator("group_norm", lambda x: F.group_norm(x, 8), IMAGES)
operator("max_pool", lambda x: F.max_pool2d(x, 2), IMAGES)
operator("interpolate", lambda x: F.interpolate(x, scale_factor=2), IMAGES)
operator("convolution", F.conv2d, IMAGES, floats(128, 64, 3, 3))
operator("convolution_half", F.conv2d, IMAGES_HALF, floats(128, 64, 3, 3, dtype=HALF))
operator("convolution_pointwise", F.conv2d, IMAGES, floats(128, 64, 1, 1))
operator("convolution_depthwise", partial(F.conv2d, groups=64), IMAGES, floats(64, 1, 3, 3))
operator("convolution_1d", F.conv1d, floats(8, 128, 3000), floats(512, 128, 3))
operator(
    "convolution_backward", backward(F.conv2d), IMAGES_TRAINED, floats(128, 64, 3, 3, grad=True)
)
operator(
    "convolution_channels_last",
    F.conv2d,
    lambda: IMAGES().to(memory_format=torch.channels_last),
    lambda: floats(128, 64, 3, 3)().to(memory_format=torch.channels_last),
)
operator(
    "batch_norm_backward",
    backward(lambda x, w: F.batch_norm(x, None, None, w, w, training=True)),
    IMAGES_TRAINED,
    floats(64, grad=True),
)
operator("group_norm_backward", backward(lambda x: F.group_norm(x, 8)), IMAGES_TRAINED)
operator("sort_flat_floats", torch.sort, floats(1 << 22))
operator("sort_flat_short", torch.sort, indices(128, 65536))
operator("sort_few_rows", lambda x: x.sort(-1), floats(8, 151936))
operator("sort_long_rows", lambda x: x.sort(-1), floats(4, 1 << 21))
operator("topk_flat", lambda x: x.topk(1000), floats(1 << 24))
operator("topk_columns", lambda x: x.topk(4, 0), MATRIX)
operator("median", torch.median, MATRIX)
operator("median_rows", lambda x: x.median(-1), MATRIX)
operator("max_all", torch.max, MATRIX)
operator("max_rows", lambda x: x.max(-1), MATRIX)
operator("max_columns", lambda x: x.max(0), MATRIX)
operator("mean_columns", lambda x: x.mean(0), LOW)
operator("norm", torch.norm, MATRIX)
operator("any_nan", lambda x: x.isnan().any(), MATRIX)
operator("is_finite", lambda x: x.isfinite().all(), MATRIX)
operator("is_close", torch.isclose, MATRIX, MATRIX)
operator("count_nonzero", torch.count_nonzero, MATRIX)
operator("cumsum_flat", lambda x: x.cumsum(0), floats(1 << 22))
operator("cumsum_of_mask", lambda x: (x > 0).cumsum(-1), MATRIX)
operator("bincount", torch.bincount, indices(128, 1 << 18))
operator("histc", lambda x: x.histc(128, 0, 127), floats(1 << 20))
operator("is_in", torch.isin, indices(4096, 256, 1024), indices(4096, 3))
operator("masked_select", lambda x: x[torch.ones_like(x, dtype=torch.bool)], floats(512, 1024))
operator("masked_assign", lambda x: x.__setitem__(x > 0, 0), MATRIX)
operator("assign_rows", lambda x, rows: x.__setitem__(rows, x.flip(0)), MATRIX, indices(2048, 2048))
operator("scatter", lambda x, at: x.scatter(1, at, x), MATRIX, indices(4096, 2048, 4096))
operator(
    "gather_backward", backward(lambda x, at: x.gather(1, at)), TRAINED, indices(4096, 2048, 8)
)
operator("index_select", lambda x, rows: x.index_select(0, rows), MATRIX, indices(2048, 4096))
operator("normalize", F.normalize, MATRIX)
operator("outer", torch.outer, floats(4096), floats(4096))
operator("distances", torch.cdist, floats(2048, 256), floats(2048, 256))
operator("fourier", torch.fft.rfft, MATRIX)
operator("inverse", torch.linalg.inv, floats(2048, 2048))
operator("singular_values", torch.linalg.svdvals, floats(1024, 1024))
operator("bernoulli", lambda x: x.sigmoid().bernoulli(), MATRIX)
operator("multinomial_replaced", lambda x: x.softmax(-1).multinomial(4, True), LOGITS)
operator("logistic_loss_backward", backward(F.binary_cross_entropy_with_logits), TRAINED, MATRIX)
operator("mse_loss_backward", backward(F.mse_loss), TRAINED, MATRIX)
operator("l1_loss", F.l1_loss, MATRIX, MATRIX)
operator("linear_bias_single", F.linear, MATRIX, floats(1024, 4096), floats(1024))
operator("from_host_strided", lambda: torch.ones(2048, 4096)[:, ::2].cuda())
operator("to_host_converted", lambda x: x.to("cpu", HALF), lambda: torch.ones(2048, 4096).cuda())
operator(
    "decode_attention",
    partial(F.scaled_dot_product_attention, enable_gqa=True),
    floats(4, 32, 1, 128, dtype=BRAIN),
    *[floats(4, 8, 8192, 128, dtype=BRAIN)] * 2,
)
for name, dtype in ("brain", BRAIN), ("half", HALF):
    operator(
        f"grouped_matmul_{name}",
        lambda x, w, ends: F.grouped_mm(x, w.transpose(1, 2), offs=ends),
        floats(2048, 1024, dtype=dtype),
        floats(8, 2048, 1024, dtype=dtype),
        lambda: torch.arange(256, 2049, 256, dtype=torch.int32, device="cuda"),
    )


def attention(name, *, dtype=BRAIN, heads=16, shared=16, width=128, mask=None, backend=None):
    def attend(query, key, value, *masks):
        options = {"is_causal": not masks, "enable_gqa": shared != heads}
        run = partial(F.scaled_dot_product_attention, query, key, value, *masks, **options)
        if backend is None:
            return run()
        with sdpa_kernel(backend):
            return run()

    masks = [] if mask is None else [lambda: torch.ones(2, 1, 1024, 1024, dtype=mask).cuda()]
    for suffix, step in ("", attend), ("_backward", backward(attend)):
        inputs = [
            floats(2, count, 1024, width, dtype=dtype, grad=bool(suffix))
            for count in (heads, shared, shared)
        ]
        operator(f"attention_{name}{suffix}", step, *inputs, *masks)


attention("causal")
attention("grouped", shared=4)
attention("masked", mask=torch.bool)
attention("masked_grouped", shared=4, mask=torch.bool)
attention("single", dtype=SINGLE)
attention("single_grouped", dtype=SINGLE, shared=4)
attention("wide", width=512, heads=4, shared=4)
attention("flash", backend=SDPBackend.FLASH_ATTENTION)
attention("flash_grouped", shared=4, backend=SDPBackend.FLASH_ATTENTION)
attention("efficient", mask=torch.bool, backend=SDPBackend.EFFICIENT_ATTENTION)
attention("math", backend=SDPBackend.MATH)
