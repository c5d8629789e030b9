"""A graph that C encodes has stock's bytes, and what is not plain gets stock's treatment."""

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.onnx._internal.exporter._core import TorchTensor

from lowerkit import _C
from lowerkit.onnx._dynamo.ir_objects import HOST
from lowerkit.onnx._dynamo.ir_payloads import tiny_array
from onnx_export import kit
from onnx_export.random_graphs import FLOAT, Builder, random_model
from support import listing

pytestmark = kit.needs_new_hosts
Kind = ir.AttributeType
GRID = np.arange(6).reshape(2, 3)


def attribute(kind, value, **options):
    return lambda node: node.attributes.add(ir.Attr("a", kind, value, **options))


def tensor(array, **options):
    return attribute(Kind.TENSOR, ir.tensor(array, **options))


def on_node(**fields):
    return lambda node: [setattr(node, name, value) for name, value in fields.items()]


def on_output(**fields):
    return lambda node: on_node(**fields)(node.outputs[0])


PLAIN = {
    "integers": attribute(Kind.INTS, [0, -1, 2**63 - 1, -(2**63)]),
    "no integers": attribute(Kind.INTS, []),
    "zero": attribute(Kind.INT, 0, doc_string="why"),
    "floats": attribute(Kind.FLOATS, [-0.0, 0.1, 1e-46, 3e38]),
    "texts": attribute(Kind.STRINGS, ["", "größe", "a\0b"]),
    "tensor": tensor(GRID, name="grid"),
    "bfloat16": tensor(GRID.astype(ml_dtypes.bfloat16)),
    "scalar": tensor(np.array(True)),
    "empty tensor": tensor(np.ones((0, 2), np.float16)),
    "labels": on_node(doc_string="x" * 20_000, domain="my", overload="o", name=None),
    "metadata": lambda node: node.metadata_props.update({"z": "", "é": "1", "a": "2"}),
    "output's metadata": lambda node: node.outputs[0].metadata_props.update(b="1", a="2"),
    "axes": on_output(type=ir.TensorType(FLOAT), shape=ir.Shape([0, None, "a + b", "", 2**40])),
    "no axes": on_output(type=ir.TensorType(FLOAT), shape=ir.Shape([]), doc_string="d"),
    "no rank": on_output(type=ir.TensorType(FLOAT)),
    "absent input": lambda node: node.replace_input_with(0, None),
}
RARE = {
    "too large": attribute(Kind.INTS, [2**63]),
    "beyond float32": attribute(Kind.FLOATS, [1e39, -math.inf, math.nan]),
    "lone surrogate": attribute(Kind.STRING, "\ud800"),
    "bytes": attribute(Kind.STRING, b"\xff"),
    "reference": attribute(Kind.INT, None, ref_attr_name="r"),
    "transposed": tensor(GRID.T),
    "packed": tensor(GRID.astype(ml_dtypes.int4)),
    "torch's": tensor(torch.ones(2)),
    "described tensor": tensor(GRID, doc_string="d"),
    "number in metadata": lambda node: node.metadata_props.update(a=1),
    "shape alone": on_output(shape=ir.Shape([2])),
    "denoted axis": on_output(type=ir.TensorType(FLOAT), shape=ir.Shape([2], denotations=["N"])),
    "denoted type": on_output(type=ir.TensorType(FLOAT, denotation="IMAGE")),
    "sequence": on_output(type=ir.SequenceType(ir.TensorType(FLOAT))),
    "nameless output": on_output(name=""),
    "output without a name": on_output(name=None),
    "quantized": lambda node: node.outputs[0].meta.update(quant_parameter_tensor_names={"S": "s"}),
}


def with_a_changed_node(change):
    builder = Builder(3)
    middle = builder.add("Cos", builder.add("Sin", builder.input))
    change(middle.producer())
    return builder.finish(builder.add("Neg", builder.add("Abs", builder.input)))


def compare(model):
    def step():
        return ir.to_proto(model).SerializeToString()

    return kit.same_as_stock(step, "graph_bytes", may_raise=True).result


@pytest.mark.parametrize("case", [*PLAIN, *RARE])
def test_a_node(case):
    model = with_a_changed_node((PLAIN | RARE)[case])
    result = compare(model)
    _, stop = _C.ir_graph_nodes(HOST, tuple(model.graph), 0)
    assert (stop == 4 and isinstance(result, bytes)) if case in PLAIN else stop == 1


def weight(tensor=None, **options):
    tensor = ir.tensor(GRID, name="stale") if tensor is None else tensor
    options = {"type": ir.TensorType(tensor.dtype), "shape": tensor.shape} | options
    return ir.Value(name="w", const_value=tensor, **options)


def annotated():
    value = weight()
    value.meta["quant_parameter_tensor_names"] = {"S": "s"}
    return value


PLAIN_WEIGHTS = {
    "array": weight,
    "undescribed": lambda: weight(type=None, shape=None),
    "with metadata": lambda: weight(metadata_props={"b": "1", "a": "2"}, doc_string="d"),
    "scalar": lambda: weight(TorchTensor(torch.tensor(True))),
    "parameter": lambda: weight(TorchTensor(torch.nn.Parameter(torch.randn(3)))),
    "strided bfloat16": lambda: weight(TorchTensor(torch.randn(4, 6).bfloat16()[1:, ::2].T)),
    "complex": lambda: weight(TorchTensor(torch.randn(2, dtype=torch.complex64))),
}
RARE_WEIGHTS = {
    "large": lambda: weight(ir.tensor(np.arange(100))),
    "transposed": lambda: weight(ir.tensor(GRID.T)),
    "packed": lambda: weight(ir.tensor(GRID.astype(ml_dtypes.int4))),
    "of another shape": lambda: weight(ir.Tensor(GRID, shape=ir.Shape([6]))),
    "described": lambda: weight(ir.tensor(GRID, doc_string="d")),
    "text": lambda: weight(ir.tensor(["a"])),
    "meta": lambda: weight(TorchTensor(torch.ones(0, device="meta"))),
    "annotated": annotated,
}


@pytest.mark.parametrize("case", [*PLAIN_WEIGHTS, *RARE_WEIGHTS])
@pytest.mark.parametrize("role", [None, "inputs", "outputs"])
def test_an_initializer(case, role):
    def build():
        torch.manual_seed(0)
        values = [ir.Value(name=name, const_value=ir.tensor(GRID)) for name in "az"]
        values.insert(1, (PLAIN_WEIGHTS | RARE_WEIGHTS)[case]())
        model = with_a_changed_node(PLAIN["axes"])
        model.graph.initializers.update({value.name: value for value in values})
        if role:
            getattr(model.graph, role).append(values[1])
        return model

    kit.same_as_stock(lambda: ir.to_proto(build()), "graph_bytes", may_raise=True)
    value = build().graph.initializers["w"]
    fields = _C.ir_initializer(HOST, value, tiny_array(value.const_value), role == "inputs")
    assert (fields is not None) == (case in PLAIN_WEIGHTS)


@pytest.mark.parametrize("external_data", [False, True])
def test_saving_many_tiny_initializers_among_larger_ones(tmp_path, external_data):
    builder = Builder(3)
    model = builder.finish(builder.add("Neg", builder.input))
    for index in range(1500):
        tensor = TorchTensor(torch.randn(63 + index // 600 if index % 700 else 5000))
        model.graph.register_initializer(ir.Value(name=f"w{index}", const_value=tensor))

    def save():
        torch.onnx.ONNXProgram(model, None).save(tmp_path / "m.onnx", external_data=external_data)
        return listing(tmp_path)

    kit.same_as_stock(save, "graph_bytes", "onnx_save")


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model(seed):
    assert isinstance(compare(random_model(seed)), bytes)


def test_a_graph_that_takes_several_runs():
    builder = Builder(3)
    outputs = [builder.add("Neg", builder.input, note="n" * 9000) for _ in range(100)]
    assert len(compare(builder.finish(*outputs[::7]))) > 900_000


@pytest.mark.parametrize(
    "thing", [None, 3, object.__new__(ir.Node), object.__new__(ir.Value)], ids=range(4)
)
def test_c_declines_what_is_no_whole_node_or_value(thing):
    assert _C.ir_graph_nodes(HOST, (thing,), 0) == (b"", 0)
    assert _C.ir_value_info(HOST, thing) is None
    assert _C.ir_initializer(HOST, thing, GRID, False) is None
    assert _C.ir_value_key(HOST, thing) is None
    assert _C.ir_node_key(HOST, 20, thing, {}) is None
