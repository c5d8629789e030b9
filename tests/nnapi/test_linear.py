import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnapi.conversion import check, check_fixed_and_flexible, flexible, operations, sample

INPUTS = [((5,), False), ((3, 5), False), ((2, 3, 5), False), ((2, 3, 4, 5), False)]
INPUTS.append(((2, 3, 4, 5), True))


@pytest.mark.parametrize(("shape", "is_nhwc"), INPUTS)
@pytest.mark.parametrize("bias", [False, True])
def test_linear(shape, is_nhwc, bias):
    x = sample(*shape, nhwc=is_nhwc)
    check(nn.Linear(5, 6, bias), x, stock_is="right" if bias and x.ndim == 2 else "refuses")
    check(nn.Linear(5, 6, bias), x, declared=[flexible(x)])
    check(nn.Linear(5, 6, bias), x, declared=[flexible(x, 0)])


@pytest.mark.parametrize(("shape", "is_nhwc"), INPUTS[1:])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "kind", [torch.ao.nn.quantized.Linear, torch.ao.nn.intrinsic.quantized.LinearReLU]
)
def test_quantized_linear(shape, is_nhwc, bias, kind):
    layer = kind(5, 6)
    weight = torch.quantize_per_tensor(torch.randn(6, 5), 0.02, -4, torch.qint8)
    layer.set_weight_bias(weight, torch.randn(6) if bias else None)
    layer.scale, layer.zero_point = 0.1, 125
    check_fixed_and_flexible(layer, sample(*shape, nhwc=is_nhwc, quantized=True), axes=(0,))


@pytest.mark.parametrize("bias_shape", [(4,), (1,), (3, 4), (3, 1)])
@pytest.mark.parametrize("factors", [{}, {"alpha": 2}, {"beta": 0.5, "alpha": -1}, {"beta": 0}])
def test_addmm(bias_shape, factors):
    bias, weight = torch.randn(bias_shape), torch.randn(5, 4)
    check(lambda x: torch.addmm(bias, x, weight, **factors), sample(3, 5))


def test_weights_that_are_inputs():
    check(F.linear, sample(2, 3, 5), sample(4, 5), sample(4))
    check(torch.addmm, sample(4), sample(3, 5), sample(5, 4))


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((2, 3, 4), (2, 4, 5)),
        ((2, 6, 3, 4), (2, 6, 4, 5)),
        ((2, 1, 3, 4), (6, 4, 5)),
        ((3, 4), (2, 4, 5)),
        ((4,), (2, 4, 5)),
        ((4,), (4, 5)),
        ((2, 3, 4), (4,)),
    ],
    ids=str,
)
def test_matrix_products(shapes, nhwc):
    a, b = (sample(*shape, nhwc=nhwc and len(shape) == 4) for shape in shapes)
    check(torch.matmul, a, b)
    check(torch.matmul, a, b, declared=[flexible(a), flexible(b)])
    check(lambda x: x @ b, a)
    check(lambda x: a @ x, b)


def test_only_batches_need_the_newest_operation():
    assert operations(check(torch.mm, sample(3, 4), sample(4, 5)))[-1] == "FULLY_CONNECTED"
    assert operations(check(torch.bmm, sample(2, 3, 4), sample(2, 4, 5))) == ["BATCH_MATMUL"]


def test_attention_with_a_flexible_length():
    project = nn.Linear(8, 24).requires_grad_(False)

    def attend(x):
        heads = (part.view(x.size(0), -1, 2, 4).transpose(1, 2) for part in project(x).chunk(3, -1))
        query, key, value = heads
        mixed = (query @ key.mT / 2).softmax(-1) @ value
        return mixed.transpose(1, 2).reshape(x.shape)

    check_fixed_and_flexible(attend, sample(2, 5, 8), axes=(0, 1))
