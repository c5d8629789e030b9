"""`save_model`. Stock does each of its steps, with stand-ins for the model and for the file."""

import contextlib
import contextvars
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from onnx import ModelProto, TensorProto, load_model_from_string

from lowerkit._weights import files, paths, stream
from lowerkit.onnx._file.destination import Destination, open_destination
from lowerkit.onnx._file.skeleton import LARGEST_MODEL
from lowerkit.onnx._io import from_file, from_memory
from lowerkit.onnx._io.outline import (
    RAW_DATA,
    TOO_LARGE,
    DoneByStockError,
    LeftToStockError,
    NoGainError,
    Weight,
)

# Stock refuses some other names, and its error must name the user's folder.
_PLAIN_NAME = re.compile(r"(?!.*\.\.)\w[^/\\\0]{0,200}", re.DOTALL)


def _require_usual(path: str) -> None:
    """A path that we would refuse is left to stock, which has its own errors, or none."""
    if not os.path.basename(path) or not os.path.isdir(paths.folder_of(path)) or "\0" in path:
        raise NoGainError("the destination is not in a folder")
    is_old = os.path.exists(path)
    if is_old and not os.path.isfile(path):
        raise NoGainError("the destination is not a regular file")
    if not os.access(path if is_old else paths.folder_of(paths.resolved(path)), os.W_OK):
        raise NoGainError("the destination cannot be written")


@contextlib.contextmanager
def turn_at(path: str) -> Iterator[Destination]:
    _require_usual(path)
    with contextlib.ExitStack() as stack:
        try:
            place = stack.enter_context(open_destination(path))
        except (ValueError, OSError):
            raise LeftToStockError("the destination cannot be replaced whole") from None
        yield place


class NewDataFiles:
    """Keeps the data files that a save creates in a hidden folder until they are complete.

    One that exists is appended to, as other models may read it. That harms none of them.
    """

    def __init__(self, place: Destination) -> None:
        self._place = place
        self._folder = ""
        self._homes: dict[str, str] = {}

    def _is_new(self, home: str, name: str) -> bool:
        """Whether it is a new file, in the folder that holds the hidden one."""
        path = os.path.join(home, name)
        return (
            self._place.can_rename
            and bool(_PLAIN_NAME.fullmatch(name))
            and paths.is_same_folder(path, paths.resolved(self._place.path))
            and not os.path.lexists(path)
        )

    def folder_for(self, tensor: TensorProto, home: str) -> str:
        name = {entry.key: entry.value for entry in tensor.external_data}.get("location")
        if name not in self._homes:
            if not (isinstance(name, str) and self._is_new(home, name)):
                self.put_in_place()  # it may be another spelling of one that we hold
                return home
            self._folder = self._folder or self._place.hidden_folder()
            self._homes[name] = home
        return self._folder

    def put_in_place(self) -> None:
        """It can be called again after an interruption. The files hold the weights' only copy."""
        for name, home in self._homes.items():
            with contextlib.suppress(FileNotFoundError):  # moved already, or refused by stock
                shutil.move(os.path.join(self._folder, name), os.path.join(home, name))
        self._homes.clear()


new_data_files: contextvars.ContextVar[NewDataFiles | None] = contextvars.ContextVar(
    "new_data_files", default=None
)


class _BrokenPromiseError(Exception):
    """A tensor's raw_data does not have the length that its shape calls for."""


def _promised(weight: Weight) -> stream.Payload:
    """Spares the copy that measuring would take."""
    if weight.field != RAW_DATA:
        return weight.payload()
    size = from_memory.promised_size(weight.tensor)

    def fetch() -> list[bytes]:
        if len(content := weight.read()) != size:
            raise _BrokenPromiseError
        return [content]

    return stream.Payload(weight.tensor.name, size, fetch)


class _Model:
    """Stands in for the model, and is serialized as the parts that we are to write."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self.payload_of: Callable[[Weight], stream.Payload] = Weight.payload
        self.why_whole = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def SerializeToString(self) -> list[stream.Part]:
        try:
            found = from_memory.outline_of(self._model)
            parts = found.parts([self.payload_of(weight) for weight in found.weights])
            if stream.size_of(parts) <= LARGEST_MODEL:
                return parts
            self.why_whole = TOO_LARGE
        except LeftToStockError as error:
            self.why_whole = "" if isinstance(error, NoGainError) else str(error)
        return [self._model.SerializeToString()]


class _File:
    """Stands in for the destination. Stock puts the data files beside its name."""

    def __init__(self, write: Callable[[Any], object], *name: object) -> None:
        self.write = write
        if name:
            (self.name,) = name


def _save_new(stock: Callable[..., Any], model: ModelProto, path: str, **options: Any) -> None:
    def write(content: bytes) -> None:
        if not files.write_new(path, [content]):
            with turn_at(path) as place:  # which has other ways, and errors that name the path
                place.write([content])

    _require_usual(path)
    stock(model, _File(write, path), **options)


def _save_to_path(stock: Callable[..., Any], model: _Model, path: str, **options: Any) -> None:
    with turn_at(path) as place:
        data_files = NewDataFiles(place)

        def write(parts: list[stream.Part]) -> None:
            data_files.put_in_place()
            with contextlib.suppress(_BrokenPromiseError):
                return place.write(parts)
            model.payload_of = Weight.payload
            return place.write(model.SerializeToString())

        model.payload_of = _promised  # a file that is not yet in place can be begun again
        token = new_data_files.set(data_files)
        try:
            stock(model, _File(write, path), **options)
        finally:
            new_data_files.reset(token)
            # After an error too: stock has taken those weights out of the caller's model.
            data_files.put_in_place()


def save(stock: Callable[..., Any], proto: object, f: Any, **options: Any) -> None:
    path = None if hasattr(f, "write") else from_file.as_path(f)
    # Another kind of object may count on getting the whole model in one call.
    if path is None and not isinstance(getattr(f, "file", f), io.BufferedIOBase | io.RawIOBase):
        raise NoGainError("the destination is neither a path nor a binary file")
    if not from_file.is_binary(
        path or from_file.as_path(getattr(f, "name", None)), options.get("format")
    ):
        raise NoGainError("the format is not protobuf")
    if not isinstance(proto, bytes) and type(proto) is not ModelProto:
        raise NoGainError("the model is not a ModelProto")
    whole = load_model_from_string(proto) if isinstance(proto, bytes) else proto
    is_one_file = not options.get("save_as_external_data")
    if path and is_one_file and not os.path.lexists(path) and from_memory.has_few_weights(whole):
        _save_new(stock, whole, path, **options)
        return
    model = _Model(whole)
    if path is not None:
        _save_to_path(stock, model, path, **options)
    else:
        name = [f.name] if hasattr(f, "name") else []
        stock(model, _File(lambda parts: stream.write(f, parts), *name), **options)
    if model.why_whole:
        raise DoneByStockError(model.why_whole)
