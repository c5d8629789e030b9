"""Chosen cases: those whose bytes stay stock's, those that are mended, and those that are refused.
Between them they reach every rule."""

import math

import torch
from torch import float16, float64, int8, int16, int32, int64, uint8

from lowerkit.onnx import symbolic_opset13
from opset13 import oracle
from opset13.oracle import Case, Input


def traced(code, *inputs, opset=13, probed=True):
    """An input is an Input, or the shape of a float32 one."""
    inputs = tuple(each if isinstance(each, Input) else Input(each) for each in inputs)
    return Case(code, inputs, opset=opset, probed=probed)


def scripted(code, *inputs):
    return Case(code, traced(code, *inputs).inputs, scripted=True)


def counts(*shape, dtype=int64):
    return Input(shape, dtype, (0, 1, 2, 3))


def mask(*shape):
    return Input(shape, torch.bool, (0, 1))


PER_TENSOR = "torch.fake_quantize_per_tensor_affine"
PER_CHANNEL = "torch.fake_quantize_per_channel_affine"
RAMP = Input((3, 4), values=tuple(range(-70, 70, 3)))
SCALES = Input((3,), values=(0.5, 2))
ONE_SCALE = Input((1,), values=(0.5, 2))
# With a dynamic size, this leaves x a rank that only a run can tell.
ANY_RANK = "x = x.squeeze()"
# Shape inference knows none of the sizes after this.
PADDED = "x = torch.nn.functional.pad(x, (1, 1))"
# This refuses an input whose last size is not known at export.
POOL = "torch.nn.functional.adaptive_avg_pool1d"

KEPT = [
    traced("x.softmax(-1)", ("2a", "3b")),
    traced("x.log_softmax(0, dtype=torch.float32)", (2, 3), opset=20),
    traced("torch.frobenius_norm(x, [-1], True)", ("2a", 3)),
    traced("torch.frobenius_norm(x, [])", (2, 3)),
    traced("torch.norm(x, 'fro', [0, 1], True)", (2, 3)),
    traced("x.sum()", Input(("2a", 3), int32)),
    traced("x.sum(None, True)", (2, 3)),
    traced("x.sum([0, -1], dtype=torch.int8)", counts(2, 3, 4)),
    traced("x.split(2, 1)", ("2a", 5)),
    traced("x.split(3, -1)", (2, 6), opset=18),
    traced("x.split(1)", ("3a",)),
    traced("x.split([1, 4])", ("5a",)),
    traced("x.split([1, x.size(0) - 1])", ("5a",)),
    traced("torch.unsafe_split(x, x.size(0), 1)", ("2a", 6)),
    traced("torch.unsafe_split_with_sizes(x, [2, 3])", (5,)),
    scripted("x.split(2)", (5, "2a")),
    traced("x.tensor_split(3, -1)", (2, "5a")),
    traced("x.tensor_split([1, -1])", (5, 2)),
    scripted("x.tensor_split(y)", ("5a",), counts("2b")),
    traced("x.unbind(-1)", ("2a", 3)),
    scripted("x.unbind(0)", ("2a", 3)),
    traced("x.unsafe_chunk(2, 1)", ("2a", 5)),
    traced("x.nonzero(as_tuple=True)", ("2a", 3)),
    traced("torch.where(x)", (2, 3)),
    traced("torch.where(x, y, 0.5)", mask("2a", 3), (3,)),
    traced("torch.where(x, y, z)", mask(), (), ()),
    traced("torch.where(x, x.size(0) * 2, y)", mask("2a"), Input((), int32)),
    traced("torch.where(x, y, x.size(0) / 4)", mask(2), Input((), float16)),
    scripted("torch.where(x, y, z)", mask(3), Input((3,), int32), Input((3,), float16)),
    scripted("torch.where(x, 0.5, y)", mask(3), Input((3,), int32)),
    scripted("torch.where(x, 2, y)", mask(3), Input((3,), int32)),
    traced(f"{PER_TENSOR}(x, 0.5, 3, 0, 255)", RAMP),
    traced(f"{PER_TENSOR}(x, 0.5, 3, 0, 127)", RAMP),
    traced(f"{PER_CHANNEL}(x, y, z, 0, -128, 127)", RAMP, SCALES, counts(3, dtype=int32)),
    traced("x.unflatten(1, (2, -1))", (2, 6)),
    traced("x.unflatten(-1, (2, 3))", (0, 6), opset=14),
    scripted("x.unflatten(1, [2, 3])", (2, 6)),
    traced("x.tile(2)", ("2a", 3)),
    traced("x.repeat_interleave(2, 1)", (2, "3a", 4)),
    traced("x.repeat_interleave(y)", ("2a", 3), counts(1)),
    traced("x.repeat_interleave(y, -1)", (2, 3), counts(3)),
    traced("x.repeat_interleave(y)", (2, 3), counts(6)),
    traced("x.repeat_interleave(y + 1, -1)", (2, 3), counts(3)),
    traced("x.repeat_interleave(torch.arange(1, 4), -1)", (2, 3)),
    traced("x.repeat_interleave(y, 0)", (3, 2), counts("3a")),
    traced("x.repeat_interleave(y, 0)", ("3a", 2), counts(3)),
    traced(f"{PADDED}; {POOL}(x.unflatten(1, (2, 4)), 2)", (2, 6)),
    traced(f"{PADDED}; {POOL}(x.unflatten(1, (x.size(0), -1)), 2)", (2, 6)),
    traced(f"{PADDED}; {POOL}(x.tensor_split(2, 1)[1], 2)", (2, 2, 6)),
    traced(f"{POOL}(x.tensor_split(torch.arange(2, 7, 4), 2)[1], 2)", (2, 2, 8)),
    traced(f"{PADDED}; x.split(4, 1)", (2, 6)),
]

# A later operator needs a size that cannot vary, and that shape inference does not find.
SIZED = [
    traced(f"{POOL}(x.tensor_split(2, 2)[1], 2)", ("2a", 2, 8)),
    traced(f"{POOL}(x.tensor_split([4], 2)[1], 2)", ("2a", 2, 8)),
    traced(f"{POOL}(x.unflatten(1, (2, x.size(1) // 2)), 2)", ("2a", 8)),
    traced(f"{POOL}(x.unflatten(1, (x.size(1) // 4, x.size(-1) // 2)), 2)", ("2a", 8)),
    traced(f"{PADDED}; {POOL}(x.diagonal(0, 2, 3), 2)", (2, 2, 4, 3)),
]

# The inputs' sizes are static, or in part, and yet the result's vary.
VARYING = [
    traced("x[x > 0].unflatten(0, (1, -1))", (3, 4)),
    traced("x.nonzero().tensor_split(2)", (3, 4)),
    traced("x[:, : y.sum()].unflatten(0, (1, 2))", (2, 9), counts(2)),
    traced("x[:, : y.sum()].diagonal()", (9, 9), counts(2, 2)),
    traced("x.unflatten(1, (x.size(0), -1))", ("2a", 12)),
    traced(f"{PADDED}; x.unflatten(1, (2, 4))", ("2a", 6)),
]

MENDED = [
    traced("x.softmax(0, dtype=torch.float64)", Input((6,), values=(0.1, 1, 3.3))),
    traced("x.log_softmax(0, dtype=torch.float32)", counts(2)),
    traced("x.softmax(0, dtype=torch.bfloat16).float()", Input((6,), values=(1001.5, 999, 998.5))),
    traced("x.softmax(0)", ()),
    traced("x.log_softmax(-1)", ()),
    traced("torch.norm(x, 'fro', keepdim=True)", (2, "3a")),
    traced("torch.linalg.vector_norm(x, 2, [0])", ()),
    traced("torch.frobenius_norm(x, [], True)", (2, 3)),
    traced("torch.frobenius_norm(x, [0])", ()),
    traced("x.sum(dim=())", (2, 3)),
    traced("x.sum(0, dtype=torch.int8)", Input((), int8)),
    traced("x.sum()", (2, 0)),
    traced("x.sum(0, dtype=torch.bfloat16).float()", (3, 2)),
    traced("x.split(2)", ("5a",)),
    traced("x.split(2)", ("6a", "2b")),
    traced("x.split(2, 1)", (2, 0)),
    scripted("x.split(2)", ("5a",)),
    scripted("x.split([1, 2])", Input((3,), uint8)),
    traced("torch.unsafe_split(x, x.size(0), 1)", Input(("2a", 5), int16)),
    traced("x.tensor_split([1, x.size(0) - 1])", ("5a",)),
    traced("x.tensor_split([])", (4,)),
    traced("x.tensor_split(2)", Input((5,), int8)),
    traced("x.tensor_split(y)", (5,), counts(2)),
    traced("torch.cat(x.tensor_split(3))", ("5a",)),
    traced("torch.cat(x.tensor_split([1, 3]))", ("5a",)),
    traced("torch.cat(x.tensor_split([1, x.size(0) - 1]))", ("5a",)),
    traced("torch.cat(x.tensor_split(y))", ("5a",), counts(2)),
    traced("_, x = x.tensor_split(2); x.split(9)", ("5a",)),
    scripted("_, x = x.tensor_split(2); x.diagonal()", ("4a", 3)),
    scripted("torch.unsafe_chunk(x, 2, 0)", (4, 2)),
    scripted("torch.unsafe_chunk(x, 3, 0)", ("4a", 2)),
    traced("x.unsafe_chunk(2, 1)", (2, 0)),
    traced("x.unsafe_chunk(2)", ("5a",)),
    scripted("x.unbind(0)", Input(("2a", 3), int8)),
    scripted("x.unbind(0)[0].transpose(0, -1)", (2, 3, 4)),
    traced("torch.where(x)", ()),
    traced("x.nonzero(as_tuple=True)", ()),
    traced("x.nonzero(as_tuple=True)", Input((2, 3), float64)),
    traced("torch.where(x, y, z)", mask(3), mask(3), mask(3)),
    traced("torch.where(x, y.bfloat16(), z.bfloat16()).float()", mask(3), (3,), (3,)),
    scripted("torch.where(x, 0.1, y)", mask(), Input((), float64)),
    scripted("torch.where(x, 0.1, y)", mask(2, 2), Input((), float64)),
    traced(f"{PER_TENSOR}(x, 0.5, 0, -127, 127)", RAMP),
    traced(f"{PER_TENSOR}(x, 0.5, 0, 0, 15)", RAMP),
    traced(f"{PER_TENSOR}(x, 0.5, 0, -8, 7)", RAMP),
    traced(f"{PER_TENSOR}(x, 0.001, 9, -32768, 32767)", RAMP),
    traced(f"{PER_TENSOR}(x, 0.5, 0, -128, 127)", Input((3, 4), float16)),
    traced(f"{PER_TENSOR}(x, 0.5, 0, -128, 127)", Input((3, 4), float64)),
    traced(f"{PER_CHANNEL}(x, y, z, 0, 0, 255)", RAMP, SCALES, Input((3,), values=(0.6,))),
    traced(f"{PER_TENSOR}(x, y, z, 0, 1000)", RAMP, ONE_SCALE, Input((1,), values=(3.75,))),
    traced("y = x.unflatten(1, (2, 3)); y.reshape(y.size(0), 6)", ("2a", 6)),
    traced("x.unflatten(0, (-1, 2))", ("4a", "3b")),
    traced("x.unflatten(0, (-1,))", ("4a", "3b")),
    traced("x.unflatten(0, (y.size(0), y.size(1)))", ("6a",), ("2b", "3c")),
    traced("x.unflatten(0, (2, 3))", (6, 0)),
    traced("x.unflatten(1, (-1, 3))", (0, 6)),
    scripted("x.unflatten(1, y.size()).transpose(0, -1)", ("2a", 6), (2, "3b")),
    scripted("x.unflatten(int(y), [2, 3]).transpose(0, -1)", (6, 6), Input((), int64, (0, -1))),
    scripted("x.unflatten(1, [2, 3]).transpose(0, -1)", (2, 6)),
    traced("x.tile(2, 3)", (3,)),
    traced("x.tile(2, 1, 3)", (2, 0)),
    traced("x.tile(2, 2)", ("3a",), probed=False),
    traced("x.repeat_interleave(torch.tensor([1]), 1)", ("2a", 4, 2)),
    traced("x.repeat_interleave(torch.tensor([[1]])[0], 1)", ("2a", 4, "2b")),
    scripted(f"{ANY_RANK}; x.tile([2, 1, 2])", ("3a",)),
    traced("x.repeat_interleave(y, 0)", (2, "3a"), counts(2)),
    traced("x.repeat_interleave(y, 0)", (2, 0), counts(2)),
    traced("x.repeat_interleave(y, 0)", ("3a", 2), counts("3a")),
    traced("x.repeat_interleave(y)", (2, 3), counts("6a")),
    traced("x.repeat_interleave(2, 1)", ("2a", 3, 4)),
    scripted(f"{ANY_RANK}; x.repeat_interleave(2, -1)", ("3a", "2b")),
    traced("torch.repeat_interleave(x)", counts("4a", dtype=int32)),
    traced("torch.repeat_interleave(x, output_size=4)", Input((2,), int64, (2,))),
    traced("x.diagonal()", Input((4, 4), values=(1, -math.inf, math.nan))),
    traced("x.diagonal(-1, -1, 0)", Input(("3a", 2, "4b"), int64)),
]

# Stock's graph for some of these fails only with onnxruntime's optimizations on.
EMPTY_TILES = [
    traced(f"x.tile({repeats})", shape)
    for repeats in ("2", "2, 3", "2, 1, 3", "2, 1, 3, 2")
    for shape in ((3, 0, 1), (0, 2, 2), (2, 2, 0), ("3a", 0, 1), (3, "0a", 1), (3, "2a", 1))
]

# Stock dies of SIGFPE on this one, so no test may run it there.
FATAL_TO_STOCK = traced("x.repeat_interleave(x.size(0), 1)", (0, 0, 2))

REFUSED = [
    (
        scripted(f"{ANY_RANK}; x.unflatten(-1, [1, 3])", ("3a",)),
        "unflatten: the input's rank must be",
    ),
    (scripted(f"{ANY_RANK}; x.diagonal()", ("3a", 3)), "diagonal: the input's rank must be known"),
    (scripted("x.softmax(int(y))", (2, 3), counts()), "softmax: its `dim` must be a constant"),
    (scripted("x.diagonal(int(y))", (2, 3), counts()), "diagonal: its `offset` must be a constant"),
    (traced("x.sum()", Input((3,), torch.complex64)), "sum: ONNX has no reduction of complex"),
    (
        scripted(
            f"{ANY_RANK}; {PER_CHANNEL}(x, y, y, 0, 0, 255)", ("3a",), Input((3,), values=(1,))
        ),
        "fake_quantize_per_channel_affine: with this range or zero point, the input's rank",
    ),
]


def export_with_outputs(tensor_split, by, size, pieces):
    """The exporter never tells tensor_split its number of outputs, but a direct caller may."""

    class Cut(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return tuple(piece.clone() for piece in x.tensor_split(by))

        @staticmethod
        def symbolic(g, x):
            return tensor_split(g, x, g.op("Constant", value_t=torch.tensor(by)), 0, pieces)

    x = torch.arange(float(size))
    return oracle.export_module(oracle.Probed(Cut.apply, False), (x,), input_names=["x"]), x


def export_sections_directly():
    return export_with_outputs(symbolic_opset13.tensor_split, 3, 7, 3)
