"""Saves the default exporter's programs. Stock lays out a model of stubs, and we fill them."""

import contextlib
import io
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from lowerkit._weights import paths, stream
from lowerkit.onnx._dynamo.ir_payloads import payload_of, tiny_array
from lowerkit.onnx._file import references, skeleton
from lowerkit.onnx._file.destination import data_file_name, is_left_over, open_destination

# Below its threshold, which is no larger than this, stock copies a TensorProto with its typed
# fields.
_SMALL_PROTO_BYTES = 1024

# The attributes that hold graphs or tensors, and whether they hold a list.
_HOLDERS = {
    ir.AttributeType.GRAPH: False,
    ir.AttributeType.GRAPHS: True,
    ir.AttributeType.TENSOR: False,
    ir.AttributeType.TENSORS: True,
}

# Held while a model has stubs in it, and while its real tensors are looked at.
_stubs_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must get neither the stubs nor a lock that is held
    os.register_at_fork(
        before=_stubs_lock.acquire,
        after_in_parent=_stubs_lock.release,
        after_in_child=_stubs_lock.release,
    )


def _is_a(tensor: Any, kind: type) -> bool:
    """`isinstance` is slow for onnx_ir's tensors, whose classes are protocols."""
    return kind in type(tensor).__mro__


class _Stub(ir.Tensor):  # type: ignore[misc]
    """Has a weight's type and shape. Asked for its bytes, it notes where they belong.

    To any other thread that reads the model meanwhile, it is the weight.
    """

    def __init__(self, value: Any, stubs: skeleton.Stubs) -> None:
        self.value, self.tensor = value, value.const_value
        self.payload = payload_of(value.name, self.tensor)
        self.offset: int | None = None
        self._stubs, self._thread = stubs, threading.get_ident()
        # Tensor's own constructor would check its value against protocols, which is slow.
        super(ir.Tensor, self).__init__(
            name=value.name,
            doc_string=getattr(self.tensor, "doc_string", None),
            metadata_props=getattr(self.tensor, "metadata_props", None),
        )
        self._raw, self._dtype, self._shape = self.tensor, self.tensor.dtype, self.tensor.shape

    @property
    def nbytes(self) -> int:
        return self.payload.size

    def numpy(self) -> Any:
        return self.tensor.numpy()

    def tobytes(self) -> bytes:
        if threading.get_ident() != self._thread:
            return bytes(self.tensor.tobytes())
        return self._stubs.add(self.payload)

    def tofile(self, file: BinaryIO) -> None:
        if threading.get_ident() != self._thread:
            file.write(self.tensor.tobytes())
            return
        self.offset = file.tell()
        file.seek(self.offset + self.payload.size)


class Contents:
    """What a model holds, from one walk over its nodes."""

    def __init__(self, model: Any, *, with_main_weights: bool = True) -> None:
        self.has_external_attribute = False
        graphs = [model.graph]
        for graph in graphs:
            for node in graph:
                for attribute in node.attributes.values():
                    if attribute.type in _HOLDERS and attribute.value is not None:
                        held = attribute.value if _HOLDERS[attribute.type] else [attribute.value]
                        graphs += (item for item in held if type(item) is ir.Graph)
                        self.has_external_attribute |= ir.ExternalTensor in map(type, held)
        self.weights = [
            value
            for graph in graphs
            for value in graph.initializers.values()
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING
        ]
        self.saved = [v for v in self.weights if with_main_weights or v.graph is not model.graph]


@contextlib.contextmanager
def _stubbed(
    values: Sequence[Any], stubs: skeleton.Stubs, is_left: Callable[[Any], bool]
) -> Iterator[list[_Stub]]:
    with _stubs_lock:
        stand_ins = [
            _Stub(value, stubs)
            for value in values
            if tiny_array(value.const_value) is None and not is_left(value.const_value)
        ]
        try:
            for stub in stand_ins:
                stub.value.const_value = stub
            yield stand_ins
        finally:
            for stub in stand_ins:
                stub.value.const_value = stub.tensor


def _text_format_of(name: Any) -> tuple[str, str] | None:
    """The extension and its format, if stock writes a file of this name as text."""
    if not isinstance(name, str | os.PathLike):
        return None
    extension = os.path.splitext(os.fsdecode(name))[1]
    form = onnx.serialization.registry.get_format_from_file_extension(extension)
    return None if form in (None, "protobuf") else (extension, form)


def why_stock_must_save(contents: Contents, destination: object) -> str | None:
    if not hasattr(ir.Tensor, "tofile"):  # it would put our stubs into a data file
        return "onnx-ir is older than 0.1.11"
    is_path = isinstance(destination, str | os.PathLike)
    if not is_path and not hasattr(destination, "write"):
        return "the destination is neither a path nor a writable object"
    if form := _text_format_of(destination if is_path else getattr(destination, "name", None)):
        return f"{form[0]} is a text format"
    return "a node's attribute has external data" if contents.has_external_attribute else None


def _read_from(contents: Contents, targets: Sequence[str]) -> dict[Any, Any]:
    with _stubs_lock:
        tensors = {
            value: value.const_value
            for value in contents.weights
            if _is_a(value.const_value, ir.ExternalTensor)
        }
    return {
        value: tensor
        for value, tensor in tensors.items()
        if any(paths.is_same_file(tensor.path, target) for target in targets)
        or (len(targets) > 1 and is_left_over(tensor.path))
    }


@contextlib.contextmanager
def _overwriting(
    contents: Contents, targets: Sequence[str], offsets: dict[Any, int]
) -> Iterator[None]:
    """Keeps the weights readable whose files are about to be replaced or removed.

    `targets` are the model's path, after that of its data file if it gets one. `offsets` give the
    places of the weights in that data file.
    """
    folder, location = os.path.split(paths.anchored(targets[0]))
    overwritten, successors = _read_from(contents, targets), {}
    for value, old in overwritten.items():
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
    with _stubs_lock:
        for value, tensor in successors.items():
            overwritten[value].invalidate()
            value.const_value = tensor


def _stays_as_it_is(tensor: Any, destination: str | stream.Writable) -> bool:
    """In a single file, stock keeps references to data files, whether or not they still lead
    anywhere."""
    if not _is_a(tensor, ir.ExternalTensor):
        return _is_a(tensor, ir.serde.TensorProtoTensor)
    if not isinstance(destination, str):
        return True
    if not os.path.exists(tensor.path):  # a graph can be edited without its weights
        return True
    if paths.is_same_file(destination, tensor.path):
        return False
    from_destination = os.path.join(os.path.dirname(destination), tensor.location)
    if not tensor.base_dir:  # as from a proto: the working folder may only hold a namesake
        return os.path.exists(from_destination)
    return paths.is_same_file(from_destination, tensor.path)


def save_embedded(
    contents: Contents, save: Callable[[Any], object], destination: str | stream.Writable
) -> None:
    """`save` is stock's way to write the model to a file-like object."""
    stubs, outline = skeleton.Stubs(), io.BytesIO()
    with _stubbed(contents.saved, stubs, lambda t: _stays_as_it_is(t, destination)):
        save(outline)
    parts = stubs.embed(outline.getvalue())
    if isinstance(destination, str):
        with _overwriting(contents, [destination], {}):
            skeleton.write_embedded(destination, parts)
    else:
        skeleton.write_embedded(destination, parts)


def save_by_stock(contents: Contents, save: Callable[[Any], object], destination: Any) -> None:
    """Stock does all the work, in its turn. A text file still replaces the old one by our rules."""
    if not isinstance(destination, str | os.PathLike):
        save(destination)
        return
    path, form = os.fsdecode(destination), _text_format_of(destination)
    with open_destination(path) as place:
        if form is None or contents.has_external_attribute:
            save(destination)
            return
        name = data_file_name(path)
        with place.scratch_folder() as folder:
            save(text_path := os.path.join(folder, name.removesuffix(".data")))
            text, data_path = Path(text_path).read_bytes(), Path(folder, name)
            data = {name: [data_path.read_bytes()]} if data_path.exists() else {}
        with _overwriting(contents, [*map(place.data_path, data), path], {}):
            place.write(
                [text], data, lambda prefix: [references.relocated(text, data, prefix, form[1])]
            )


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
    return _is_a(tensor, ir.serde.TensorProtoTensor) and tensor.nbytes <= _SMALL_PROTO_BYTES


def save_with_data_file(
    contents: Contents, save: Callable[[str], object], destination: str
) -> None:
    """`save` is stock's way to write the model to a path, with NAME.data beside it."""
    name, stubs = data_file_name(destination), skeleton.Stubs()
    with open_destination(destination) as place:
        place.check_place_for_data([name])
        with place.scratch_folder() as folder:
            outline_path = os.path.join(folder, name.removesuffix(".data") or "model")
            with _stubbed(contents.saved, stubs, _is_small_proto) as stand_ins:
                save(outline_path)
            with open(outline_path, "rb") as file:
                outline = file.read()
            data = {name: _data_around(stand_ins, f"{outline_path}.data")}
        offsets = {stub.value: stub.offset for stub in stand_ins if stub.offset is not None}
        with _overwriting(contents, [place.data_path(name), destination], offsets):
            place.write(
                stubs.embed(outline),
                data,
                lambda prefix: stubs.embed(references.relocated(outline, data, prefix)),
            )
