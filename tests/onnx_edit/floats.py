"""Judges a conversion between float types.

onnxruntime's CPU computes most float16 nodes in float32, which would hide an overflow. So the
oracle for values is onnx's reference evaluator, which computes in the types that the graph states.
"""

import collections

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
NAMES = {helper.np_dtype_to_tensor_dtype(np.dtype(t)): name for name, t in DTYPES.items()}


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def types_of(model):
    """The name of each float value's type, by onnx's own inference."""
    found = {}
    for graph in kit.graphs_of(onnx.shape_inference.infer_shapes(model).graph):
        found |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for info in (*graph.input, *graph.value_info, *graph.output):
            inner = info.type.sequence_type.elem_type
            found[info.name] = info.type.tensor_type.elem_type or inner.tensor_type.elem_type
    return {name: NAMES[kind] for name, kind in found.items() if kind in NAMES}


def having(model, dtype):
    return {name for name, kind in types_of(model).items() if kind == dtype}


def assert_no_needless_cast(model):
    types = types_of(model)
    nodes = [node for graph in kit.graphs_of(model.graph) for node in graph.node]
    returned = {info.name for graph in kit.graphs_of(model.graph) for info in graph.output}
    read = returned.union(*(node.input for node in nodes))
    casts = [n for n in nodes if n.op_type == "Cast" and n.input[0] in types]
    results = {node.output[0] for node in casts if node.output[0] in types}
    for node in casts:
        assert node.input[0] not in results, node
        assert node.output[0] not in types or node.output[0] in read, node
        assert types[node.input[0]] != types.get(node.output[0]), node
    inner = [node for node in casts if node.output[0] in results - returned]
    repeats = collections.Counter((node.input[0], types[node.output[0]]) for node in inner)
    assert max(repeats.values(), default=1) == 1


def converted(model, dtype="float16", **options):
    """A converted copy and its summary. It must be valid, tidy, and the same after a second run."""
    result = copy_of(model)
    summary = DynamoOnnxHelper(result).convert_precision(dtype, **options)
    kit.assert_valid(result)
    assert kit.interface(result) == kit.interface(model)
    if not options.get("convert_io"):
        assert result.graph.output == model.graph.output
        assert model.ir_version < 4 or result.graph.input == model.graph.input
    if not options.get("keep"):
        assert_no_needless_cast(result)
    again = copy_of(result)
    DynamoOnnxHelper(again).convert_precision(dtype, **options)
    assert again == result
    return result, summary


def evaluate(model, *inputs):
    feeds = {}
    for info, given in zip(model.graph.input, inputs, strict=False):
        kind = info.type.tensor_type.elem_type
        feeds[info.name] = np.asarray(given, helper.tensor_dtype_to_np_dtype(kind))
    with np.errstate(all="ignore"):
        return [np.asarray(x, np.float64) for x in ReferenceEvaluator(model).run(None, feeds)]


def assert_agrees(result, model, *inputs, rtol=4e-3, atol=0.0):
    for found, expected in zip(evaluate(result, *inputs), evaluate(model, *inputs), strict=True):
        assert not np.isnan(expected).any()
        np.testing.assert_allclose(found, expected, rtol, atol)


def weight_of(model, name):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    assert tensor.data_location == TensorProto.DEFAULT
    return onnx.numpy_helper.to_array(tensor)
