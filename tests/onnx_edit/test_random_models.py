"""Random edits of random models, whose few names collide in every way that ONNX allows."""

import random

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit

NAMES = [*"abcdefgh", "a_1", "b_1"]
FUNCTIONS = ["F", "G", "DropoutLike", "H"]
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("lib", 1)]


def matrix(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 2])


def scalar(name, kind):
    return helper.make_tensor_value_info(name, kind, [])


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.functions = []
        self.in_function = False
        self.count = 0

    def name(self, taken):
        self.count += 1
        return self.random.choice([n for n in NAMES if n not in taken] or [f"v{self.count}"])

    def tensor(self, name=""):
        values = np.array([self.random.randint(-4, 4) for _ in range(4)], np.float32)
        return numpy_helper.from_array(values.reshape(2, 2), name)

    def with_slope(self, node, name):
        choice = self.random.choice(["none", "value", "reference", "reference"])
        if choice == "reference" and self.in_function:
            node.attribute.add(name=name, ref_attr_name="k", type=AttributeProto.FLOAT)
        elif choice != "none":
            node.attribute.append(helper.make_attribute(name, self.random.choice([0.5, 2.0])))
        return node

    def subgraph(self, visible, depth, is_loop):
        own = [self.name(visible)] if is_loop else []
        weights = [self.tensor(self.name(visible + own)) for _ in range(self.random.randint(0, 1))]
        nodes, made = self.nodes(visible + own + kit.names(weights), depth + 1)
        inputs, outputs = [], [matrix(self.random.choice(made))]
        if is_loop:
            go, more = f"go{depth}", f"more{depth}"
            inputs = [scalar(f"i{depth}", TensorProto.INT64), scalar(go, TensorProto.BOOL)]
            inputs.append(matrix(own[0]))
            nodes.append(helper.make_node("Identity", [go], [more]))
            outputs.insert(0, scalar(more, TensorProto.BOOL))
        return helper.make_graph(nodes, "inner", inputs, outputs, weights)

    def step(self, visible, result, depth):
        def pick():
            return self.random.choice(visible[-3:] if self.random.random() < 0.6 else visible)

        kinds = ["Dropout", "Dropout", "Transpose", "Constant", "Sub", "LeakyRelu", "call", "call"]
        kind = self.random.choice(kinds + ["If", "Loop"] * (depth < 2))
        if kind == "call" and self.functions:
            callee = self.random.choice(self.functions).name
            outputs = [result, self.name([*visible, result])]
            node = helper.make_node(callee, [pick(), pick(), "flag"], outputs, domain="lib")
            return [self.with_slope(node, "k")]
        if kind == "If":
            yes, no = (self.subgraph(visible, depth, False) for _ in range(2))
            return [helper.make_node("If", ["flag"], [result], then_branch=yes, else_branch=no)]
        if kind == "Loop":
            body, trips = self.subgraph(visible, depth, True), f"trips{self.count}"
            self.count += 1
            return [
                helper.make_node("Constant", [], [trips], value_int=2),
                helper.make_node("Loop", [trips, "", pick()], [result], body=body),
            ]
        if kind == "Constant":
            return [helper.make_node(kind, [], [result], value=self.tensor())]
        if kind in ("Sub", "call"):
            return [helper.make_node("Sub", [pick(), pick()], [result])]
        node = helper.make_node(kind, [pick()], [result])
        return [self.with_slope(node, "alpha") if kind == "LeakyRelu" else node]

    def nodes(self, visible, depth):
        nodes, made = [], []
        for index in range(self.random.randint(1, 3) if depth else self.random.randint(2, 5)):
            nodes += self.step(visible + made, self.name(visible + made), depth)
            nodes[-1].name = f"node{index}"
            made += nodes[-1].output
        return nodes, made

    def function(self, name):
        inputs = self.random.sample(NAMES, 2)
        nodes, made = self.nodes(inputs, 0)
        outputs = self.random.sample(made, 2)
        function = helper.make_function("lib", name, [*inputs, "flag"], outputs, nodes, OPSETS)
        if self.random.random() < 0.5:
            function.attribute.append("k")
        else:
            function.attribute_proto.append(helper.make_attribute("k", 0.25))
        return function

    def model(self):
        self.in_function = True
        for name in FUNCTIONS[: self.random.randint(0, 3)]:
            self.functions.append(self.function(name))
        self.in_function = False
        x, *weights = self.random.sample(NAMES, 3)
        nodes, made = self.nodes([x, *weights], 0)
        outputs = sorted({made[-1], self.random.choice([*made, *weights, x])})
        inputs = [matrix(x), scalar("flag", TensorProto.BOOL)]
        graph = helper.make_graph(nodes, "main", inputs, [*map(matrix, outputs)])
        graph.initializer.extend(map(self.tensor, weights))
        graph.value_info.extend(matrix(n) for n in made + weights if n not in outputs)
        return helper.make_model(
            graph, ir_version=10, opset_imports=OPSETS, functions=self.functions
        )


def evaluate(model, feeds):
    """These operators in NumPy. onnxruntime confuses some of the names that ONNX allows."""
    functions = {function.name: function for function in model.functions}

    def run(body, values, given):
        if isinstance(body, onnx.GraphProto):
            values = values | {t.name: numpy_helper.to_array(t) for t in body.initializer}
        for node in body.node:
            bound = {
                a.name: given.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
            }
            bound = {name: attribute for name, attribute in bound.items() if attribute is not None}
            inputs = [values[name] if name else None for name in node.input]
            outputs = compute(node.op_type, inputs, bound, values, given)
            values = values | dict(zip(node.output, outputs, strict=True))
        return [values[getattr(output, "name", output)] for output in body.output]

    def compute(kind, inputs, bound, values, given):
        if function := functions.get(kind):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return run(function, dict(zip(function.input, inputs, strict=True)), defaults | bound)
        if kind == "If":
            return run(bound["then_branch" if inputs[0] else "else_branch"].g, values, given)
        if kind == "Loop":
            body, carried = bound["body"].g, inputs[2]
            for trip in range(inputs[0]):
                own = dict(zip(kit.names(body.input), (trip, True, carried), strict=True))
                carried = run(body, values | own, given)[1]
            return [carried]
        if kind == "Constant":
            return [numpy_helper.to_array(bound["value"].t) if "value" in bound else 2]
        x, slope = inputs[0], np.float32(bound["alpha"].f if "alpha" in bound else 0.01)
        if kind == "LeakyRelu":
            return [np.where(x < 0, x * slope, x)]
        return [x - inputs[1] if kind == "Sub" else x.T if kind == "Transpose" else x]

    return run(model.graph, dict(zip(kit.names(model.graph.input), feeds, strict=True)), {})


def by_numpy(model):
    x = np.array([[-3, 5], [7, -2]], np.float32)
    return [output for flag in (True, False) for output in evaluate(model, [x, flag])]


def hide_outer_names(model, choose):
    """Give some subgraph inputs and initializers the name of an outer value that is not read."""
    for body in (model.graph, *model.functions):
        for graph in list(kit.graphs_of(body))[1:]:
            inside = list(kit.graphs_of(graph))
            lists = [names for g in inside for n in g.node for names in (n.input, n.output)]
            entries = [entry for g in inside for entry in (*g.input, *g.output, *g.initializer)]
            used = {name for names in lists for name in names} | set(kit.names(entries))
            free = [name for name in NAMES if name not in used]
            own = kit.names([*graph.input[2:], *graph.initializer])
            if free and own:
                old, new = choose(own), choose(free)
                for names in lists:
                    names[:] = [new if name == old else name for name in names]
                for entry in entries:
                    entry.name = new if entry.name == old else entry.name


def random_edit(model, chance):
    inputs, outputs = kit.interface(model)
    private = [name for name in NAMES if name not in inputs + outputs]
    count = min(len(private), 3)
    mapping = dict(zip(chance.sample(private, count), chance.sample(private, count), strict=True))
    edits = [("unroll_function", function.name) for function in model.functions]
    edits += ("update_edges", mapping), ("convert_constants_to_initializers",)
    return chance.choice([*edits, ("remove_dropout_layer",), ("fold_transpose_initializers",)])


def check_edits(model, chance, judge):
    kit.assert_valid(model)
    expected = judge(model)
    for _ in range(5):
        edit, public = random_edit(model, chance), kit.interface(model)
        kit.apply(DynamoOnnxHelper(model), *edit)
        kit.assert_valid(model)
        kit.assert_same(judge(model), expected)
        everywhere = [op for body in (model.graph, *model.functions) for op in kit.ops(body)]
        if edit[0] == "unroll_function":
            assert edit[1] not in everywhere + kit.names(model.functions)
            continue
        assert kit.interface(model) == public
        assert edit[0] != "remove_dropout_layer" or "Dropout" not in everywhere
        assert "constants" not in edit[0] or "Constant" not in kit.ops(model.graph)


@pytest.mark.parametrize("seed", range(150))
def test_edits_keep_the_values_where_names_are_hidden(seed):
    builder = Builder(seed)
    model = builder.model()
    hide_outer_names(model, builder.random.choice)
    check_edits(model, builder.random, by_numpy)


def test_edits_keep_onnxruntimes_results():
    judged = 0
    for seed in range(1000, 1060):
        builder = Builder(seed)
        model = builder.model()
        try:
            kit.results(model)
        except Exception:  # it refuses some valid models, depending on the order that it picks
            continue
        check_edits(model, builder.random, kit.results)
        judged += 1
    assert judged >= 25


@pytest.mark.parametrize("seed", range(3000, 3040))
def test_converting_and_cutting_keep_the_values_where_names_are_hidden(seed):
    builder = Builder(seed)
    hide_outer_names(model := builder.model(), builder.random.choice)
    expected, outputs = by_numpy(model), kit.interface(model)[1]
    editor = DynamoOnnxHelper(model)
    for dtype in "float16", "float32":
        editor.convert_precision(dtype)
        kit.assert_valid(model)
    for found, wanted in zip(by_numpy(model), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)
    inputs = kit.names(model.graph.input)
    editor.keep_outputs(outputs[:1])
    kit.assert_valid(model)
    given = dict(zip(inputs, [np.array([[-3, 5], [7, -2]], np.float32), True], strict=True))
    [found] = evaluate(model, [given[name] for name in kit.names(model.graph.input)])
    np.testing.assert_allclose(found, expected[0], rtol=1e-6)


@pytest.mark.parametrize("seed", range(2000, 2040))
def test_folding_a_model_of_onnx_ir_keeps_the_values(seed):
    model = Builder(seed).model()
    expected, folded = by_numpy(model), onnx_ir.from_proto(model)
    DynamoOnnxHelper.fold_transpose_initializers(folded)
    after = onnx_ir.to_proto(folded)
    kit.assert_valid(after)
    assert kit.interface(after) == kit.interface(model)
    kit.assert_same(by_numpy(after), expected)
