"""An ONNX model in a file. It needs no torch."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from lowerkit._check import closeness
from lowerkit._check.locating import Run
from lowerkit._check.outcomes import UncheckableError
from lowerkit._check.runtimes.process import Runtime
from lowerkit._check.sizes import UNBOUNDED
from lowerkit._check.subjects import Slot, Subject
from lowerkit._weights.tensor import to_numpy
from lowerkit.onnx._editor.edits import scopes
from lowerkit.onnx._editor.edits.passthrough import Prover
from lowerkit.onnx._editor.storage import loading, saving
from lowerkit.onnx._file import elements, formats, protos

_RANGES = "pkg.torch.export.ExportedProgram.range_constraints"
_HALVES = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_QUANTIZING = re.compile("Quantize|QLinear|Integer|NBits")
_DRAWING = re.compile("Random|Bernoulli|Multinomial")


def _precisions(model: ModelProto) -> Iterator[str]:
    types = {tensor.data_type for tensor, _ in protos.all_tensors(model)}
    for node in protos.all_nodes(model):
        if _QUANTIZING.search(node.op_type):
            yield closeness.QUANTIZED
        elif node.op_type == "Cast":
            types.update(attribute.i for attribute in node.attribute)
    yield from (name for data_type, name in _HALVES.items() if data_type in types)


def _drawing_operator(model: ModelProto) -> str | None:
    op_types = {node.op_type for node in protos.all_nodes(model)}
    if "Dropout" in op_types:
        spaces = scopes.namespaces(model)
        prover = Prover(spaces)
        for scope in (scope for space in spaces for scope in space.scopes):
            for node in scope.nodes:
                if protos.is_standard(node, "Dropout") and not prover.source_of(scope, node, 0):
                    return "Dropout"
    return next(filter(_DRAWING.match, sorted(op_types)), None)


def _slot(info: Any) -> Slot:
    if not info.type.HasField("tensor_type"):
        raise UncheckableError(f"its input {info.name!r} is not a tensor")
    tensor = info.type.tensor_type
    dims = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or f"{info.name}:{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    dtype = elements.numpy_type(tensor.elem_type).name
    return Slot(info.name, dtype, dims if tensor.HasField("shape") else None)


def _array(value: Any, slot: Slot) -> Any:
    if not hasattr(value, "shape"):
        return np.asarray(value).astype(slot.dtype)
    array = to_numpy(value)
    if array.dtype.kind == "c" and "complex" not in slot.dtype:
        return np.stack([array.real, array.imag], -1)
    return array


class OnnxSubject(Subject):
    can_record = True

    def __init__(self, path: str, folder: Path, stack: contextlib.ExitStack) -> None:
        self.model, self._origin = loading.load(path)
        if drawing := _drawing_operator(self.model):
            raise UncheckableError(f"it draws random numbers in a {drawing} node")
        runnable = path
        if self._origin.format != formats.BINARY:
            saving.save(self.model, self._origin, runnable := str(folder / "binary.onnx"), None)
        graph = self.model.graph
        given = {
            x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))
        }
        slots = [_slot(info) for info in graph.input if info.name not in given]
        super().__init__("onnxruntime", slots, closeness.coarsest(_precisions(self.model)))
        self.process = stack.enter_context(Runtime("onnx", runnable))

    def dims_for(self, shapes: Sequence[Sequence[int]]) -> list[Sequence[int | str]]:
        """torch notes the ranges under names of its own. So each one that could be meant counts."""
        text = next((x.value for x in self.model.graph.metadata_props if x.key == _RANGES), "")
        declared = {
            name: (int(low) if int(low) > 2 else 1, int(high) if high.isdigit() else UNBOUNDED[1])
            for name, low, high in re.findall(r"(s\d+): VR\[(\d{1,18}), (\w{1,18})\]", text)
        }
        dims, ranges = super().dims_for(shapes), dict(declared)
        for names, shape in zip(dims, shapes, strict=True):
            for name, size in zip(names, shape, strict=False):
                if isinstance(name, str):
                    fitting = [UNBOUNDED, *(x for x in declared.values() if x[0] <= size <= x[1])]
                    ranges.setdefault(name, (max(fitting)[0], min(high for _, high in fitting)))
        self.ranges = ranges
        return dims

    def _feed(self, values: Sequence[Any]) -> dict[str, Any]:
        return {x.name: _array(value, x) for x, value in zip(self.slots, values, strict=True)}

    def run(self, values: Sequence[Any]) -> list[tuple[str, Any]]:
        return list(self.process.call("run", self._feed(values)))

    def record(self, values: Sequence[Any]) -> Run:
        run: Run = self.process.call("record", self._feed(values))
        return run
