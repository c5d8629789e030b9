"""Applies a list of edits from file to file, and says what each one did."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from lowerkit._collector import collector_paused
from lowerkit._wording import counted
from lowerkit.onnx._editor.edits import (
    calls,
    constants,
    initializers,
    inlining,
    lm_head,
    metadata,
    outputs,
    removal,
    renaming,
    transposes,
)
from lowerkit.onnx._editor.edits.scopes import Namespace
from lowerkit.onnx._editor.precision import conversion
from lowerkit.onnx._editor.storage import loading, saving
from lowerkit.onnx._file import protos


def _update_edges(model: ModelProto, mapping: dict[str, str]) -> str:
    space = Namespace(model)
    known = {name for scope in space.scopes for name in (*scope.definitions, *scope.uses)}
    for name in mapping:
        if name not in known:
            raise calls.NoMatchError("value named", name, known)
    renaming.rename(model, mapping)
    return f"renamed {counted(len(mapping), 'value')}"


def _unroll_function(model: ModelProto, name: str) -> str:
    public = [*model.graph.input, *model.graph.output]
    before = [info.name for info in public]
    line = f"inlined {counted(inlining.unroll(model, name), 'call')} of {name!r}"
    renamed = [
        f"{a!r} is now {b.name!r}" for a, b in zip(before, public, strict=True) if a != b.name
    ]
    return "; ".join([line, *dict.fromkeys(renamed)])


def _remove_function(model: ModelProto, text: str, input_id: int, output_id: int) -> str:
    done, kept = removal.remove_function(model, text, input_id, output_id)
    rest = f"; kept {kept:,} with another output in use" if kept else ""
    return f"removed {counted(done, 'node')} matching {text!r}{rest}"


def _remove_lm_head_layer(model: ModelProto) -> str:
    if lm_head.is_a_function(model):
        return _remove_function(model, *lm_head.FUNCTION)
    names = ", ".join(map(repr, lm_head.remove_by_structure(model)))
    return f"removed the language-model head; {names} now has the hidden states"


def _keep_outputs(model: ModelProto, names: list[str]) -> list[str]:
    dropped, shapeless = outputs.keep_outputs(model, names)
    parts = ", ".join(counted(count, noun) for noun, count in dropped.items() if count)
    line = f"kept {counted(len(model.graph.output), 'output')}; dropped {parts or 'nothing'}"
    return [line, *map(outputs.no_shape_warning, shapeless)]


def _remove_dropout_layer(model: ModelProto) -> str:
    done, kept = removal.remove_dropout(model)
    rest = f"; kept {kept:,} that may have an effect" if kept else ""
    return f"removed {counted(done, 'dropout')}{rest}"


def _add_initializer(model: ModelProto, name: str, path: str) -> str:
    try:
        array = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call]
        is_text = array.dtype.kind in "SU"
        dtype = np.dtype(object) if is_text else array.dtype.newbyteorder("=")
        data_type = helper.np_dtype_to_tensor_dtype(dtype)
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path!r} is not a .npy file of an ONNX type: {error}") from None
    tensor = initializers.make_tensor(name, data_type, array.shape, array, raw=True)
    initializers.Adder().add(model, tensor)
    return f"added {name!r}, {array.dtype.name}{list(array.shape)}"


def _convert_constants(model: ModelProto, min_size: int) -> str:
    count = constants.convert_constants(model, min_size)
    return f"converted {counted(count, 'constant')} to initializers"


_EDITS: dict[str, Callable[..., str | list[str]]] = {
    "update_edges": _update_edges,
    "unroll_function": _unroll_function,
    "remove_function": _remove_function,
    "remove_dropout_layer": _remove_dropout_layer,
    "remove_lm_head_layer": _remove_lm_head_layer,
    "keep_outputs": _keep_outputs,
    "convert_precision": conversion.convert,
    "add_initializer": _add_initializer,
    "convert_constants_to_initializers": _convert_constants,
    "clear_metadata": lambda m: f"cleared {counted(metadata.clear_metadata(m), 'metadata field')}",
    "fold_transpose_initializers": lambda m: (
        f"folded {counted(transposes.fold_in_proto(m), 'transpose')}"
    ),
}


def _node_count(model: ModelProto) -> int:
    return sum(1 for _ in protos.all_nodes(model))


def edit_file(
    source: str, target: str, edits: Sequence[tuple[str, Sequence[Any]]], external_data: bool | None
) -> list[str]:
    """Loads, edits and saves a model, and returns the lines of a report.

    Each edit is the name of a method of the helper, and its arguments.
    """
    # Two edits of one file in place both count, if the second loads it after the first has saved.
    with saving.turn_at(target):
        model, origin = loading.load(source)
        calls.refuse_recursion(model)
        nodes, size = _node_count(model), sum(file.size for file in origin.files())
        lines = []
        for method, arguments in edits:
            with collector_paused():
                said = _EDITS[method](model, *arguments)
            lines += [said] if isinstance(said, str) else said
        new_size = saving.save(model, origin, target, external_data)
    return [
        *lines,
        f"nodes: {nodes:,} -> {_node_count(model):,}",
        f"bytes: {size:,} -> {new_size:,}",
    ]
