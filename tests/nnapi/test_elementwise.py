import operator

import pytest
import torch
import torch.ao.nn.intrinsic.quantized as nniq
import torch.ao.nn.quantized as nnq
import torch.nn.functional as F
from torch import nn

from nnapi.conversion import check, check_fixed_and_flexible, flexible, operations, resized, sample

Q = torch.ops.quantized

ANY_TYPE = {
    "relu": torch.relu,
    "relu_": lambda x: x.clone().relu_(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardtanh": nn.Hardtanh(),
    "relu6 layer": nn.ReLU6(),
    "relu6 layer in place": nn.ReLU6(inplace=True),
    "hardtanh of any range": nn.Hardtanh(-0.5, 2.25),
    "integer bounds": lambda x: F.hardtanh(x, 0, 6),
    "clamp": lambda x: x.clamp(-2, 1),
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu": nn.LeakyReLU(0.2),
    "detach": lambda x: x.detach().relu(),
    "to cpu": lambda x: x.to("cpu").relu(),
    "contiguous": lambda x: x.contiguous(memory_format=torch.channels_last).relu(),
}
FLOAT_ONLY = {
    "relu6": F.relu6,
    "lower bound": lambda x: x.clamp(min=0.5),
    "upper bound": lambda x: x.clamp(max=-1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max_(1),
    "crossed bounds": lambda x: x.clip(1, -1),
    "hardswish": F.hardswish,
    "hardswish_": nn.Hardswish(inplace=True),
    "hardsigmoid_": nn.Hardsigmoid(inplace=True),
    "silu": F.silu,
    "elu": nn.ELU(0.7),
    "max and min": lambda x: torch.max(x, -x) + torch.min(x, 2 * x),
    "elu with a negative alpha": nn.ELU(-0.7),
    "exp and log": lambda x: (x.exp() + 1).log(),
    "roots": lambda x: x.abs().sqrt() + (x * x + 1).rsqrt(),
    "floor and neg": lambda x: (-x).floor(),
    "one slope": nn.PReLU(),
    "times an integer": lambda x: x * 2,
    "plus a float": lambda x: x + 1.5,
    "from a number": lambda x: 2 - x,
    "rsub with alpha": lambda x: torch.rsub(x, 2, alpha=3),
    "under a number": lambda x: 3 / x,
    "over a number": lambda x: x / 4,
    "a tensor of rank 0": lambda x: torch.tensor(2.5, dtype=torch.float64) * x,
    "alpha": lambda x: torch.sub(x, x.relu(), alpha=0.5),
    "in place": lambda x: (x + 1).mul_(x).sub_(2).div_(4).tanh_(),
    "over a size": lambda x: x / x.size(1),
    "less its mean": lambda x: x - x.mean(),
    "extremes": lambda x: torch.maximum(x, -x) - torch.minimum(x, x * x),
    "through int32": lambda x: (x * 3).to(torch.int32).float(),
    "dropout": lambda x: F.dropout(x, 0.5, training=False) + 1,
}
QUANTIZED_ONLY = {
    "dequantize": torch.dequantize,
    "relu6": nnq.ReLU6(),
    "relu6 in place": lambda x: (nnq.ReLU6(inplace=True)(x), x)[1],
    "hardswish": nnq.Hardswish(0.03, 20),
    "sigmoid": nnq.Sigmoid(1 / 256, 0),
    "sigmoid on another grid": nnq.Sigmoid(0.005, 10),
    "leaky_relu": nnq.LeakyReLU(0.04, 60, 0.3),
    "softmax": nnq.Softmax(1, 1 / 256, 0),
    "softmax on another grid": nnq.Softmax(-1, 0.005, 3),
    **{f"plus {n}": lambda x, n=n: Q.add_scalar(x, n) for n in (1.02, 9.0, -9.0)},
    **{f"times {n}": lambda x, n=n: Q.mul_scalar(x, n) for n in (2.5, 0.0, -3.0)},
}


@pytest.mark.parametrize("name", ANY_TYPE)
def test_functions_of_either_type(name, nhwc, quantized):
    check_fixed_and_flexible(ANY_TYPE[name], sample(2, 3, 4, 5, nhwc=nhwc, quantized=quantized))


@pytest.mark.parametrize("name", FLOAT_ONLY)
def test_functions_of_floats(name, nhwc):
    check_fixed_and_flexible(FLOAT_ONLY[name], sample(2, 3, 4, 5, nhwc=nhwc))


@pytest.mark.usefixtures("desktop_engine")
@pytest.mark.parametrize("name", QUANTIZED_ONLY)
def test_functions_of_quantized_tensors(name, nhwc):
    check_fixed_and_flexible(QUANTIZED_ONLY[name], sample(2, 3, 4, 5, nhwc=nhwc, quantized=True))


def test_quantize(nhwc):
    check_fixed_and_flexible(nnq.Quantize(0.04, 99, torch.quint8), sample(2, 3, 4, 5, nhwc=nhwc))


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("axis", range(-4, 4))
def test_softmax_over_each_axis(softmax, axis, nhwc):
    check_fixed_and_flexible(
        lambda x: softmax(x, axis),
        sample(2, 3, 4, 5, nhwc=nhwc),
        stock_is="wrong" if nhwc and axis % 4 else "right",
    )


def broadcastable(rng, full):
    shape = [rng.choice([1, size, size]) for size in full][rng.choice([0, 0, 0, 1, 2, 3]) :]
    return sample(*shape, nhwc=len(shape) == 4 and rng.random() < 0.5)


@pytest.mark.parametrize("combine", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_broadcasts_of_any_ranks_and_layouts(combine, rng):
    for _ in range(12):
        a, b = (broadcastable(rng, (2, 3, 4, 5)) for _ in range(2))
        check(combine, a, b)
        check(combine, a, b, declared=[flexible(a), rng.choice([b, flexible(b, 0)])])
        check(lambda x, b=b: combine(x, b), a)
        check(lambda x, a=a: combine(a, x), b)


def test_a_flexible_size_may_turn_out_to_be_one():
    a, b = sample(3, 4), sample(3, 4)
    others = [[sample(1, 4), sample(5, 4)], [sample(5, 1), sample(1, 2)]]
    check(torch.add, a, b, declared=[flexible(a), flexible(b)], others=others, stock_is="right")


def test_a_gate_in_the_other_layout_with_a_flexible_batch():
    image, gate = sample(3, 2, 4, 5, nhwc=True), sample(3, 2, 1, 1)
    check(torch.mul, image, gate, stock_is="right")
    check(
        torch.mul, image, gate, declared=[flexible(image, 0), flexible(gate, 0)], stock_is="wrong"
    )


@pytest.mark.parametrize(
    ("function", "stock_is"),
    [
        (torch.add, "right"),
        (torch.mul, "right"),
        (torch.div, "wrong"),
        (lambda a, b: a // b, "refuses"),
        (lambda a, b: torch.div(a, b, rounding_mode="floor"), "refuses"),
        (lambda a, b: a * 0.5 + b, "refuses"),
        (lambda a, b: torch.add(a, b, alpha=3) - 2, "refuses"),
        (lambda a, b: (a + b).float(), "wrong"),
        (lambda a, b: (a + b).type_as(torch.ones(1)), "refuses"),
        (lambda a, b: a.relu() + b.clamp(-1, 2), "refuses"),
        (lambda a, b: a.clamp(-1.5, 2) + b.sigmoid(), "refuses"),
    ],
)
def test_integers_are_promoted_as_in_torch(function, stock_is):
    a = torch.tensor([[7, -7, 0], [9, -1, 2**20]], dtype=torch.int32)
    b = torch.tensor([[2, 2, 5], [-4, -3, 7]], dtype=torch.int32)
    check(function, a, b, stock_is=stock_is)


def test_a_cast_to_int32_is_kept():
    serialized = check(lambda x: (x + x).int(), sample(7), stock_is="wrong")
    assert operations(serialized) == ["ADD", "CAST"]


@pytest.mark.parametrize("combine", [Q.add, Q.add_relu, Q.mul, Q.mul_relu])
def test_quantized_arithmetic(combine, nhwc):
    a = sample(2, 3, 4, 5, nhwc=nhwc, quantized=True)
    b = sample(2, 3, 4, 5, nhwc=nhwc, quantized=True, scale=0.03, zero_point=140)
    check(lambda a, b: combine(a, b, 0.1, 100), a, b)
    check(lambda a, b: combine(a, b, 0.1, 100), a, b, declared=[flexible(a), flexible(b)])
    check(lambda a: combine(a, b, 0.1, 100), a)


def test_a_quantized_product_on_a_fine_grid_goes_through_floats():
    x = sample(3, 40, quantized=True, scale=1.0)
    serialized = check(lambda x: Q.mul(x, x, 0.25, 0), x, stock_is="wrong")
    assert operations(serialized) == ["DEQUANTIZE", "DEQUANTIZE", "MUL", "QUANTIZE"]


@pytest.mark.usefixtures("desktop_engine")
@pytest.mark.parametrize("scale", [0.001, 1 / 256, 1 / 256 + 1e-12, 1 / 255])
def test_a_quantized_hardswish_on_a_fine_grid_goes_through_floats(scale):
    x = sample(3, 40, quantized=True, scale=0.5)
    serialized = check(lambda x: Q.hardswish(x, scale, 100), x)
    through_floats = ["DEQUANTIZE", "HARD_SWISH", "QUANTIZE"]
    assert operations(serialized) == (["HARD_SWISH"] if scale == 1 / 255 else through_floats)


def with_statistics(norm):
    for vector in (norm.weight, norm.bias, norm.running_mean):
        if vector is not None:
            vector.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm(affine, nhwc):
    norm = with_statistics(nn.BatchNorm2d(3, affine=affine))
    check_fixed_and_flexible(norm, sample(2, 3, 4, 5, nhwc=nhwc), axes=(0, 2, 3))


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5)])
def test_batch_norm_and_slopes_below_rank_4(shape):
    slopes = nn.PReLU(3)
    slopes.weight.data.normal_()
    check(nn.Sequential(with_statistics(nn.BatchNorm1d(3)), slopes), sample(*shape))


@pytest.mark.parametrize("layer", [nnq.BatchNorm2d, nniq.BNReLU2d])
def test_quantized_batch_norm(layer, nhwc):
    norm = with_statistics(layer(3))
    norm.scale, norm.zero_point = torch.tensor(0.07), torch.tensor(110)
    check_fixed_and_flexible(norm, sample(2, 3, 4, 5, nhwc=nhwc, quantized=True), axes=(0, 2, 3))


def test_a_slope_for_each_channel(nhwc):
    slopes = nn.PReLU(3)
    slopes.weight.data.normal_()
    x = sample(2, 3, 3, 3, nhwc=nhwc)
    check_fixed_and_flexible(slopes, x, axes=(0, 2, 3), stock_is="right" if nhwc else "refuses")
    check(slopes, x, declared=[flexible(x)], others=[[resized(x, (1, 3, 2, 5))]])


SLOPES = torch.quantize_per_tensor(torch.tensor([0.1, -0.5, 0.0, 1.5]), 0.01, 60, torch.quint8)
QUANTIZED_FORMS = {
    "elu": lambda x: Q.elu(x, 0.04, 30, 0.7),
    "prelu": lambda x: Q.prelu(x, SLOPES, 0.06, 100),
    "clamp": lambda x: Q.clamp(x, -1, 2.5),
    "matmul": lambda x: Q.matmul(x, x.mT, 0.3, 90),
    "add_scalar_relu": lambda x: Q.add_scalar_relu(x, 0.5),
    "mul_scalar_relu": lambda x: Q.mul_scalar_relu(x, 1.5),
}


@pytest.mark.parametrize("name", QUANTIZED_FORMS)
def test_more_quantized_forms(name, nhwc):
    x = sample(2, 4, 3, 5, nhwc=nhwc, quantized=True)
    check_fixed_and_flexible(QUANTIZED_FORMS[name], x, axes=(0, 2, 3))


BOUND = torch.tensor([-1.0, 0.5, 2.0]).view(3, 1, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(min=BOUND),
        lambda x: x.clamp(max=BOUND),
        lambda x: x.clamp(BOUND, -BOUND),
        lambda x: x.clamp_min(x.mean(1, True)).clamp_max(BOUND.int()),
        lambda x: (x + 1).clip_(-x, torch.tensor(1.5)),
        lambda x: x.int().clamp(BOUND.int(), BOUND + 1),
        lambda x: x.int().clamp(min=BOUND.int()),
        lambda x: x.mean((0, 2, 3)).view(3, 1, 1).clamp(max=x),
        lambda x: (x * 3).clamp(max=x.size(2)),
    ],
)
def test_clamp_between_tensors(function, nhwc):
    check_fixed_and_flexible(function, sample(2, 3, 4, 5, nhwc=nhwc), axes=(0, 2, 3))
