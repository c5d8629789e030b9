"""The whole edit: what it refuses, and the order of its parts."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from lowerkit._wording import counted
from lowerkit.onnx._editor.edits import calls, inlining, scopes
from lowerkit.onnx._editor.edits.scopes import Namespace
from lowerkit.onnx._editor.precision import flow, rules, summary, types
from lowerkit.onnx._editor.precision.rewrite import Rewriter
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import protos

# The first opset whose Cast takes a number for the type, and the first whose Cast has bfloat16.
_FIRST_OPSET, _BFLOAT16_OPSET = 6, 13


def _target_of(dtype: Any) -> int:
    if isinstance(dtype, int):
        name = types.NAMES.get(dtype)
    elif isinstance(dtype, type) and issubclass(dtype, np.generic):
        name = np.dtype(dtype).name
    else:
        name = str(dtype).removeprefix("torch.")
    for data_type, known in types.NAMES.items():
        if name == known:
            return data_type
    raise ValueError(f"cannot convert to {dtype!r}: the types are float32, float16 and bfloat16")


def _refuse_what_cannot_be_done(
    spaces: Sequence[Namespace], target: int, converts_io: bool
) -> None:
    model, opset = spaces[0].model, spaces[0].standard_opset
    if model.training_info:
        raise ValueError("cannot convert a model that holds training graphs")
    if opset < _FIRST_OPSET or not model.opset_import:
        raise ValueError(f"cannot convert a model whose opset is older than {_FIRST_OPSET}")
    if target == TensorProto.BFLOAT16 and spaces[0].lists_initializers:
        raise ValueError(f"cannot convert the model: IR version {model.ir_version} has no bfloat16")
    if converts_io and target == TensorProto.BFLOAT16 and opset < _BFLOAT16_OPSET:
        raise ValueError(
            f"cannot convert the inputs and outputs: opset {opset} has no bfloat16, "
            f"which came with opset {_BFLOAT16_OPSET}"
        )
    for space in spaces:
        space.root.refuse_unsorted()
    for tensor, _ in protos.all_tensors(model):
        if tensor.data_type in types.NAMES:
            weights.check_data(tensor)


def _spared_functions(spaces: Sequence[Namespace], keep: Collection[str]) -> set[protos.Key]:
    """A function stays whole if `keep` names it, one of its calls or one of its nodes."""
    known: set[str] = set()
    spared = {key for key in calls.by_key(spaces) if key[1] in keep}
    for space in spaces if keep else ():
        for scope in space.scopes:
            for node, key in zip(scope.nodes, scope.callees, strict=True):
                known.update((node.name, node.op_type))
                if node.name in keep:
                    spared.add(key)
                    spared.update([protos.key_of(space.function)] if space.function else ())
    for name in keep:
        if not name or name not in known:
            raise calls.NoMatchError("operator or node named", name, known)
    return spared


def convert(model: ModelProto, dtype: Any, converts_io: bool, keep: Iterable[str]) -> list[str]:
    """Converts the model in place, and returns the lines of a summary."""
    target, kept = _target_of(dtype), dict.fromkeys(calls.as_names(keep))
    spaces = scopes.namespaces(model)
    _refuse_what_cannot_be_done(spaces, target, converts_io)
    lines, space = [], spaces[0]
    # A function has no one set of types: each call may give it others, and other ranges.
    if inlined := calls.by_key(spaces).keys() - _spared_functions(spaces, kept):
        inlining.inline(spaces, inlined, "the functions")
        lines.append(f"inlined {counted(len(inlined), 'function')}")
        space = Namespace(model)
    space = space.without_reused_names()
    found = flow.read(space, target, converts_io, kept)
    lines += summary.lines(found, target, rules.apply(found, target))
    Rewriter(space, found, target).run()
    return lines
