"""Graphs at the edge of what a rewrite or a fold matches. The oracle is the graph unoptimized."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxscript import optimizer
from onnxscript.rewriter import onnx_fusions

import lowerkit
from onnx_fixes.judge import session_of
from support.hosts import has, needs

pytestmark = needs("torch>=2.13", "the fixes stay off with older releases")

RMS_NORM = """(float[2,4] x) => (y) <float p = {%s}, int64[1] axes = {-1}, float e = {0.5}, %s> {
    a = Pow(x, p) b = ReduceMean<keepdims=1, noop_with_empty_axes=0>(a, axes) c = Add(b, e)
    d = Sqrt(c) r = Reciprocal(d) n = Mul(x, r) y = Mul(n, scale) }"""
# Inputs have the sizes that they state, and 3 for a named one.
GRAPHS = [
    ("cast_of_filled", """(float[n] x) => (y) { s = Shape(x)
        c = ConstantOfShape<value = int64[1] {300}>(s) y = Cast<to=2>(c) }"""),
    ("empty_reshape", "(float[2,0,n] x) => (y) { y = Flatten<axis=2>(x) }"),
    ("slices_fusion", """(float[2,5] x) => (y, z)
        <int64[1] a = {0}, int64[1] b = {2}, int64[1] c = {5}, int64[1] axis = {-1}> {
        z = Slice(x, b, c, axis) y = Slice(x, a, b, axis) }"""),
    ("conv_padding", """(uint8[1,1,3] x) => (y)
        <uint8[1,1,2] w = {1, 2}, uint8 zero = {5}, int64[6] pads = {0, 0, 1, 0, 0, 1}> {
        p = Pad(x, pads) y = ConvInteger(p, w, zero) }"""),
    ("batch_norm_fusion", """(float[2,1,3] x) => (y) <float[1,1,1] w = {2}, float[1] s = {3},
        float[1] b = {1}, float[1] m = {7}, float[1] v = {4}> { c = Conv(x, w)
        y, m2, v2 = BatchNormalization<training_mode=1>(c, s, b, m, v) }"""),
    ("rms_norm_fusion", RMS_NORM % (2, "float[3,1,1] scale = {1, 2, 3}")),
    ("abs_of_sizes", """(float[n] x) => (y) <int64[1] k = {-5}> {
        s = Shape(x) a = Add(s, k) y = Abs(a) }"""),
    ("matrix_of_sizes", """(float[n,2] x) => (y) <int64[2] column = {2, 1}, int64[1] i = {1}> {
        s = Shape(x) m = Reshape(s, column) y = Gather<axis=0>(m, i) }"""),
    ("miscomputed_constant", """(float[2] x) => (y) <float[2] k = {1, 100}> {
        s = Softplus(k) y = Add(x, s) }"""),
]  # fmt: skip


def results(model):
    feeds = {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [3 if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        feeds[value.name] = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    return session_of(model).run(None, feeds)


def survives(model):
    """Whether the model gives the same results after the steps that the exporter takes."""
    expected, optimized = results(model), ir.from_proto(model)
    try:
        optimizer.optimize(optimized)
        onnx_fusions.fuse(optimized)
        found = results(ir.to_proto(optimized))
    except Exception:
        return False
    pairs = zip(found, expected, strict=True)
    return all(x.shape == y.shape and np.allclose(x, y, 1e-5) for x, y in pairs)


def parsed(graph):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> graph {graph}')
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


@pytest.mark.parametrize(("fix", "graph"), GRAPHS, ids=[fix for fix, _ in GRAPHS])
def test_a_graph_keeps_its_results(fix, graph):
    with lowerkit.patched("onnx_fixes"):
        before = lowerkit.status()["onnx_fixes"].fixes.get(fix, 0)
        assert survives(parsed(graph))
        has_counted = lowerkit.status()["onnx_fixes"].fixes.get(fix, 0) > before
    if has("torch==2.13.0"):
        assert has_counted
        assert not survives(parsed(graph))


def test_a_sound_fusion_still_happens():
    model = ir.from_proto(parsed(RMS_NORM % (2, "float[4] scale = {1, 2, 3, 4}")))
    with lowerkit.patched("onnx_fixes"):
        onnx_fusions.fuse(model)
    assert "RMSNormalization" in [node.op_type for node in model.graph]
