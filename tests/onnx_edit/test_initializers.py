"""Constants that become initializers, new initializers, and folded transposes."""

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from lowerkit.onnx._editor.edits import initializers
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from onnx_edit.kit import assert_valid, edited, model_of, names, ops

CONVERT, FOLD = "convert_constants_to_initializers", "fold_transpose_initializers"
HEAD = "(float[3] x) => (float[3] y)"
BRANCHES = """(float[3] x, bool c) => (float[3] y) {
    a = If(c) <then_branch = yes () => (float[3] k) { k = Constant<value = float[3] {1, 2, 3}>() },
               else_branch = no () => (float[3] q) { k = Constant<value = float {7}>()
                                                     q = Mul(k, x) }>
    two = Constant<value = float {2}>()  y = Mul(a, two) }"""


@pytest.mark.parametrize(
    ("kind", "attribute"),
    [
        ("int64", "value_int = -7"),
        ("int64[3]", "value_ints = [4, -5, 6]"),
        ("float", "value_float = 0.25"),
        ("float[1]", "value_floats = [0.1]"),
        ("string", 'value_string = "one"'),
        ("string[2]", 'value_strings = ["one", "two"]'),
        ("string[1,2]", 'value = string[1,2] {"one", ""}'),
        ("int8[2]", "value = int8[2] {-128, 127}"),
        ("uint64[1]", "value = uint64[1] {18446744073709551615}"),
        ("bool[2]", "value = bool[2] {1, 0}"),
    ],
)
def test_each_form_of_constant(kind, attribute):
    model = model_of(f"() => ({kind} y) {{ y = Constant<{attribute}>() }}")
    assert ops(edited(model, CONVERT).graph) == []


def sparse_model(indices, dims=(2, 3)):
    model = model_of("() => (float[2,3] y) { k = Constant<value_int = 0>()  y = Neg(k) }")
    parts = numpy_helper.from_array(np.float32([4, 5])), numpy_helper.from_array(np.int64(indices))
    value = helper.make_attribute("sparse_value", helper.make_sparse_tensor(*parts, dims))
    model.graph.node[0].attribute[0].CopyFrom(value)
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_constant_becomes_dense(indices):
    tensor = edited(sparse_model(indices), CONVERT).graph.initializer[0]
    assert numpy_helper.to_array(tensor).tolist() == [[0, 4, 0], [0, 0, 5]]


def test_a_sparse_constant_stays_if_it_is_vast_and_is_refused_if_it_is_wrong():
    vast = sparse_model([1, 5], dims=(1 << 30, 1 << 30))
    DynamoOnnxHelper(vast).convert_constants_to_initializers()
    assert ops(vast.graph) == ["Constant", "Neg"]
    with pytest.raises(ValueError, match="indices of the sparse Constant 'k' do not fit"):
        DynamoOnnxHelper(sparse_model([1, 6])).convert_constants_to_initializers()


@pytest.mark.parametrize(("ir", "opset"), [(3, 9), (10, 18)])
def test_constants_of_one_name_in_several_scopes(ir, opset):
    model = edited(model_of(BRANCHES, ir=ir, imports=f'"": {opset}'), CONVERT)
    assert "Constant" not in ops(model.graph)
    assert model.ir_version == ir
    assert len(model.graph.input) == (5 if ir == 3 else 2)


def test_small_constants_and_those_of_functions_stay():
    model = model_of(
        f"{HEAD} {{ a = Constant<value_floats = [1.0, 2.0, 3.0]>()"
        "  b = Constant<value_float = 2.0>()  c = lib.Fixed()  y = Sum(x, a, b, c) }",
        "Fixed () => (k) { k = Constant<value_floats = [4.0, 5.0, 6.0]>() }",
    )
    last = model.graph.node[-1]
    assert names(edited(model, CONVERT, 2).graph.initializer) == ["a"]
    assert model.graph.node[-1] is last


NUMBERS = [kind for kind in TensorProto.DataType.values() if kind not in (0, TensorProto.STRING)]


def sample_of(kind, shape):
    """Values that the type holds exactly."""
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    is_unsigned = "uint" in dtype.name or "bool" in dtype.name
    choices = [1, 2, 4] if "e8m0" in dtype.name else [0, 1] if is_unsigned else [-2, -1, 0, 1]
    return np.random.default_rng(kind).choice(choices, shape).astype(np.float32).astype(dtype)


def assert_holds(tensor, array):
    found = numpy_helper.to_array(tensor)
    assert (found.dtype, found.shape, found.tolist()) == (array.dtype, array.shape, array.tolist())


@pytest.mark.parametrize("kind", NUMBERS, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("raw", [True, False])
def test_adding_each_type(kind, raw):
    array = sample_of(kind, (5, 3)).T
    wide = array.astype(np.complex64 if array.dtype.kind == "c" else np.float32)
    editor = DynamoOnnxHelper(model_of(f"{HEAD} {{ y = Abs(x) }}", ir=onnx.IR_VERSION))
    for index, values in enumerate([array, wide, array.tolist(), torch.from_numpy(wide)]):
        tensor = editor.add_initializer(f"w{index}", kind, [3, 5], values, raw)
        assert tensor == editor.model.model.graph.initializer[-1]
        assert tensor.HasField("raw_data") == raw
        assert_holds(tensor, array)
    assert_valid(editor.model.model)


def test_adding_strings_bytes_parameters_and_extremes():
    add = DynamoOnnxHelper(model_of(f"{HEAD} {{ y = Abs(x) }}")).add_initializer
    assert add("a", TensorProto.STRING, [2], ["é", b"\0"]).string_data == ["é".encode(), b"\0"]
    assert add("b", TensorProto.INT4, [3], b"\x21\x03").raw_data == b"\x21\x03"
    parameter = torch.nn.Parameter(torch.tensor([1.5], dtype=torch.bfloat16))
    assert add("c", TensorProto.BFLOAT16, [], parameter).raw_data == b"\xc0\x3f"
    assert add("d", TensorProto.FLOAT8E5M2, [2], [np.inf, 1e9], False).int32_data == [0x7C, 0x7B]
    assert add("e", TensorProto.FLOAT, [0, 2], []).raw_data == b""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("y", 1, [1], [0]), "'y': the graph already has a value of that name"),
        (("w", 1, [1], [0]), "'w': the graph already has a value of that name"),
        (("x", 1, [2], [0, 0]), "'x': that input has another type or shape"),
        (("", 1, [1], [0]), "needs a name"),
        (("v", 1, [2], [0]), r"the 1 values of 'v' do not fit its shape \[2\]"),
        (("v", 1, [2], b"1234"), "the 4 bytes of 'v' do not fit"),
        (("v", 1, [-1, -1], [0]), "a negative size"),
        (("v", 99, [1], [0]), "99 is not an ONNX data type"),
    ],
)
def test_a_refused_initializer_changes_nothing(arguments, message):
    graph = f"{HEAD} <float w = {{2}}> {{ y = Mul(x, w) }}"
    model = model_of(graph)
    with pytest.raises(ValueError, match=message):
        DynamoOnnxHelper(model).add_initializer(*arguments)
    assert model == model_of(graph)


@pytest.mark.parametrize(("ir", "opset"), [(3, 9), (10, 18)])
def test_a_new_initializer_may_have_a_name_that_a_branch_uses(ir, opset):
    model = model_of(BRANCHES, ir=ir, imports=f'"": {opset}')
    edited(model, "add_initializer", "q", TensorProto.INT64, [1], [3])
    assert names(model.graph.initializer) == ["q"]


def test_adding_looks_at_each_entry_once_and_sees_the_callers_changes(monkeypatch):
    model, looks, names_in = model_of(BRANCHES), [], initializers._names_in
    monkeypatch.setattr(initializers, "_names_in", lambda e: looks.append(e) or names_in(e))
    editor = DynamoOnnxHelper(model)
    for index in range(200):
        editor.add_initializer(f"w{index}", 1, [], [index])
        model.graph.node.append(helper.make_node("Neg", [f"w{index}"], [f"n{index}"]))
    assert len(looks) < 420
    with pytest.raises(ValueError, match="already has"):
        editor.add_initializer("n199", 1, [], [0])
    del model.graph.node[-1]
    editor.add_initializer("n199", 1, [], [0])
    assert_valid(model)


W = "<float[2,3] w = {1, 2, 3, 4, 5, 6}>"
WIDE, TALL = "(float[2,3] x) => (float[2,3] y)", "(float[3,2] x) => (float[3,2] y)"
TRANSPOSES = {
    f"{TALL} {W[:-1]}, float[2,3] w, float[3,2] t> {{ t = Transpose(w)  y = Sub(x, t) }}": ["Sub"],
    f"{WIDE} {W} {{ t = Transpose<perm = [1, 0]>(w)  u = Transpose(t)  y = Sub(x, u) }}": ["Sub"],
    f"{TALL} {W} {{ y = Transpose(w) }}": ["Identity"],
    f"() => (float[3,2] y, float[2,3] w) {W} {{ y = Transpose(w) }}": ["Transpose"],
    f"(float[2,3] w) => (float[3,2] y) {W} {{ y = Transpose(w) }}": ["Transpose"],
    f"() => (float[2,2] y) {W} {{ t = Transpose(w)  y = MatMul(w, t) }}": ["Transpose", "MatMul"],
    f"{WIDE} {W} {{ y = lib.Transpose(w) }}": ["Transpose"],
    '() => (string[2,2] y) <string[2,2] w = {"a", "b", "c", "d"}> { y = Transpose(w) }': [
        "Identity"
    ],
    f"""(float[3,2] x, bool c) => (float[3,2] y) {W} {{
        y = If(c) <then_branch = yes () => (float[3,2] p) {{ t = Transpose(w)  p = Sub(x, t) }},
                   else_branch = no () => (float[3,2] q) {{ q = Abs(x) }}> }}""": [
        "If",
        "Sub",
        "Abs",
    ],
    f"""(bool c) => (float[3,2] t, float y) {W} {{ t = Transpose(w)
        y = If(c) <then_branch = yes () => (float p) {{ p = ReduceMax<keepdims = 0>(w) }},
                   else_branch = no () => (float q) {{ q = ReduceMin<keepdims = 0>(t) }}> }}""": [
        "Transpose",
        "If",
        "ReduceMax",
        "ReduceMin",
    ],
}


def folded_as(form, model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    subject = onnx_ir.from_proto(copy) if form == "onnx_ir" else copy
    DynamoOnnxHelper.fold_transpose_initializers(subject)
    after = onnx_ir.to_proto(subject) if form == "onnx_ir" else copy
    assert_valid(after)
    assert kit.interface(after) == kit.interface(model)
    assert names(after.graph.initializer) == names(model.graph.initializer)
    kit.assert_same(kit.results(after), kit.results(model))
    return after


@pytest.mark.parametrize("form", ["proto", "onnx_ir"])
@pytest.mark.parametrize("graph", TRANSPOSES, ids=range(len(TRANSPOSES)))
def test_folding(graph, form):
    model = model_of(graph, "Transpose (a) => (b) { b = Abs(a) }")
    assert ops(folded_as(form, model).graph) == TRANSPOSES[graph]


@pytest.mark.parametrize("form", ["proto", "onnx_ir"])
def test_folding_in_ir_3_changes_the_weights_input_too(form):
    graph = (
        f"(float[3,2] x, float[2,3] w) => (float[3,2] y) {W} {{ t = Transpose(w)  y = Sub(x, t) }}"
    )
    assert ops(folded_as(form, model_of(graph, ir=3, imports='"": 9')).graph) == ["Sub"]


@pytest.mark.parametrize("kind", NUMBERS, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("raw", [True, False])
def test_folding_each_type_in_memory_and_on_disk(kind, raw, tmp_path):
    array = sample_of(kind, (7, 31, 23))
    model = model_of("() => (float y) { t = Transpose<perm = [2, 0, 1]>(w)  y = lib.Use(t) }")
    DynamoOnnxHelper(model).add_initializer("w", kind, array.shape, array, raw)
    on_disk = DynamoOnnxHelper.load(kit.write(model, tmp_path / "in.onnx"))
    for subject in (model, on_disk):
        DynamoOnnxHelper.fold_transpose_initializers(subject)
    on_disk.save(tmp_path / "out.onnx")
    for folded in (model, onnx.load(tmp_path / "out.onnx")):
        assert_holds(folded.graph.initializer[0], array.transpose(2, 0, 1))
