"""For each fix, calls that stock gets wrong, makes invalid or refuses."""

import math

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn, tensor

from onnx_fixes.judge import Case

INF, NAN = math.inf, math.nan
aten = torch.ops.aten
EXAMPLES = {}


def ramp(*shape, dtype=torch.float32):
    return (torch.arange(math.prod(shape)).reshape(shape) * 7 % 11 - 3).to(dtype)


def doubles(*numbers):
    return tensor(numbers, dtype=torch.float64)


def example(fix, function, *inputs, then=None, axes=None, **options):
    """`then` are inputs of other sizes, for which the `axes` are dynamic."""
    cases = EXAMPLES.setdefault(fix, [])
    more = {"other sizes": then} if then else {}
    cases.append(Case(f"{fix} {len(cases)}", function, inputs, more, axes, **options))


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


# ---- The optimizer

example("small_constant", lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-8), torch.zeros(1, 2))
example("small_constant", lambda x: (x - 1e-9) * 1e9, torch.zeros(2))
example("small_constant", lambda x: (x * 1.000004 - x) * 1e6, tensor([1.0, 2.0]))
example("small_constant", lambda x: (x / 0.999996 - x) * 1e6, tensor([1.0, 2.0]))
example(
    "scatter_accumulates", lambda x, v: x.index_put((torch.arange(2),), v, True), ramp(2), ramp(2)
)
example("clip_fusion", lambda x: x.clamp(-3, -1).relu(), tensor([-5.0, 2.0]))
example("clip_fusion", lambda x: x.clamp(0, 1).clamp(2, 3), tensor([-5.0, 2.5]))
example("min_max_fusion", lambda x: x.minimum(tensor([[1.0]])).maximum(tensor([[0.0]])), ramp(2))
example("min_max_fusion", lambda x: x.maximum(tensor(NAN)).minimum(tensor(1.0)), ramp(2))
example(
    "name_clash",
    lambda x: (lambda y: (y.clamp(-1, 1).relu(), y.clamp(-2, 2).relu()))(x + 1),
    ramp(4),
)
example(
    "matmul_reshapes",
    lambda a, b: (a.view(4, 2, 2) @ b.view(4, 2, 2)).view(4, 4),
    ramp(4, 4),
    ramp(4, 4),
)
example(
    "empty_reshape",
    lambda x: x[:, :0].unflatten(0, (1, 2)),
    ramp(2, 4, 3),
    then=[ramp(2, 4, 5)],
    axes=[2],
)
example("computed_split", lambda x: x.chunk(2, 1), ramp(3, 7), then=[ramp(3, 10)], axes=[1])
example("miscomputed_constant", lambda x: x + tensor([0.0, -200.0]).log_softmax(0), ramp(2))

# ---- The same for every operator

example("operator_types", lambda x: x + x, tensor([True, False]))
example(
    "operator_types",
    lambda x: (-x, x.cumsum(0, dtype=torch.uint8), x.relu()),
    ramp(4, dtype=torch.uint8),
)
example("operator_types", lambda x: (x.sort().values, x.amax(0)), tensor([False, True]))
example("operator_types", lambda x: F.conv1d(x, x), ramp(1, 1, 3, dtype=torch.int8))
example("operator_types", lambda x: F.hardswish(x.bfloat16()).float(), ramp(4))
example("operator_types", lambda x: F.max_pool1d(x.bfloat16(), 2).float(), ramp(1, 4))
example("operator_types", lambda x: torch.vstack([x.bfloat16()] * 2).float(), ramp(4))
example("result_type", lambda x: (x << 1, x.any()), ramp(4, dtype=torch.uint8))
example("output_type", lambda x: (x.cumsum(0), x.sum(), x.abs()), ramp(3).half())
example("double_precision", lambda x: x * 0.1, doubles(1e9))
example(
    "double_precision", lambda x: (x.log10(), torch.full_like(x, 0.3), x.norm(2.3)), doubles(3, 5)
)
example("double_precision", lambda x: (x.addcmul(x, x, value=0.1), x.sinc()), doubles(0.3, 0))
example("double_precision", lambda x: x.addmm(x, x, alpha=0.1, beta=0.3), ramp(2, 2).double())
example(
    "double_precision",
    lambda x: x[: torch.sym_int(x.shape[0] * 0.29)],
    ramp(50),
    then=[ramp(100)],
    axes=[0],
)
for activation in (F.elu, F.celu, F.selu, F.leaky_relu, F.hardsigmoid):
    extra = (0.3,) if activation in (F.elu, F.celu) else ()
    example("double_precision", lambda x, f=activation, a=extra: f(x, *a), doubles(-1, 0.5))
example("double_precision", lambda x: F.gelu(x, approximate="tanh"), doubles(-1, 0.5))
example("double_precision", lambda x: F.instance_norm(x, eps=0.3), ramp(1, 2, 3).double() / 9)
example(
    "double_precision",
    lambda x: torch.native_layer_norm(x, [3], None, None, 0.3),
    ramp(2, 3).double() / 7,
)
for mode in "sum", "mean", "max":
    example(
        "double_precision",
        lambda w, i, o, mode=mode: F.embedding_bag(i, w, o, mode=mode, padding_idx=1),
        ramp(4, 2).double() / 7,
        tensor([0, 1, 3, 2, 1]),
        tensor([0, 3, 3]),
    )
example(
    "negative_zero",
    lambda x: (x + 1 / torch.zeros_like(x).fill_(0.0).clamp(min=0.0), 1 / x.new_full((), -0.0)),
    ramp(2),
)
example("negative_zero", torch.signbit, tensor([-0.0, 0.0, -1.0, INF, -INF]))

# ---- Tracing

example(
    "dynamic_size",
    lambda x, i: x.take_along_dim(i, 1),
    ramp(3, 7),
    torch.arange(7).repeat(3, 1),
    then=[ramp(3, 10), torch.arange(10).repeat(3, 1)],
    axes=True,
)
example(
    "dynamic_size", torch.kron, ramp(2, 3), ramp(4, 5), then=[ramp(3, 4), ramp(2, 2)], axes=[0, 1]
)
example(
    "dynamic_size",
    lambda x: torch.fake_quantize_per_tensor_affine(x, 0.5, 0, -128, 127),
    ramp(3),
    then=[ramp(5)],
    axes=[0],
)
example("frozen_size", lambda x: x * 2 if len(x) == 3 else x, ramp(3), then=[ramp(5)], axes=True)
example(
    "cross_entropy",
    lambda x, y: F.cross_entropy(x, y, label_smoothing=0.3),
    ramp(2, 3),
    tensor([0, 2]),
)
example("cross_entropy", lambda x: F.cross_entropy(x, x.softmax(1)), ramp(2, 3))
example("einsum", lambda a, b: torch.einsum("...ik,...j->ij", a, b), ramp(2, 2, 3), ramp(3))

# ---- Arithmetic

for mode in "floor", "trunc":
    example(
        "integer_division",
        lambda x, y, mode=mode: torch.div(x, y, rounding_mode=mode),
        tensor([100_000_007, -(2**60) - 1, 7]),
        tensor([2, 2, -2]),
    )
example(
    "floor_division",
    torch.floor_divide,
    tensor([1.0, -1.0, 0.0, 3.0]),
    tensor([0.1, INF, 0.0, 0.0]),
)
example("floor_division", lambda x: x // 2.5, tensor([7, -7]))
example("size_division", lambda x: x * ((len(x) - 10) // 3), ramp(5), then=[ramp(3)], axes=[0])
example("float_remainder", torch.remainder, tensor([1e9, 0.5, -1.0]), tensor([7.0, INF, 3.0]))
example(
    "size_remainder",
    lambda i: i % len(i),
    tensor([7, -1, 9]),
    then=[tensor([7, -1, 9, 4])],
    axes=[0],
)
example("integer_power", torch.pow, tensor([3, 2, -1, 1, 7]), tensor([39, -1, -3, -2, 70]))
example("half_scalar", lambda x: (x * 1e-8, x / 70000.0), tensor([60000.0]).half())
example(
    "rounded_integers", lambda x: (x.floor(), x.ceil(), x.round(), x.trunc()), tensor([2**60 + 1])
)
example("round_decimals", lambda x: x.round(decimals=-3) - x, torch.arange(500.0, 99999, 1000))
example("sign_of_nan", torch.sign, tensor([NAN, -2.0, 0.0]))
example("sign_of_nan", torch.heaviside, tensor([NAN, -2.0, 0.0]), ramp(3))
example("sign_of_nan", torch.angle, tensor([NAN, -2.0, 0.0]))
example(
    "infinite_double", lambda x: (x.isinf(), x.isposinf(), x.isneginf()), doubles(1e300, INF, -INF)
)
example("closeness", lambda x, y: torch.isclose(x, y, rtol=0.1), tensor([100, 3]), tensor([105, 5]))
example(
    "ignored_addend",
    lambda c, a: torch.baddbmm(c, a, a, beta=0),
    torch.full((1, 2, 2), NAN),
    ramp(1, 2, 2),
)
example(
    "integer_argument",
    lambda a: torch.addbmm(a[0], a, a, beta=2.5, alpha=1.5),
    ramp(2, 2, 2, dtype=torch.int8),
)
example("integer_argument", torch.special.erf, tensor([0, 1]))

# ---- Functions

example("log_sigmoid", F.logsigmoid, tensor([-200.0, 1.0, INF, -INF]))
example("small_argument", lambda x: x.log1p() * 1e9, tensor([1e-9, -1.0, INF, 0.0, 2.0]))
example("small_argument", lambda x: x.expm1() * 1e9, tensor([1e-9, -INF, INF, 0.0, 2.0]))
for function in torch.logaddexp, torch.logaddexp2:
    example(
        "log_of_sum",
        function,
        tensor([200.0, -200.0, INF, -INF]),
        tensor([199.0, -200.0, INF, -INF]),
    )
example("log_of_sum", lambda x: x.logcumsumexp(1), tensor([[-200.0, 0.0, INF], [-INF, 1.0, 2.0]]))
example("erfc_tail", torch.special.erfcx, tensor([-1.0, 2.6, 12.0]))
example("erfc_tail", lambda x: x.erfc().log(), tensor([-1.0, 2.6, 6.0]))
example(
    "atan2",
    torch.atan2,
    tensor([0.0, -0.0, 0.0, 1.0, INF, NAN]),
    tensor([-1.0, -1.0, -0.0, -0.0, -INF, 1.0]),
)
example("nan_argument", lambda x: x.logit(0.2), tensor([NAN, 0.1, 0.5]))
example("nan_argument", torch.xlogy, tensor([0.0, 0.0, 2.0]), tensor([NAN, 0.0, 3.0]))
example("elu_input_scale", lambda x: aten.elu(x, 1.0, 1.0, 2.0), ramp(4))

# ---- Reductions

example("scalar_reduction", lambda x: (x.amax(0), x.prod(0), x.all(0), x.any(-1)), tensor(2.0))
example("scalar_reduction", lambda x: x.topk(1), tensor(2.0))
example("absent_dims", lambda x: (x.any(()), x.all(())), tensor([True, False]))
example("absent_dims", lambda x: (x.amax(), x.amin(keepdim=True)), ramp(2, 3))
example("absent_dims", lambda x: x.argmax(keepdim=True), ramp(2, 3))
example("absent_dims", lambda x: torch.linalg.vector_norm(x, keepdim=True), ramp(2, 3))
example("empty_reduction", lambda x: (x.any(), x.any(1)), ramp(2, 0))
example("empty_reduction", lambda x: x.mean(1).nan_to_num(5), ramp(2, 0))
example("dtype_first", lambda x: x.mean(1, dtype=torch.float32), tensor([[1, 2]]))
example("dtype_first", lambda x: x.mean(dim=None, keepdim=True), ramp(2, 3))
example(
    "dtype_first",
    lambda x: (x.softmax(0, torch.float32), x.log_softmax(0, torch.float32)),
    tensor([1, 2]),
)
example("variance", lambda x: x.var(0, correction=5), ramp(3))
example(
    "stable_sort",
    lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)),
    tensor([2, 1, 2, 1]),
)
example(
    "unique_consecutive",
    lambda x: x.unique_consecutive(True, True),
    tensor([[1.0, 1.0], [2.0, 1.0]]),
)
example(
    "unique_consecutive",
    lambda x: x.unique_consecutive(True, True, 1),
    tensor([[1, 1, 1], [2, 2, 3]]),
)
example("counting", lambda i, w: i.bincount(w, 5), tensor([0, 2, 2]), ramp(3))
example("counting", lambda x: x.histc(4), ramp(9))

# ---- Indexing

example("diagonal", lambda x: x.diagonal(), tensor([[1.0, -INF], [2.0, 3.0]]))
example("diagonal", lambda x: x.diagonal_scatter(x[0, :2], 1), ramp(3, 3))
for reduce, include_self in ("mean", False), ("mean", True), ("amax", False):
    example(
        "scatter",
        lambda x, i, v, r=reduce, s=include_self: x.scatter_reduce(0, i, v, r, include_self=s),
        ramp(3),
        tensor([0, 0, 1]),
        tensor([2.0, 6.0, -INF]),
    )
example(
    "scatter",
    lambda x, i, v: x.scatter_reduce(0, i, v, "mean"),
    tensor([0, 1]),
    tensor([0, 0]),
    tensor([-2, -6]),
)
example(
    "scatter",
    lambda x, i: (x.scatter(0, i, x * 2), x.scatter_add(0, i, x)),
    ramp(4),
    tensor([2, 0]),
)
example("scatter", lambda x, i: x.scatter(0, i, 2.5, reduce="multiply"), ramp(4), tensor([2, 0]))
MASK = tensor([True, False, True])
example("mask_among_indices", lambda x, m, i: x[m, i], ramp(3, 4), MASK, tensor([3]))
example("mask_among_indices", lambda x, m: assigned(x, (slice(None), m), 9.0), ramp(2, 3), MASK)
example("scalar_index", torch.nonzero, tensor(2.0))
example("scalar_index", torch.take, ramp(2, 3), tensor(-2))
example(
    "repeat_interleave",
    lambda x: x.repeat_interleave(x.shape[1], 0),
    ramp(3, 4),
    then=[ramp(3, 2)],
    axes=[1],
)
example(
    "repeat_interleave",
    lambda x, n: x.repeat_interleave(n, 0, output_size=3),
    ramp(3),
    tensor([2, 0, 1]),
)
for right in False, True:
    example(
        "bucketize",
        lambda x, b, right=right: torch.bucketize(x, b, right=right),
        ramp(3),
        torch.arange(3.0),
        then=[ramp(9), torch.arange(-3.0, 17.0)],
        axes=True,
    )

# ---- Shapes

example("empty_result", lambda x: F.pixel_unshuffle(x, 1), ramp(1, 0, 1, 1))
example("empty_result", lambda x: torch.cat([x, x]), ramp(0))
example("empty_result", lambda x, e: torch.cat([x, e, x], 1), ramp(2, 2), ramp(0))
example("empty_result", lambda x: F.group_norm(x, 1), ramp(0, 2))
example(
    "empty_result", lambda x: aten.native_group_norm(x, None, None, 0, 2, 1, 1, 1e-5), ramp(0, 2)
)
example("squeeze", lambda x: x.squeeze(1), ramp(2, 3))
example("broadcast_copy", lambda x, y: x.clone().copy_(y), ramp(2, 3), ramp(3))
example("broadcast_copy", lambda x: x.clone().copy_(3), ramp(2, 3))
example("as_strided", lambda x: x.t().as_strided((2, 2), (1, 2)), ramp(2, 3))
example("as_strided", lambda x: x[1:].as_strided((2,), (1,), 4), ramp(3, 3))
example(
    "dynamic_roll",
    lambda x: (x.roll(len(x) // 2, 0), x.roll(len(x))),
    ramp(4, 2),
    then=[ramp(7, 2)],
    axes=[0],
)
for mode, pads in ("replicate", (-4, 5)), ("reflect", (-3, 3)):
    example("padding", lambda x, m=mode, p=pads: F.pad(x, p, m), ramp(1, 2, 4))
example("padding", lambda x: F.pad(x, (1, 2), "circular"), ramp(0, 2, 4))
example("unfold", lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)), ramp(2, 4, 5))

# ---- Making tensors

example("arange", lambda: torch.arange(0.1, 1.1, 1.0))
example("arange", lambda: torch.arange(2**24 + 1, 2**24 + 5, 2, dtype=torch.int32))
example(
    "window",
    lambda: (torch.hamming_window(6), torch.hann_window(1), torch.blackman_window(5, False)),
)
example("random_draws", lambda x: x.clone().normal_(), tensor(1.0))
example("random_draws", lambda x: torch.multinomial(x, 1), torch.ones(3))
example("random_draws", lambda x: torch.normal(0.0, x), torch.ones(2))
example("random_draws", lambda x: x.clone().geometric_(0.3), tensor([1, 2]))
example("integer_argument", lambda x: torch.linspace(4.3, x, 50, dtype=torch.int64), tensor(-3))
example("random_draws", lambda x: torch.randn_like(x, dtype=torch.bfloat16).float(), ramp(4))
example("full_dropout", lambda x: F.dropout(x, 1.0, True), ramp(3))

# ---- Layers

example("short_lists", lambda x: F.conv2d(x, x[:, :, :2, :2], None, [2], [1]), ramp(1, 1, 4, 4))
example("short_lists", lambda x: F.max_pool2d(x, [2], [1]), ramp(1, 1, 4, 4))
example(
    "conv_padding",
    lambda x, w: F.conv_transpose1d(x, w, w[0, :, 0], 1, 1, 2, 1, 3),
    ramp(1, 2, 4),
    ramp(2, 2, 2),
)
example("linear_of_a_vector", lambda x, w: F.linear(x, w, w[0]), ramp(2, 2, 3), ramp(3))
example(
    "batch_statistics",
    lambda x, m: (F.batch_norm(x, m, m + 5, m + 1, m + 2, True), m),
    ramp(4, 2, 3),
    tensor([1.0, 2.0]),
)
example(
    "batch_statistics",
    lambda x, m: torch.native_batch_norm(x, m, m, m, m, False, 0.1, 1e-5),
    ramp(4, 2),
    tensor([1.0, 2.0]),
)
example(
    "resized_bytes",
    lambda x: F.interpolate(x, (1, 4), mode="bicubic"),
    tensor([[[[0, 255]]]], dtype=torch.uint8),
)
for mode in "bilinear", "bicubic":
    example(
        "resize_factor",
        lambda x, m=mode: F.interpolate(x, None, 0.5, m, antialias=True),
        ramp(1, 1, 5, 5),
    )
    example(
        "antialiased_corners",
        lambda x, m=mode: F.interpolate(x, (3, 9), None, m, True, antialias=True),
        ramp(1, 1, 7, 6),
    )
example("resize_factor", lambda x: F.interpolate(x, scale_factor=0.29), ramp(1, 1, 100))
example(
    "fake_quantize",
    lambda x: torch.fake_quantize_per_tensor_affine(x, 0.5, 0, -8, 7),
    ramp(6) * 1.1,
)
example(
    "fake_quantize",
    lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s, z, 0, 0, 1023),
    ramp(2, 3) * 1.1,
    tensor([0.5, 0.01]),
    tensor([1, 400], dtype=torch.int32),
)
example(
    "quantize_range",
    lambda x: torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.5, 0, -8, 7, torch.int8),
    ramp(6),
)
example("average_divisor", lambda x: F.avg_pool2d(x, 2, divisor_override=1), torch.ones(1, 1, 2, 2))
example("average_divisor", lambda x: F.avg_pool2d(x, 2, 2, 1, True, False), ramp(1, 3, 4))
example(
    "average_divisor",
    lambda x: F.avg_pool2d(x, 3, 2, 1, True, True, 5),
    ramp(2, 1, 4, 5),
    then=[ramp(2, 1, 7, 6)],
    axes=[2, 3],
)
example("last_window", lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), ramp(1, 1, 3, 3))
example(
    "last_window",
    lambda x: F.max_pool2d(x, 2, (2, 3), 1, 1, True, True),
    torch.arange(30.0).view(2, 3, 5),
)
for pool in F.adaptive_avg_pool2d, F.adaptive_max_pool2d:
    example(
        "adaptive_pooling",
        lambda x, pool=pool: pool(x, (3, 2)),
        ramp(1, 2, 6, 8),
        then=[ramp(1, 2, 10, 11)],
        axes=[2, 3],
    )
attend = F.scaled_dot_product_attention
example("attention", lambda x: attend(x, x, x, is_causal=True), ramp(2, 3, 4))
example("attention", lambda x: attend(x, x, x, scale=-0.5), ramp(1, 2, 3, 4))
example("attention", lambda q, x: attend(q, x, x, enable_gqa=True), ramp(4, 3, 4), ramp(2, 3, 4))

torch.manual_seed(0)
for fix, layer in [
    ("dynamic_size", nn.LSTM(2, 3, 2, bidirectional=True)),
    ("dynamic_size", nn.GRU(2, 3)),
    ("recurrent_layer", nn.LSTM(2, 4, proj_size=3)),
    (
        "recurrent_layer",
        nn.LSTM(2, 4, 2, bias=False, batch_first=True, bidirectional=True, proj_size=3),
    ),
    ("recurrent_layer", nn.RNN(2, 3, 2, bidirectional=True)),
    ("recurrent_layer", nn.RNN(2, 3, nonlinearity="relu", bias=False, batch_first=True)),
]:
    example(fix, layer, ramp(4, 3, 2) / 5, then=[ramp(7, 5, 2) / 5], axes=[0, 1], layer=layer)
