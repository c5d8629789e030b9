"""Converts a function, and holds the result against eager PyTorch and against stock."""

import torch
from torch.backends._nnapi import serializer as stock

from lowerkit import nnapi, to_numpy
from lowerkit.nnapi._simulator.decoding import decode

SCALE, ZERO_POINT = 0.05, 120


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def sample(*shape, nhwc=False, quantized=False, scale=SCALE, zero_point=ZERO_POINT):
    tensor = 2 * torch.randn(shape)
    if quantized:
        tensor = torch.quantize_per_tensor(tensor, scale, zero_point, torch.quint8)
    tensor.nnapi_nhwc = nhwc
    return tensor


def resized(tensor, shape):
    """A sample of the same kind. With sizes of 0, it declares them flexible."""
    grid = (tensor.q_scale(), tensor.q_zero_point()) if tensor.is_quantized else (None, None)
    result = sample(*shape, quantized=tensor.is_quantized, scale=grid[0], zero_point=grid[1])
    result = result if tensor.is_quantized else result.to(tensor.dtype)
    result.nnapi_nhwc = getattr(tensor, "nnapi_nhwc", False)
    return result


def flexible(tensor, *axes):
    axes = axes or range(tensor.ndim)
    return resized(tensor, [0 if axis in axes else size for axis, size in enumerate(tensor.shape)])


def traced(function, *inputs):
    with torch.no_grad():
        copies = tuple(tensor.clone() for tensor in inputs)
        return torch.jit.trace(Function(function).eval(), copies, check_trace=False)


def scripted(model, **options):
    return torch.jit.freeze(torch.jit.script(model.eval()), **options)


def frozen(function, *inputs):
    return torch.jit.freeze(traced(function, *inputs))


def convert(function, *inputs, **options):
    return nnapi.serialize_model(frozen(function, *inputs), inputs, **options)


def operations(serialized):
    buffers = [to_numpy(weight).reshape(-1).view("u1") for weight in serialized[1]]
    return [step.name for step in decode(serialized[0].tobytes(), buffers).operations]


def assert_matches_eager(serialized, function, *inputs, steps=1):
    """Quantized results may be `steps` apart, since the two round at other points."""
    with torch.no_grad():
        expected = function(*(tensor.clone() for tensor in inputs))
    actual = nnapi.run(serialized, *inputs)
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        if theirs.is_quantized:
            torch.testing.assert_close(ours.q_scale(), theirs.q_scale(), atol=0, rtol=1e-6)
            assert ours.q_zero_point() == theirs.q_zero_point()
            pair = ours.int_repr().int(), theirs.int_repr().int()
            torch.testing.assert_close(*pair, atol=steps, rtol=0)
        else:
            torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5, equal_nan=True)


def assert_same_bytes(ours, theirs):
    assert ours[0] == theirs[0]
    for mine, stocks in zip(ours[1], theirs[1], strict=True):
        assert (mine.dtype, mine.shape) == (stocks.dtype, stocks.shape)
        assert mine.is_contiguous()
        assert to_numpy(mine).tobytes() == to_numpy(stocks).tobytes()
        if mine.is_quantized:
            assert (mine.q_scale(), mine.q_zero_point()) == (
                stocks.q_scale(),
                stocks.q_zero_point(),
            )
    assert (ours[2], ours[3], ours[5]) == (theirs[2], theirs[3], theirs[5])
    if theirs[4][0] == "return [":
        assert ours[4] == theirs[4]


def stock_verdict(module, declared, function, inputs, steps):
    """What stock does with the model, and its result if it has one."""
    try:
        theirs = stock.serialize_model(module, declared)
    except Exception:
        return "refuses", None
    try:
        assert_matches_eager(theirs, function, *inputs, steps=steps)
    except (AssertionError, ValueError):
        return "wrong", theirs
    return "right", theirs


def check(function, *inputs, declared=None, others=(), stock_is=None, steps=1):
    """We must match eager, on `others` too, and have stock's bytes wherever it matches as well."""
    module, declared = frozen(function, *inputs), declared or inputs
    ours = nnapi.serialize_model(module, declared)
    for example in [inputs, *others]:
        assert_matches_eager(ours, function, *example, steps=steps)
    verdict, theirs = stock_verdict(module, declared, function, inputs, steps)
    assert stock_is in (None, verdict)
    if verdict == "right":
        assert_same_bytes(ours, theirs)
    return ours


def check_fixed_and_flexible(function, x, *, axes=(), growth=1, **options):
    """Also converts with flexible sizes, and runs that model at two sizes."""
    serialized = check(function, x, **options)
    declared = flexible(x, *axes)
    larger = [
        size + growth * (not fixed) for size, fixed in zip(x.shape, declared.shape, strict=True)
    ]
    options.pop("stock_is", None)
    check(function, x, declared=[declared], others=[[resized(x, larger)]], **options)
    return serialized
