"""Saves the default exporter's programs. Stock lays out a model of stubs, and we fill them."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from lowerkit import files, stream
from lowerkit.onnx import skeleton
from lowerkit.onnx.ir_payloads import payload_of

# Below its threshold, which is no larger than this, stock copies a TensorProto with its typed
# fields.
_SMALL_PROTO_BYTES = 1024


class _Stub(ir.Tensor):  # type: ignore[misc]
    """Has a weight's type and shape. Asked for its bytes, it notes where they belong."""

    def __init__(self, value: Any, stubs: skeleton.Stubs) -> None:
        self.value, self.tensor = value, value.const_value
        self.payload = payload_of(value.name, self.tensor)
        self.offset: int | None = None
        self._stubs = stubs
        super().__init__(
            self,
            self.tensor.dtype,
            shape=self.tensor.shape,
            name=value.name,
            doc_string=getattr(self.tensor, "doc_string", None),
            metadata_props=getattr(self.tensor, "metadata_props", None),
        )
        self._raw = None

    def tobytes(self) -> bytes:
        return self._stubs.add(self.payload)

    def tofile(self, file: BinaryIO) -> None:
        self.offset = file.tell()
        file.seek(self.offset + self.payload.size)


def _weights(model: Any, *, with_main_graph: bool = True) -> list[Any]:
    return [
        value
        for graph in model.graphs()
        if with_main_graph or graph is not model.graph
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING
    ]


@contextlib.contextmanager
def _stubbed(values: Sequence[Any], stubs: skeleton.Stubs) -> Iterator[list[_Stub]]:
    stand_ins = [_Stub(value, stubs) for value in values]
    try:
        for stub in stand_ins:
            stub.value.const_value = stub
        yield stand_ins
    finally:
        for stub in stand_ins:
            stub.value.const_value = stub.tensor


def why_stock_must_save(model: Any, destination: object) -> str | None:
    is_path = isinstance(destination, str | os.PathLike)
    if not is_path and not hasattr(destination, "write"):
        return "the destination is neither a path nor a writable object"
    name: Any = destination if is_path else getattr(destination, "name", None)
    if isinstance(name, str | os.PathLike):
        extension = os.path.splitext(os.fsdecode(name))[1]
        form = onnx.serialization.registry.get_format_from_file_extension(extension)
        if form not in (None, "protobuf"):
            return f"{extension} is a text format"
    for node in model.graph.all_nodes():
        for attribute in node.attributes.values():
            held = attribute.value
            tensors = held if attribute.type == ir.AttributeType.TENSORS and held else [held]
            if any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
                return "a node's attribute has external data"
    return None


def _read_from(model: Any, paths: Sequence[str]) -> list[Any]:
    return [
        value
        for value in _weights(model)
        if isinstance(value.const_value, ir.ExternalTensor)
        and any(files.is_same_file(value.const_value.path, path) for path in paths)
    ]


@contextlib.contextmanager
def _overwriting(model: Any, paths: Sequence[str], offsets: dict[Any, int]) -> Iterator[None]:
    """Keeps the weights that are read from `paths` readable. `offsets` are in the first path."""
    folder, location = os.path.split(paths[0])
    successors = {}
    for value in _read_from(model, paths):
        old = value.const_value
        if value in offsets:
            successors[value] = ir.ExternalTensor(
                location,
                offsets[value],
                old.nbytes,
                old.dtype,
                shape=old.shape,
                name=old.name,
                doc_string=old.doc_string,
                metadata_props=old.metadata_props,
                base_dir=folder or os.curdir,
            )
        else:
            [successors[value]] = ir.external_data.convert_tensors_from_external([old])
    yield
    for value, tensor in successors.items():
        value.const_value.invalidate()
        value.const_value = tensor


def _stays_as_it_is(tensor: Any, destination: str | stream.Writable) -> bool:
    """In a single file, stock keeps references to data files, whether or not they still lead
    anywhere."""
    if not isinstance(tensor, ir.ExternalTensor):
        return isinstance(tensor, ir.serde.TensorProtoTensor)
    if not isinstance(destination, str):
        return True
    from_destination = os.path.join(os.path.dirname(destination), tensor.location)
    return files.is_same_file(from_destination, tensor.path) and not files.is_same_file(
        destination, tensor.path
    )


def save_embedded(
    model: Any,
    save: Callable[[Any], object],
    destination: str | stream.Writable,
    *,
    with_main_graph: bool,
) -> None:
    """`save` is stock's way to write the model to a file-like object."""
    weights = _weights(model, with_main_graph=with_main_graph)
    weights = [value for value in weights if not _stays_as_it_is(value.const_value, destination)]
    stubs, outline = skeleton.Stubs(), io.BytesIO()
    with _stubbed(weights, stubs):
        save(outline)
    parts = stubs.embed(outline.getvalue())
    if isinstance(destination, str):
        with _overwriting(model, [destination], {}):
            skeleton.write_embedded(destination, parts)
    else:
        skeleton.write_embedded(destination, parts)


def _data_around(stand_ins: Sequence[_Stub], path: str) -> list[stream.Part]:
    """The stubs' payloads, and between them the padding and the tensors that stock wrote."""
    placed = {stub.offset: stub.payload for stub in stand_ins if stub.offset is not None}
    parts: list[stream.Part] = []
    with open(path, "rb") as file:
        end = 0
        for offset in sorted(placed):
            file.seek(end)
            parts += file.read(offset - end).ljust(offset - end, b"\0"), placed[offset]
            end = offset + placed[offset].size
        file.seek(end)
        return [*parts, file.read()]


def _is_small_proto(tensor: Any) -> bool:
    return isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.nbytes <= _SMALL_PROTO_BYTES


def save_with_data_file(
    model: Any, save: Callable[[str], object], destination: str, *, with_main_graph: bool
) -> None:
    """`save` is stock's way to write the model to a path, with NAME.data beside it."""
    weights = _weights(model, with_main_graph=with_main_graph)
    weights = [value for value in weights if not _is_small_proto(value.const_value)]
    location, stubs = skeleton.data_file_name(destination), skeleton.Stubs()
    data_path = os.path.join(os.path.dirname(destination), location)
    with tempfile.TemporaryDirectory(prefix="lowerkit-") as folder:
        outline = os.path.join(folder, location.removesuffix(".data"))
        with _stubbed(weights, stubs) as stand_ins:
            save(outline)
        with open(outline, "rb") as file:
            parts = stubs.embed(file.read())
        data = _data_around(stand_ins, f"{outline}.data")
    offsets = {stub.value: stub.offset for stub in stand_ins if stub.offset is not None}
    with _overwriting(model, [data_path, destination], offsets):
        files.write_files({data_path: data, destination: parts})
