import pytest
from onnx import helper

from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit.kit import assert_valid, edited, interface, model_of, names

CHAIN = """(float[3] x) => (float[3] y) <float[3] w = {1, 2, 4}, float[3] s, float[3] t> {
    s = Mul(x, w)  t = Neg(s)  y = Sub(t, s) }"""


def test_every_declaration_follows():
    model = model_of(CHAIN)
    note = model.graph.quantization_annotation.add(tensor_name="s")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    mapping = {"x": "in", "y": "out", "w": "scale", "s": "scaled", "absent": "t"}
    edited(model, "update_edges", mapping, renames=True)
    assert interface(model) == (["in"], ["out"])
    assert names(model.graph.initializer) == ["scale"]
    assert names(model.graph.value_info) == ["scaled", "t"]
    assert (note.tensor_name, note.quant_parameter_tensor_names[0].value) == ("scaled", "scale")


def test_names_can_be_swapped():
    model = edited(model_of(CHAIN), "update_edges", {"s": "t", "t": "s"})
    assert model.graph.node[2].input == ["s", "t"]


def test_an_inner_value_gives_up_its_name():
    model = edited(model_of(CHAIN), "update_edges", {"y": "s", "x": "s_1"}, renames=True)
    assert interface(model) == (["s_1"], ["s"])
    assert names(model.graph.value_info) == ["s_2", "t"]


@pytest.mark.parametrize("new", ["free", "p", "carried"])
def test_readers_in_nested_subgraphs_follow(new):
    model = model_of("""(float[3] x, bool c) => (float[3] y) <int64 n = {2}> {
        s = Neg(x)
        y = Loop(n, , x) <body = turn (int64 i, bool go, float[3] carried) => (bool m, float[3] o) {
            m = Identity(go)
            o = If(c) <then_branch = yes () => (float[3] p) { p = Sub(carried, s) },
                       else_branch = no () => (float[3] p) { p = Mul(carried, s) }> }> }""")
    assert edited(model, "update_edges", {"s": new}).graph.node[0].output == [new]


def test_function_bodies_and_omitted_inputs_are_left_alone():
    model = model_of(
        "(float[3] x) => (float[3] y) <float top = {1}> { s = Clip(x, , top)  y = lib.F(s) }",
        "F (s) => (y) { y = Neg(s) }",
    )
    edited(model, "update_edges", {"s": "z", "": "z"})
    assert model.functions[0].input == ["s"]
    assert model.graph.node[0].input == ["x", "", "top"]


@pytest.mark.parametrize("mapping", [{"s": "t"}, {"t": "s"}])
def test_it_joins_the_ends_that_a_removed_node_left(mapping):
    model = model_of(CHAIN)
    del model.graph.node[1]
    DynamoOnnxHelper(model).update_edges(mapping)
    assert_valid(model)
    assert model.graph.node[1].input == [*mapping.values()] * 2


def test_training_graphs_and_their_bindings_follow():
    model = model_of(CHAIN)
    step = model_of("() => (float[3] next) { next = Sub(w, s) }").graph
    model.training_info.append(helper.make_training_info(step, [("w", "next")], None, None))
    DynamoOnnxHelper(model).update_edges({"w": "weight", "next": "updated"})
    info = model.training_info[0]
    assert info.algorithm.node[0].input == ["weight", "s"]
    assert (info.update_binding[0].key, info.update_binding[0].value) == ("weight", "updated")


@pytest.mark.parametrize(
    ("mapping", "error", "message"),
    [
        ({"s": "u", "t": "u"}, ValueError, "both 's' and 't' to 'u'"),
        ({"s": "u", "t": "x"}, ValueError, "'t' to 'x': an input or output"),
        ({"s": "y"}, ValueError, "'s' to 'y': an input or output"),
        ({"s": ""}, ValueError, "the new name is empty"),
        ({"s": "u", "t": 3}, TypeError, "must be a string, not int"),
    ],
)
def test_a_refused_mapping_changes_nothing(mapping, error, message):
    model = model_of(CHAIN)
    with pytest.raises(error, match=message):
        DynamoOnnxHelper(model).update_edges(mapping)
    assert model == model_of(CHAIN)
