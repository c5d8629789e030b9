"""Builds small models, and judges an edit by onnx's checker and by onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper

IMPORTS = '"": 18, "lib": 1'


def model_of(graph, *functions, ir=10, imports=IMPORTS):
    """From ONNX's text syntax. A function without a header is in the domain `lib`."""
    header = f'<domain: "lib", opset_import: [{imports}]>'
    bodies = [text if text.startswith("<") else f"{header} {text}" for text in functions]
    top = f"<ir_version: {ir}, opset_import: [{imports}]> main {graph}"
    return onnx.parser.parse_model("\n".join([top, *bodies]))


def names(entries):
    return [entry.name for entry in entries]


def interface(model):
    weights = set(names(model.graph.initializer)) if model.ir_version < 4 else ()
    return [n for n in names(model.graph.input) if n not in weights], names(model.graph.output)


def graphs_of(body):
    yield body
    for node in body.node:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs_of(graph)


def ops(body):
    return [node.op_type for graph in graphs_of(body) for node in graph.node]


def results(model):
    """Every output, for seeded inputs, with the conditions true and then false."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    is_proto = isinstance(model, onnx.ModelProto)
    session = onnxruntime.InferenceSession(
        model.SerializeToString() if is_proto else model, options
    )
    random, outputs = np.random.default_rng(0), []
    for condition in (True, False):
        feeds = {}
        for entry in session.get_inputs():
            shape = [size if isinstance(size, int) else 3 for size in entry.shape]
            numbers = random.integers(-9, 9, shape).astype(np.float32)
            feeds[entry.name] = np.full(shape, condition) if "bool" in entry.type else numbers
        outputs += session.run(None, feeds)
    return outputs


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def assert_valid(model):
    onnx.checker.check_model(model, full_check=True)
    for graph in graphs_of(model.graph):
        assert len(set(names(graph.value_info))) == len(graph.value_info)


def apply(editor, method, *arguments):
    is_static = method == "fold_transpose_initializers"
    getattr(editor, method)(*((editor,) if is_static else arguments))


def edited(model, method, *arguments, renames=False, same_as=None):
    """Edits in place, and asserts that the model is valid and computes what it did."""
    assert_valid(model)
    public, expected = interface(model), results(same_as or model)
    apply(DynamoOnnxHelper(model), method, *arguments)
    assert_valid(model)
    assert renames or interface(model) == public
    assert_same(results(model), expected)
    return model


def weighty_model(width=48):
    """Weights in each place that can hold one, behind a Transpose, a Constant and a Dropout."""
    random = np.random.default_rng(1)

    def weight(name, rows=width):
        return numpy_helper.from_array(random.integers(-2, 3, (rows, width)).astype("f4"), name)

    model = model_of(
        f"""(float[1,{width}] x, bool c) => (float[1,{width}] y) {{
            t = Transpose(w)  k = Constant<value_int = 0>()
            a = MatMul(x, t)  d = Dropout(a)  b = MatMul(d, k)  e = Add(b, small)  f = lib.F(e)
            y = If(c) <then_branch = yes () => (float[1,{width}] p) {{ p = MatMul(f, inner) }},
                       else_branch = no () => (float[1,{width}] q) {{ q = Neg(f) }}> }}""",
        "F (e) => (f) { own = Constant<value_int = 0>()  f = MatMul(e, own) }",
    )
    model.graph.initializer.extend([weight("w"), weight("small", 1)])
    model.graph.node[-1].attribute[0].g.initializer.append(weight("inner"))
    for constant in (model.graph.node[1], model.functions[0].node[0]):
        constant.attribute[0].CopyFrom(helper.make_attribute("value", weight("")))
    return model


LAYOUTS = ("embedded", "one file", "many files")


def write(model, path, layout="embedded", location=None):
    path.parent.mkdir(exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(
        copy,
        str(path),
        save_as_external_data=layout != "embedded",
        all_tensors_to_one_file=layout == "one file",
        location=location or f"{path.name}.data",
        convert_attribute=True,
    )
    return path


def tree(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
