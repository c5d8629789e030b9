"""convert_precision: the graph's types, in every direction."""

import itertools
import random

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from onnx_edit.floats import DTYPES, assert_agrees, converted, copy_of, having, types_of, weight_of
from onnx_edit.kit import model_of

DIRECTIONS = list(itertools.permutations(DTYPES, 2))
X = [[1, -2], [3, 0.5]]
HEAD = "(float[2,2] x) => (float[2,2] y)"
W = "<float[2,2] w = {1, 2, -1, 0.5}>"


def layer(dtype="float32", imports='"": 21'):
    kind = dtype.removesuffix("32")
    model = model_of(
        f"({kind}[2,2] x) => ({kind}[2,2] y) <{kind}[2,2] a> {{ a = MatMul(x, w)  y = Relu(a) }}",
        imports=imports,
    )
    model.graph.initializer.append(numpy_helper.from_array(np.array(X, DTYPES[dtype]), "w"))
    return model


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
@pytest.mark.parametrize("convert_io", [False, True])
def test_every_direction(source, target, convert_io):
    result, summary = converted(model := layer(source), target, convert_io=convert_io)
    assert summary == f"converted 2 nodes and 1 constant to {target}"
    assert kit.ops(result.graph).count("Cast") == (0 if convert_io else 2)
    assert having(result, source) == (set() if convert_io else {"x", "y"})
    assert_agrees(result, model, X, rtol=0)


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("f2"), torch.float16, TensorProto.FLOAT16])
def test_a_type_of_any_library(dtype):
    assert "w" in having(converted(layer(), dtype)[0], "float16")


@pytest.mark.parametrize(
    "constant",
    [
        "k = Constant<value = float[2] {1.5, 2}>()",
        "k = Constant<value_float = 1.5>()",
        "k = Constant<value_floats = [1.5, 2.0]>()",
        "s = Shape(x)  k = ConstantOfShape<value = float[1] {1.5}>(s)",
        "s = Shape(x)  k = ConstantOfShape(s)",
        "s = Shape(x)  k = Cast<to = 1>(s)",
        "s = Shape(x)  k = CastLike(s, x)",
        "d = Constant<value = double {1.5}>()  k = Cast<to = 1>(d)",
        "a = Neg(x)  k = RandomUniformLike<low = 1.0, high = 1.0>(a)",
        "a = Neg(x)  k = RandomNormalLike<dtype = 1, mean = 1.0, scale = 1e-20>(a)",
    ],
)
def test_each_way_to_state_a_type(constant):
    model = model_of(f"{HEAD} {{ {constant}  y = Add(x, k) }}")
    result, _ = converted(model)
    assert "k" in having(result, "float16")
    kit.assert_same(kit.results(result), kit.results(model))


def test_an_annotation_follows_a_copy_that_goes():
    model = model_of(
        f"{HEAD} {W} {{ a = Neg(x)  b = Identity(a)  s = Identity(w)  y = Mul(b, s) }}"
    )
    note = model.graph.quantization_annotation.add(tensor_name="b")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="s")
    result, _ = converted(model)
    [note] = result.graph.quantization_annotation
    assert "Identity" not in kit.ops(result.graph)
    assert (note.tensor_name, note.quant_parameter_tensor_names[0].value) == ("a", "w")


def test_a_sparse_constant():
    model = model_of(f"{HEAD} {{ k = Constant<value_float = 0.0>()  y = Add(x, k) }}")
    parts = map(numpy_helper.from_array, (np.float32([2.5]), np.int64([3])))
    sparse = helper.make_sparse_tensor(*parts, [2, 2])
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("sparse_value", sparse))
    result, _ = converted(model)
    assert "k" in having(result, "float16")
    kit.assert_same(kit.results(result), kit.results(model))


@pytest.mark.parametrize(
    ("body", "narrow"),
    [
        (
            """y = If(c) <then_branch = t () => (float[2,2] p) { p = MatMul(x, w) },
                else_branch = e () => (float[2,2] q)
                    <float[2,2] v = {1, 2, 3, 4}> { q = Add(x, v) }>""",
            {"p", "q", "v", "w"},
        ),
        (
            """n = Constant<value = int64 {2}>()
            r, all = Loop(n, , x) <body = b (int64 i, bool go, float[2,2] h)
                => (bool on, float[2,2] g, float[2,2] s)
                { on = Identity(go)  g = MatMul(h, w)  s = Neg(h) }>
            z = Constant<value = int64[1] {0}>()
            t = ReduceSum<keepdims = 0>(all, z)  y = Add(r, t)""",
            {"h", "g", "s", "r", "w"},
        ),
        (
            """z = Constant<value = float[2] {1, 0}>()
            last, y = Scan(z, x) <num_scan_inputs = 1, body = b (float[2] h, float[2] row)
                => (float[2] g, float[2] s) { g = Add(h, row)  s = MatMul(g, w) }>""",
            {"z", "h", "row", "g", "s", "w"},
        ),
        (
            """a = MatMul(x, w)  e = SequenceEmpty()  f = SequenceInsert(e, a)
            g = SequenceMap(f) <body = b (float[2,2] p) => (float[2,2] q) { q = Add(p, w) }>
            y = ConcatFromSequence<axis = 0>(g)""",
            {"a", "e", "f", "g", "p", "q"},
        ),
        (
            "a = MatMul(x, w)  o = Optional(a)  b = OptionalGetElement(o)  y = Abs(b)",
            {"a", "b"},
        ),
    ],
    ids=["If", "Loop", "Scan", "sequences", "optional"],
)
def test_subgraphs_and_containers(body, narrow):
    model = model_of(f"(float[2,2] x, bool c) => (float[2,2] y) {W} {{ {body} }}")
    result, _ = converted(model)
    assert having(result, "float16") >= narrow
    kit.assert_same(kit.results(result), kit.results(model))
    back, _ = converted(converted(result, "bfloat16")[0], "float32")
    assert set(types_of(back).values()) == {"float32"}
    assert "Cast" not in kit.ops(back.graph)


def test_a_loop_that_hands_its_input_on_in_two_types():
    model = model_of(
        """(float[2,2] x) => (float[2,2] y, float[2,2,2] all) <int64 n = {2}> { a = Neg(x)
            r, all = Loop(n, , a) <body = b (int64 i, bool go, float[2,2] h)
                => (bool go, float[2,2] g, float[2,2] h) { g = Add(h, h) }>
            y = Abs(r) }"""
    )
    for keep in [], ["Add"], ["Loop"]:
        kit.assert_same(kit.results(converted(model, keep=keep)[0]), kit.results(model))


def test_a_sequence_that_is_an_output_keeps_its_type():
    model = model_of(
        f"""(float[2,2] x) => (seq(float[2,2]) y) {W}
        {{ a = MatMul(x, w)  y = SequenceConstruct(a, x) }}"""
    )
    assert having(converted(model)[0], "float32") == {"x", "y", "a_float32"}
    assert not having(converted(model, convert_io=True)[0], "float32")


FUNCTIONS = (
    "Inner (a) => (b) { k = Constant<value_float = 0.5>()  [scale] b = Mul(a, k) }",
    "Outer (a, w) => (b) { t = lib.Inner(a)  b = MatMul(t, w) }",
)


@pytest.mark.parametrize(
    ("keep", "left"),
    [((), []), (["Outer"], ["Outer"]), (["first"], ["Outer"]), (["scale"], ["Inner"])],
)
def test_functions_are_inlined_unless_they_are_kept(keep, left):
    model = model_of(f"{HEAD} {W} {{ [first] a = lib.Outer(x, w)  y = Abs(a) }}", *FUNCTIONS)
    result, summary = converted(model, keep=keep)
    assert kit.names(result.functions) == left
    assert summary.startswith(f"inlined {2 - len(left)} function")
    assert ("w" in having(result, "float16")) == (left != ["Outer"])
    kit.assert_same(kit.results(result), kit.results(model))


@pytest.mark.parametrize("keep", ["MatMul", ["product"]])
def test_a_kept_node_keeps_a_weight_that_it_shares(keep):
    model = model_of(f"{HEAD} {W} {{ [product] a = MatMul(x, w)  y = Add(a, w) }}")
    result, summary = converted(model, keep=keep)
    assert having(result, "float32") == {"x", "w", "a", "y"}
    assert "kept 1 initializer, 1 MatMul in float32: as asked" in summary


def test_inputs_that_a_schema_fixes_stay_float32():
    model = model_of(
        """(float[1,1,2,2] x) => (float[1,1,2,6] y) <float[4] scales = {1, 1, 1, 3}>
        { a = Neg(x)  y = Resize(a, , scales) }"""
    )
    result, _ = converted(model)
    assert having(result, "float32") == {"x", "scales", "y"}
    kit.assert_same(kit.results(result), kit.results(model))


def test_a_normalizations_statistics_keep_their_own_type():
    model = model_of(
        """(float[2,2] x) => (float[2,2] y) <float[2] g = {1, 2}>
        { a, mean = LayerNormalization(x, g)  y = Add(a, mean) }"""
    )
    result, _ = converted(model)
    assert having(result, "float32") == {"x", "mean", "y"}


def test_casts_that_were_there_are_not_doubled():
    model = model_of(
        """(float16[2,2] x) => (float[2,2] y, int32[2,2] n, float16[2,2] z) {
            a = Cast<to = 1>(x)  b = Cast<to = 16>(a)  c = Cast<to = 1>(b)  d = Neg(c)
            y = Cast<to = 1>(d)  n = Cast<to = 6>(y)  z = CastLike(d, x) }"""
    )
    assert kit.ops(converted(model)[0].graph) == ["Neg", "Cast", "Cast"]


@pytest.mark.parametrize("declared", ["", ", float[2,2] b"])
def test_an_unknown_operator_keeps_float32_around_it(declared):
    model = model_of(
        f"""{HEAD} {W[:-1]}{declared}>
        {{ a = Neg(x)  b = lib.Mine(a)  c = MatMul(b, w)  y = Abs(c) }}"""
    )
    summary = DynamoOnnxHelper(model).convert_precision("float16")
    assert "kept 1 Mine in float32: the operator is unknown" in summary
    assert kit.ops(model.graph) == ["Cast", "Neg", "Cast", "Mine", "Cast", "MatMul", "Abs", "Cast"]
    assert [node.attribute[0].i for node in model.graph.node if node.attribute] == [10, 1, 10, 1]


def test_an_opset_that_lacks_the_type():
    result, summary = converted(layer(imports='"": 12'), "bfloat16")
    assert result == layer(imports='"": 12')
    assert "1 MatMul, 1 Relu in float32: the opset has no bfloat16 for the operator" in summary
    model = model_of(f"{HEAD} {W} {{ a = MatMul(x, w)  b = Softplus(a)  y = Abs(b) }}")
    result, summary = converted(model, "bfloat16")
    assert {"a", "w"} <= having(result, "bfloat16")
    assert "kept 1 Softplus in float32: the opset has no" in summary


def test_weights_that_are_inputs():
    head = "(float[2,2] x, float[2,2] w) => (float[2,2] y)"
    model = model_of(f"{head} {W} {{ y = MatMul(x, w) }}")
    result, summary = converted(model)
    assert "w" in having(result, "float32")
    assert "a weight that is also an input keeps its type" in summary
    assert not having(converted(model, convert_io=True)[0], "float32")
    listed = model_of(f"{head} {W} {{ y = MatMul(x, w) }}", ir=3, imports='"": 9')
    assert weight_of(converted(listed)[0], "w").dtype == np.float16


def test_a_sparse_weight_that_is_an_input_keeps_its_type():
    model = model_of("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(np.float32([2]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    result = copy_of(model)
    assert "also an input" in DynamoOnnxHelper(result).convert_precision("float16")
    assert result.graph.input == model.graph.input
    assert result.graph.sparse_initializer == model.graph.sparse_initializer


def test_quantized_operators_stay_together():
    model = model_of(
        f"""{HEAD}
            <float s = {{0.5}}, int8 z = {{0}}, int8[2,2] q = {{1, 2, 3, 4}}, float k = {{2}}> {{
            a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)
            w = DequantizeLinear(q, s, z)
            c = MatMul(b, w)  r = Relu(c)  d = QuantizeLinear(r, s, z)
            e = DequantizeLinear(d, s, z)
            y = Mul(e, k) }}""",
        imports='"": 21',
    )
    result, summary = converted(model)
    assert having(result, "float16") == {"k", "e_float16", "y_float16"}
    assert "they quantize" in summary
    kit.assert_same(kit.results(result), kit.results(model))


def invalid(body):
    return model_of(f"{HEAD} {{ t = lib.Inner(x)  {body} }}", FUNCTIONS[0])


def damaged(change):
    change(model := invalid("y = MatMul(t, x)"))
    return model


def elsewhere(model):
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[2], data_location=1)
    tensor.external_data.add(key="location", value="w.bin")


@pytest.mark.parametrize(
    ("model", "arguments", "error", "message"),
    [
        (layer(), {"dtype": "int8"}, ValueError, "the types are float32, float16 and bfloat16"),
        (layer(), {"keep": ["Matmul"]}, LookupError, "'Matmul'; near names: 'MatMul'"),
        (layer(), {"keep": [""]}, LookupError, "no operator or node named ''"),
        (layer(), {"keep": [3]}, TypeError, "must be a string"),
        (layer(imports='"": 5'), {}, ValueError, "older than 6"),
        (
            layer(imports='"": 11'),
            {"dtype": "bfloat16", "convert_io": True},
            ValueError,
            "opset 13",
        ),
        (invalid("y = Neg(a)  a = Neg(t)"), {}, ValueError, "'a' is read before"),
        (invalid("y = Neg(t)  y = Abs(t)"), {}, ValueError, "'y' is defined twice"),
        (damaged(lambda m: m.training_info.add()), {}, ValueError, "training"),
        (damaged(lambda m: setattr(m, "ir_version", 3)), {"dtype": "bfloat16"}, ValueError, "IR"),
        (damaged(elsewhere), {}, ValueError, "open the model with DynamoOnnxHelper.load"),
        (
            damaged(lambda m: m.graph.initializer.add(name="w", data_type=1, raw_data=b"123")),
            {},
            ValueError,
            "'w' does not fit its shape",
        ),
    ],
)
def test_a_refusal_changes_nothing(model, arguments, error, message):
    before = copy_of(model)
    with pytest.raises(error, match=message):
        DynamoOnnxHelper(model).convert_precision(**({"dtype": "float16"} | arguments))
    assert model == before


EXTREMES = {"tiny": 1e-9, "large": 1e9, "lowest": np.finfo("f4").min}


class MixedBuilder:
    """Graphs with values of all three types, whose arithmetic is exact, or else hazardous."""

    def __init__(self, seed, is_exact=True):
        self.random, self.count, self.is_exact = random.Random(seed), 0, is_exact

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def typed(self, visible, kind, lines):
        name = self.random.choice(list(visible))
        if visible[name] != kind or self.random.random() < 0.2:
            lines.append(f"{(cast := self.name())} = Cast<to = {kind}>({name})")
            return cast
        return name

    def graph(self, visible, kinds, depth):
        lines, visible = [], dict(visible)
        for _ in range(self.random.randint(1, 3 if depth else 7)):
            kind, result = self.random.choice([1, 10, 16]), self.name()
            a, b = (self.typed(visible, kind, lines) for _ in range(2))
            choices = [f"Neg({a})", f"Max({a}, {b})", f"Identity({a})", f"Transpose({a})"]
            choices += f"Where(c, {a}, {b})", f"CastLike({self.random.choice(list(visible))}, {a})"
            choices += f"Cast<to = {kind}>(n)", f"Floor({a})", f"Reshape({a}, s)"
            if not self.is_exact:
                choices += f"Mul({a}, {a})", f"Div({a}, {b})", f"Add({a}, {b})", f"Softmax({a})"
                choices += f"CastLike({self.random.choice(list(EXTREMES))}, {a})", f"Sqrt({a})"
                mean, sine = self.name(), self.name()
                lines.append(f"{mean} = ReduceMean({a})")
                choices.append(f"Expand({mean}, s)")
                if kind == 1 and self.random.random() < 0.3:
                    lines.append(f"{sine} = Sin({b})")
                    choices = [f"Neg({sine})"]
            if depth < 2 and self.random.random() < 0.15:
                yes, no = (self.body([], visible, [kind], depth) for _ in range(2))
                choices = [f"If(c) <then_branch = {yes}, else_branch = {no}>"]
            elif depth < 2 and self.random.random() < 0.15:
                choices = [
                    f"Loop(trips, yes, {a}) <body = {self.body([kind], visible, [kind], depth)}>"
                ]
            lines.append(f"{result} = {self.random.choice(choices)}")
            visible[result] = kind
        results = []
        for kind in kinds:
            source = self.typed(dict(list(visible.items())[-4:]), kind, lines)
            if not lines[-1].startswith(f"{source} =") or source in dict(results):
                lines.append(f"{(copy := self.name())} = Identity({source})")
                source = copy
            results.append((source, kind))
        return "\n".join(lines), self.declared(results)

    @staticmethod
    def declared(pairs):
        return [f"{TensorProto.DataType.Name(kind).lower()}[2,2] {name}" for name, kind in pairs]

    def body(self, carried, visible, kinds, depth):
        own = {self.name(): kind for kind in carried}
        lines, results = self.graph(visible | own, kinds, depth + 1)
        inputs = self.declared(own.items())
        if carried:
            go, on = self.name(), self.name()
            inputs = [f"int64 {self.name()}", f"bool {go}", *inputs]
            lines, results = f"{on} = Identity({go})\n{lines}", [f"bool {on}", *results]
        return f"g ({', '.join(inputs)}) => ({', '.join(results)}) {{ {lines} }}"

    def model(self):
        x, w, *kinds = self.random.choices([1, 10, 16], k=5)
        lines, results = self.graph({"x": x, "w": w}, kinds, 0)
        given = "<int64[2,2] n = {1, 2, 3, 4}, int64[2] s = {2, 2}, "
        given += "int64 trips = {2}, bool yes = {1}>"
        head = f"({self.declared([('x', x)])[0]}, bool c) => ({', '.join(results)})"
        model = model_of(f"{head} {given} {{ {lines} }}", imports='"": 21')
        values = np.array(X, helper.tensor_dtype_to_np_dtype(w)).T
        model.graph.initializer.append(numpy_helper.from_array(values, "w"))
        for name, value in EXTREMES.items():
            model.graph.initializer.append(
                numpy_helper.from_array(np.full((2, 2), value, "f4"), name)
            )
        return onnx.shape_inference.infer_shapes(model) if self.random.random() < 0.5 else model


def check_mixed_graph(seed):
    builder = MixedBuilder(seed, is_exact=seed % 3 > 0)
    kit.assert_valid(model := builder.model())
    result = model
    for dtype in builder.random.sample(list(DTYPES), 2):
        present = sorted(set(kit.ops(result.graph)) - {"Cast", "CastLike", "Identity"})
        keep = builder.random.sample(present, int(bool(present) and builder.random.random() < 0.4))
        result, _ = converted(result, dtype, convert_io=builder.random.random() < 0.3, keep=keep)
        for condition in (True, False) if builder.is_exact else ():
            assert_agrees(result, model, X, condition, rtol=0)


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_random_graphs_of_mixed_types(first):
    for seed in range(first, first + 20):
        check_mixed_graph(seed)


@pytest.mark.sweep
def test_many_more_random_graphs():
    for seed in range(100, 3000):
        check_mixed_graph(seed)
