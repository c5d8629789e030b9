import pytest
from onnx import helper

from lowerkit.onnx._editor.edits import inference
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit.kit import (
    assert_same,
    assert_valid,
    edited,
    interface,
    model_of,
    names,
    ops,
    results,
)

HEAD = "(float[3] x) => (float[3] y)"
TWO = "(float[3] x) => (float[3] y, float[3] z)"
MODES = "<float half = {0.5}, float none = {0}, bool on = {1}, bool off = {0}>"

DROPOUTS = {
    f"{HEAD} {{ a = Abs(x)  b = Dropout(a)  c = Dropout(b)  y = Dropout(c) }}": ["Abs"],
    f"{HEAD} {{ a = Abs(x)  b = Dropout(a)  c = Dropout(a)  y = Sum(a, b, c) }}": ["Abs", "Sum"],
    f"{HEAD} {{ a = Dropout(x)  y = Abs(a) }}": ["Abs"],
    f"{HEAD} {{ y = Dropout(x) }}": ["Identity"],
    f"{TWO} {{ y = Abs(x)  z = Dropout(y) }}": ["Abs", "Identity"],
    f"{TWO} {{ a = Abs(x)  y = Dropout(a)  z = Dropout(a) }}": ["Abs", "Identity"],
    f"{HEAD} <float[3] w = {{1, 2, 3}}> {{ a = Dropout(w)  y = Mul(x, a) }}": ["Mul"],
    f"{HEAD} <bool[3] m, float[3] a> {{ a, m = Dropout(x)  y = Abs(a) }}": ["Abs"],
    f"{HEAD} {{ a, m = Dropout(x)  y = Where(m, a, x) }}": ["Dropout", "Where"],
    "(float[3] x) => (float[3] y, bool[3] m) { y, m = Dropout(x) }": ["Dropout"],
    f"{HEAD} {MODES} {{ a = Dropout(x, half, off)  y = Abs(a) }}": ["Abs"],
    f"{HEAD} {MODES} {{ a = Dropout(x, none, on)  y = Abs(a) }}": ["Abs"],
    f"{HEAD} {MODES} {{ y = Dropout<seed = 1>(x, half, on) }}": ["Dropout"],
    f"{HEAD} {MODES} {{ y = Dropout<seed = 1>(x, , on) }}": ["Dropout"],
    "(float[3] x, bool mode) => (float[3] y) { y = Dropout<seed = 1>(x, , mode) }": ["Dropout"],
    "(float[3] x, bool m) => (float[3] y) <bool m = {0}> { y = Dropout(x, , m) }": ["Dropout"],
    f"{HEAD} {{ k = Constant<value_int = 0>()  m = Cast<to = 9>(k)  y = Dropout(x, , m) }}": [
        "Constant",
        "Cast",
        "Identity",
    ],
    """(float[3] x, bool c) => (float[3] y) { a, m = Dropout(x)
        y = If(c) <then_branch = yes () => (float[3] p) { p = Where(m, a, x) },
                   else_branch = no () => (float[3] q) { q = Dropout(a) }> }""": [
        "Dropout",
        "If",
        "Where",
        "Identity",
    ],
}


@pytest.mark.parametrize("graph", DROPOUTS, ids=range(len(DROPOUTS)))
def test_dropouts(graph):
    model = edited(model_of(graph), "remove_dropout_layer")
    assert ops(model.graph) == DROPOUTS[graph]
    defined = {name for node in model.graph.node for name in node.output}
    assert defined >= set(names(model.graph.value_info))


@pytest.mark.parametrize(
    ("opset", "attributes", "left"),
    [(6, "", "Dropout"), (6, "<is_test = 1>", "Identity"), (9, "<ratio = 0.5>", "Identity")],
)
def test_old_dropouts(opset, attributes, left):
    model = model_of(f"{HEAD} {{ y = Dropout{attributes}(x) }}", ir=3, imports=f'"": {opset}')
    DynamoOnnxHelper(model).remove_dropout_layer()
    assert_valid(model)
    assert ops(model.graph) == [left]


@pytest.mark.parametrize(
    ("call", "is_removed"),
    [
        ("lib.nn_Dropout_1(x)", True),
        ("lib.aten_Dropout<train = 0>(x)", True),
        ("lib.aten_Dropout<train = 1>(x)", False),
        ("lib.aten_Dropout(x)", False),
        ("lib.DropoutThenAdd(x)", False),
    ],
)
def test_a_function_goes_only_if_this_call_of_it_does_nothing(call, is_removed):
    model = model_of(
        f"{HEAD} {{ a = {call}  y = Abs(a) }}",
        "clone (a) => (b) { b = Identity(a) }",
        "aten_Dropout <train: int = 1> (a) => (b) { k = Constant<value_int: int = @train>()"
        "  m = Cast<to = 9>(k)  b = Dropout<seed = 1>(a, , m) }",
        "nn_Dropout_1 (a) => (b) { c = lib.clone(a)  b = lib.aten_Dropout<train = 0>(c) }",
        "DropoutThenAdd (a) => (b) { c = Dropout(a)  b = Add(a, c) }",
    )
    edited(model, "remove_dropout_layer")
    assert (ops(model.graph) == ["Abs"]) == is_removed
    assert ops(model.functions[3]) == ["Add"]


def test_unknown_operators_and_endless_calls_stay():
    model = model_of(
        f"{HEAD} {{ a = other.Dropout(x)  y = lib.Dropout(a) }}",
        "Dropout (a) => (b) { b = lib.Dropout(a) }",
    )
    DynamoOnnxHelper(model).remove_dropout_layer()
    assert ops(model.graph) == ["Dropout", "Dropout"]


def test_nodes_keep_their_identity_and_need_not_be_sorted():
    model = model_of(f"{HEAD} {{ y = Dropout(c)  c = Dropout(b)  b = Abs(a)  a = Dropout(x) }}")
    kept = model.graph.node[2]
    DynamoOnnxHelper(model).remove_dropout_layer()
    assert model.graph.node[0] is kept
    assert (len(model.graph.node), kept.input, kept.output) == (1, ["x"], ["y"])


def language_model(tail="y = lib.my_Linear_lm_head_1(x, x, h, w)", body="h = Abs(x)"):
    model = model_of(
        f"(float[n,2] x) => (float[n,5] y) <float[n,5] logits> {{ {body}  {tail} }}",
        "my_Linear_lm_head_1 (a, b, c, w) => (y) { y = MatMul(c, w) }",
        "Tail (a) => (b) { b = Abs(a) }",
        "Whole (h, w) => (y) { t = lib.my_Linear_lm_head_1(h, h, h, w)  y = Abs(t) }",
    )
    model.graph.initializer.append(helper.make_tensor("w", 1, [2, 5], range(10)))
    model.functions[1].value_info.append(helper.make_tensor_value_info("a", 1, ["n", 5]))
    return model


@pytest.mark.parametrize(
    "tail",
    [
        "y = lib.my_Linear_lm_head_1(x, x, h, w)",
        "logits = lib.my_Linear_lm_head_1(x, x, h, w)  y = lib.Tail(logits)",
        "y = lib.Whole(h, w)",
        """logits = lib.my_Linear_lm_head_1(x, x, h, w)  c = Constant<value = bool {1}>()
           y = If(c) <then_branch = yes () => (float[n,5] p) { p = Abs(logits) },
                      else_branch = no () => (float[n,5] q) { q = Neg(logits) }>""",
    ],
    ids=["last", "before a call", "inside a call", "before a branch"],
)
def test_the_types_after_a_removed_head_are_mended(tail):
    model = language_model(tail)
    plain = model_of("(float[n,2] x) => (float[n,2] y) { y = Abs(x) }")
    edited(model, "remove_lm_head_layer", same_as=plain)
    assert model.graph.output == plain.graph.output


def test_a_size_that_cannot_be_inferred_is_left_open():
    model = language_model(body="h = lib.Unknown(x)")
    DynamoOnnxHelper(model).remove_lm_head_layer()
    assert_valid(model)
    dims = model.graph.output[0].type.tensor_type.shape.dim
    assert [dim.WhichOneof("value") for dim in dims] == ["dim_param", None]


def test_without_inference_the_output_takes_the_declared_type(monkeypatch):
    monkeypatch.setattr(inference, "MOST_INFERENCE_STEPS", 0)
    model = language_model()
    model.graph.value_info.append(helper.make_tensor_value_info("h", 1, ["n", 2]))
    DynamoOnnxHelper(model).remove_lm_head_layer()
    assert model.graph.output[0] == helper.make_tensor_value_info("y", 1, ["n", 2])


def test_a_node_goes_with_its_subgraphs():
    branches = """<then_branch = yes () => (float[3] p) { p = Abs(x) },
                   else_branch = no () => (float[3] p) { p = Neg(x) }>"""
    model = model_of(f"(float[3] x, bool c) => (float[3] y) {{ y = If(c) {branches} }}")
    DynamoOnnxHelper(model).remove_function("If", 0, 0)
    assert_valid(model)
    assert model.graph.output[0].type == model.graph.input[1].type


def test_a_removed_cast_changes_the_type_of_the_output():
    model = model_of("(float[3] x) => (int32[3] y) { a = Cast<to = 6>(x)  y = Neg(a) }")
    DynamoOnnxHelper(model).remove_function("Cas", -1, -1)
    assert_valid(model)
    assert interface(model) == (["x"], ["y"])
    assert_same(results(model), results(model_of(f"{HEAD} {{ y = Neg(x) }}")))


def test_a_node_with_another_output_in_use_stays_and_warns():
    model = model_of(f"{HEAD} {{ a, m = Dropout(x)  y = Where(m, a, x) }}")
    with pytest.warns(UserWarning, match="kept 1 of the nodes that match 'Drop'"):
        edited(model, "remove_function", "Drop", 0, 0)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ((2, 0), IndexError, "'Clip': it has no input 2"),
        ((0, 1), IndexError, "it has no output 1"),
        ((1, 0), ValueError, "its input 1 is omitted"),
    ],
)
def test_bad_indices_change_nothing(indices, error, message):
    graph = f"{HEAD} <float e = {{1}}> {{ a = Clip(x, , e)  y = Clip(a, e) }}"
    model = model_of(graph)
    with pytest.raises(error, match=message):
        DynamoOnnxHelper(model).remove_function("Clip", *indices)
    assert model == model_of(graph)


def test_no_match_warns():
    with pytest.warns(UserWarning, match="contains 'Linear_lm_head'; it has 'Abs'"):
        edited(model_of(f"{HEAD} {{ y = Abs(x) }}"), "remove_lm_head_layer")


@pytest.mark.parametrize("condition", ['""', "c"])
def test_a_loop_in_a_function_keeps_the_types_of_its_counter_and_condition(condition):
    def looping(first):
        return model_of(
            "(float[2] x, bool c) => (float[2] y) { y = lib.F(x, c) }",
            f"""F (x, c) => (y) {{ a = {first}(x)  n = Constant<value_int = 3>()
                y = Loop(n, {condition}, a) <body = each (int64 i, bool go, float[2] v)
                    => (bool more, float[2] w) {{ more = Identity(go)  w = Neg(v) }}> }}""",
        )

    edited(looping("Abs"), "remove_function", "Abs", 0, 0, same_as=looping("Identity"))
