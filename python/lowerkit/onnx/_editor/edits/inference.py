"""Runs onnx's shape inference on a copy of the model without its weights, within limits."""

import re
from collections.abc import Sequence

from onnx import ModelProto, TensorProto, checker, shape_inference

from lowerkit.onnx._editor.edits import calls
from lowerkit.onnx._editor.edits.scopes import Namespace
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import elements, protos

# The limits past which we skip onnx's shape inference. It infers a function anew for each call,
# copies the outer types for each subgraph, and recurses in C++.
MOST_INFERENCE_STEPS = 5_000_000
DEEPEST_CALLS = 100

INVENTED_SYMBOL = re.compile(r"unk__\d+")


def is_affordable(spaces: Sequence[Namespace]) -> bool:
    main, functions = spaces[0], calls.by_key(spaces)
    sizes: dict[Namespace, int] = {}
    depths: dict[Namespace, int] = {}
    for space in (*(functions[key] for key in calls.callees_first(functions)), main):
        callees = [functions[key] for key in calls.calls_in(space, functions)]
        size = sum(len(scope.nodes) for scope in space.scopes) + sum(sizes[c] for c in callees)
        size += sum(len(outer.definitions) for scope in space.scopes for outer in scope.around())
        sizes[space] = min(size, MOST_INFERENCE_STEPS + 1)
        nesting = max(scope.depth for scope in space.scopes)
        depths[space] = 1 + nesting + max((depths[callee] for callee in callees), default=0)
    return sizes[main] <= MOST_INFERENCE_STEPS and depths[main] <= DEEPEST_CALLS


def without_weights(model: ModelProto) -> ModelProto:
    light = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    for function in model.functions:
        protos.append_copy(light.functions, function)
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        entries = getattr(light.graph, field)
        for entry in getattr(model.graph, field):
            protos.append_copy(entries, entry)
    for tensor in model.graph.initializer:
        size = elements.raw_size(tensor.data_type, tensor.dims[:])
        if size is not None and size < weights.SMALLEST_WEIGHT:
            weights.load_tensor(protos.append_copy(light.graph.initializer, tensor))
        else:
            light.graph.initializer.add(
                name=tensor.name,
                data_type=tensor.data_type,
                dims=tensor.dims,
                data_location=TensorProto.EXTERNAL,
            )
    return light


def infer(light: ModelProto, *, follows_data: bool = False) -> ModelProto | None:
    try:
        return shape_inference.infer_shapes(light, data_prop=follows_data)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError):
        return None
