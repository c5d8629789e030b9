"""convert_precision: what stays in float32 because it would overflow or vanish."""

import ml_dtypes
import numpy as np
import pytest

from onnx_edit import kit
from onnx_edit.floats import DTYPES, assert_agrees, converted, evaluate, having, weight_of
from onnx_edit.kit import model_of

LOWEST = "-3.4028234663852886e38"
EYE = "float[2,2] w = {1, 0, 0, 1}"


def after_a_layer(body, constants="", inputs=""):
    """The body reads `h`, which is float16, and gives `r` to another layer."""
    return model_of(
        f"""(float[2,2] x{inputs}) => (float[2,2] y) <{EYE}, int64[1] last = {{-1}}{constants}>
        {{ h = MatMul(x, w)  {body}  y = MatMul(r, w) }}""",
        imports='"": 21',
    )


@pytest.mark.parametrize(
    "body",
    [
        "s = Pow(h, two)  m = ReduceMean(s, last)  e = Add(m, eps)  q = Sqrt(e)  r = Div(h, q)",
        """s = Mul(h, h)  m = ReduceSum(s, last)  e = Add(m, eps)  q = Sqrt(e)  i = Reciprocal(q)
           r = Mul(h, i)""",
        """u = ReduceMean(h, last)  d = Sub(h, u)  s = Pow(d, two)  m = ReduceMean(s, last)
           e = Add(m, eps)  q = Sqrt(e)  r = Div(d, q)""",
        "n = ReduceL2(h, last)  c = Clip(n, eps)  s = Shape(h)  e = Expand(c, s)  r = Div(h, e)",
    ],
)
@pytest.mark.parametrize("x", [[[3000, -900], [0, 0]], [[2e-4, 1e-4], [1, 2]]])
def test_a_decomposed_normalization(body, x):
    model = after_a_layer(body, ", float two = {2}, float eps = {1e-12}")
    result, summary = converted(model)
    assert {"w", "h"} <= having(result, "float16")
    assert kit.ops(result.graph).count("Cast") == 4
    assert "a constant would vanish in float16 ('eps' has 1e-12)" in summary
    assert "normalization" in summary
    assert_agrees(result, model, x)


def test_a_residual_stream_may_outgrow_float16():
    def block(h, r):
        return f"""s{h} = Mul({h}, {h})  m{h} = ReduceMean(s{h}, last)  q{h} = Sqrt(m{h})
            n{h} = Div({h}, q{h})  o{h} = Mul(n{h}, gain)  {r} = Add({h}, o{h})"""

    tail = "s = Mul(c, c)  m = ReduceMean(s, last)  q = Sqrt(m)  r = Div(c, q)"
    body = f"{block('h', 'a')} {block('a', 'b')} {block('b', 'c')} {tail}"
    result, summary = converted(model := after_a_layer(body, ", float gain = {30000}"))
    assert "kept 3 Add in float32: they add up the residual stream" in summary
    assert {"gain", "oa"} <= having(result, "float16")
    assert_agrees(result, model, [[1, 2], [3, -4]])


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("e = Add(h, eps)  r = Log(e)", [[0, 1], [2, 3]]),
        ("a = Abs(h)  e = Max(a, eps)  r = Div(h, e)", [[0, 1], [2, -3]]),
        ("a = Mul(h, eps)  b = MatMul(a, w)  r = Div(b, eps)  ", [[5, 1], [2, -3]]),
        ("e = Exp(h)  s = ReduceSum(e, last)  r = Div(e, s)", [[20, 21], [-30, -31]]),
    ],
)
def test_small_numbers(body, x):
    model = after_a_layer(body, ", float eps = {1e-10}")
    assert_agrees(converted(model)[0], model, x, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["int64", "float"])
@pytest.mark.parametrize("product", ["Mul", "MatMul"])
def test_position_frequencies(dtype, kind, product):
    model = after_a_layer(
        f"p = Cast<to = 1>(at)  a = {product}(p, f)  t = Transpose(a)  c = Cos(t)  r = Mul(h, c)",
        ", float[1,2] f = {0.7123, 0.0131}",
        f", {kind}[2,1] at",
    )
    result, summary = converted(model, dtype)
    assert {"f", "a", "c"} <= having(result, "float32")
    assert "r" in having(result, dtype)
    assert "angles" in summary
    assert_agrees(result, model, [[1, 2], [3, 4]], [[4099], [100_003]], rtol=2e-2)


@pytest.mark.parametrize(
    "body",
    [
        "c = Cast<to = 1>(n)  r = Div(h, c)",
        "c = Cast<to = 1>(n)  q = Sqrt(c)  r = Div(h, q)",
        """c = Cast<to = 1>(n)  d = Mul(c, half)  f = Floor(d)  i = Cast<to = 7>(f)  j = Sub(n, i)
           k = Sub(j, i)  e = Cast<to = 1>(k)  r = Mul(h, e)""",
    ],
)
def test_counts_and_sizes_stay_exact(body):
    model = after_a_layer(body, ", float half = {0.5}", ", int64 n")
    assert_agrees(converted(model)[0], model, [[1000, 2000], [3000, 4000]], 100_001)


def test_a_loop_counts_past_2048_and_carries_its_data_in_float16():
    model = model_of(
        """(float[1] x) => (float[1] y, float[1] s) <float[1] zero = {0}, float[1] one = {1},
            float[1] end = {2060}, int64 most = {2070}, bool go = {1}> {
        y, s = Loop(most, go, zero, zero) <body = b (int64 i, bool c, float[1] n, float[1] old)
            => (bool more, float[1] next, float[1] new) {
            next = Add(n, one)  less = Less(next, end)  more = Squeeze(less)
            shifted = Add(old, one)  whole = Floor(shifted)  new = Min(whole, x) }> }"""
    )
    result, _ = converted(model)
    assert {"old", "shifted", "whole", "new"} <= having(result, "float16")
    assert evaluate(result, [3]) == [2060, 3]


@pytest.mark.parametrize("kind", ["int32", "int64", "uint16", "uint32", "uint64", "double"])
def test_a_large_constant_of_another_type(kind):
    model = after_a_layer("f = Cast<to = 1>(k)  r = Mul(h, f)", f", {kind} k = {{65535}}")
    assert_agrees(converted(model)[0], model, [[0, 0.25], [0.5, 0]])


def test_a_large_fill_that_is_an_attribute():
    body = "h = Abs(x)  y = Pad<pads = [0, 1], value = -1e9>(h)"
    model = model_of(f"(float[2] x) => (float[3] y) {{ {body} }}", imports='"": 9')
    assert_agrees(converted(model)[0], model, [0, 2])


MASKS = {
    "Where": "s = Where(keep, h, fill)",
    "Add": "k = Cast<to = 1>(keep)  i = Sub(one, k)  m = Mul(i, fill)  s = Add(h, m)",
}
MASKED = [[1, 2], [3, 4]], [[True, False], [True, True]]


def attention(how, fill):
    constants = f", float one = {{1}}, float fill = {{{fill}}}"
    return after_a_layer(f"{MASKS[how]}  r = Softmax(s)", constants, ", bool[2,2] keep")


@pytest.mark.parametrize("how", MASKS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_lowest_float_becomes_the_new_types(how, dtype):
    result, summary = converted(model := attention(how, LOWEST), dtype)
    assert weight_of(result, "fill") == ml_dtypes.finfo(DTYPES[dtype]).min
    assert "kept" not in summary
    assert_agrees(result, model, *MASKED, rtol=2e-2)
    assert np.isfinite(evaluate(result, MASKED[0], np.zeros((2, 2)))).all()


def test_the_lowest_bfloat16_becomes_the_lowest_float16():
    result, _ = converted(converted(attention("Add", LOWEST), "bfloat16")[0], "float16")
    assert weight_of(result, "fill") == -65504


@pytest.mark.parametrize(("how", "keep"), [("Where", "Where"), ("Add", "Mul")])
def test_the_lowest_float_of_a_kept_node_is_not_cast_to_an_infinity(how, keep):
    result, _ = converted(attention(how, LOWEST), keep=[keep])
    assert {"s", "r"} <= having(result, "float32")
    assert np.isfinite(evaluate(result, MASKED[0], np.zeros((2, 2)))).all()


@pytest.mark.parametrize("how", MASKS)
def test_another_large_fill_stays_until_the_softmax(how):
    result, summary = converted(model := attention(how, "-1e9"))
    assert "beyond float16's range ('fill' has -1e+09)" in summary
    assert {"h", "w"} <= having(result, "float16")
    assert_agrees(result, model, *MASKED)


@pytest.mark.parametrize("convert_io", [False, True])
def test_a_weight_beyond_the_range_is_not_clamped(convert_io):
    model = after_a_layer("r = MatMul(h, v)", ", float[2,2] v = {1, 2, 3, 70000}")
    result, summary = converted(model, convert_io=convert_io)
    assert weight_of(result, "v")[1, 1] == 70000
    assert "'v' has 70000" in summary
    assert ("1 output" in summary) == convert_io
    assert_agrees(result, model, [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "body",
    [
        "r = Clip(h, low, high)",
        "a = Min(h, high)  r = Max(low, a)",
        "r = BatchNormalization(h, ones, ones, ones, variance)",
    ],
)
def test_a_large_constant_with_an_ordinary_result_does_not_keep_what_follows(body):
    constants = ", float low = {-1e6}, float high = {1e6}"
    model = after_a_layer(
        body, constants + ", float[2] ones = {1, 1}, float[2] variance = {1, 7e4}"
    )
    assert "w" in having(converted(model)[0], "float16")


def test_the_sums_of_an_integer_product_are_scaled_before_they_are_narrowed():
    model = after_a_layer(
        """q, scale, zero = DynamicQuantizeLinear(h)  i = MatMulInteger(q, v, zero)
           f = Cast<to = 1>(i)  both = Mul(scale, k)  p = Mul(f, both)  r = Neg(p)""",
        ", uint8[2,2] v = {255, 255, 255, 255}, float k = {0.001}",
    )
    assert_agrees(result := converted(model)[0], model, [[4, 4], [1, 2]])
    assert "r" in having(result, "float16")


@pytest.mark.parametrize(
    "body",
    [
        "r = Div(h, q)",
        "i = Reciprocal(a)  j = Reciprocal(a)  k = Mul(i, j)  r = Mul(h, k)",
        "e = Mul(h, h)  f = MatMul(e, g)  i = Sqrt(f)  r = Div(h, i)",
        "e = Mul(h, h)  f = Mul(e, two)  j = ReduceSum(f, last)  i = Sqrt(j)  r = Div(h, i)",
        'f = Einsum<equation = "ab,ab->b">(h, h)  i = Sqrt(f)  r = Div(h, i)',
    ],
)
def test_other_sums_of_squares(body):
    """`m` is a sum of squares, `a` its root, and `q` the root of a product of two such sums."""
    sums = "s = Mul(h, h)  m = ReduceSum(s, last)  a = Sqrt(m)  n = Abs(m)  o = Mul(m, n)"
    model = after_a_layer(
        f"{sums}  q = Sqrt(o)  {body}", ", float two = {2}, float[2,2] g = {1, 1, 1, 1}"
    )
    result, _ = converted(model)
    assert "w" in having(result, "float16")
    assert_agrees(result, model, [[300, 400], [-500, 100]])


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("c = Min(h, k)  r = Atanh(c)", ", float k = {0.9999999}"),
        ("d = Div(h, k)  r = Tanh(d)", ", float[2] k = {1e-9, 1}"),
        ("e = Add(h, k)  z = Exp(h)  n = Mul(e, z)  r = Div(h, n)", ", float k = {1e-9}"),
    ],
)
def test_epsilons_in_disguise(body, constants):
    model = after_a_layer(body, constants)
    result, summary = converted(model)
    assert "would vanish in float16 ('k' has" in summary
    assert_agrees(result, model, [[0, 1], [0, 0.5]])


def test_an_epsilon_that_is_an_attribute():
    body = "h = Abs(x)  c = Clip<min = 1e-12>(h)  y = Log(c)"
    model = model_of(f"(float[2] x) => (float[2] y) {{ {body} }}", imports='"": 9')
    assert_agrees(converted(model)[0], model, [0, 2])


def test_coordinates():
    model = model_of(
        """(float[1,1,1,2000] x, float[1,1,3,2] at) => (float[1,1,1,3] y) <float k = {0.999}>
        { h = Neg(x)  grid = Mul(at, k)  s = GridSample(h, grid)  y = Neg(s) }"""
    )
    result, summary = converted(model)
    assert "1 Mul, 1 GridSample in float32: they compute coordinates" in summary
    assert_agrees(result, model, [[[np.arange(2000) % 3]]], [[[[0.7, 0], [0.8, 0], [0.9, 0]]]])


def test_a_kept_softmax_saves_a_row_that_is_wholly_masked():
    result, _ = converted(attention("Add", LOWEST), keep=["Softmax"])
    assert np.isfinite(evaluate(result, [[-40, -50], [1, 2]], np.zeros((2, 2)))).all()


def test_a_scatter_that_adds_runs_in_onnxruntime():
    body = 'r = ScatterND<reduction = "add">(h, rows, h)'
    result, summary = converted(model := after_a_layer(body, ", int64[2,1] rows = {0, 0}"))
    assert "1 ScatterND in float32: onnxruntime cannot run" in summary
    kit.assert_same(kit.results(result), kit.results(model))
