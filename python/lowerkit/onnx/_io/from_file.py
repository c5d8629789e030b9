"""Makes the outline of a model file, and loads a model through it."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, serialization

from lowerkit import _C
from lowerkit._weights import stream
from lowerkit.onnx._file import formats
from lowerkit.onnx._file.skeleton import LARGEST_MODEL
from lowerkit.onnx._io import outline
from lowerkit.onnx._io.outline import LeftToStockError, NoGainError, Weight

# A file that is mostly skeleton would only be copied once more. Up to this size that is cheap.
LARGEST_SMALL_SKELETON = 1 << 19

_UNUSUAL = "the file is damaged, or is encoded in an unusual way"


def is_binary(path: object, file_format: object) -> bool:
    """Whether onnx takes a file of this name, with this `format`, for a protobuf."""
    if file_format is None and isinstance(path, str):
        extension = os.path.splitext(os.path.abspath(path))[1]
        file_format = serialization.registry.get_format_from_file_extension(extension)
    is_stocks = type(serialization.registry.get(formats.BINARY)).__module__ == "onnx.serialization"
    return is_stocks and file_format in (None, formats.BINARY)


def as_path(given: object) -> str | None:
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    return path if isinstance(path, str) else None


class _Scanned:
    """An open file, which reads as its skeleton."""

    def __init__(self, path: str, file: IO[bytes], size: int) -> None:
        self.name, self._file, self._marker = path, file, os.urandom(16)
        largest = max(size // 2, LARGEST_SMALL_SKELETON)
        try:
            self._skeleton = _C.onnx_scan(
                file.fileno(), size, self._marker, outline.SMALLEST_WEIGHT, largest
            )
        except OverflowError:
            raise NoGainError from None
        except (ValueError, OSError):
            raise LeftToStockError(_UNUSUAL) from None

    def read(self) -> bytes:
        return self._skeleton

    def _weight(self, tensor: TensorProto, field: int, offset: int, size: int) -> Weight:
        def read() -> bytes:
            self._file.seek(offset)
            if len(content := self._file.read(size)) != size:
                raise LeftToStockError("the file has changed meanwhile")
            return content

        place = stream.FileRange(self._file.fileno(), offset, size)
        return Weight(tensor, field, lambda: size, read, place)

    def outline_of(self, skeleton: ModelProto) -> outline.Outline:
        stubs = outline.stubs_in(skeleton, self._marker, self._skeleton.count(self._marker))
        weights = [self._weight(tensor, *struct.unpack("<3Q", stub)) for tensor, stub in stubs]
        return outline.Outline(skeleton, weights)


@contextlib.contextmanager
def _scanned(path: str | None) -> Iterator[_Scanned]:
    # Opening a pipe would take its content from stock.
    if path is None or not os.path.isfile(path):
        raise NoGainError("the source is not the path of a file")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError:
            raise NoGainError("the file cannot be opened") from None
        if (size := os.fstat(file.fileno()).st_size) < outline.SMALLEST_MODEL:
            raise NoGainError
        if size > LARGEST_MODEL:
            raise LeftToStockError(outline.TOO_LARGE)
        try:
            yield _Scanned(path, file, size)
        except DecodeError:
            raise LeftToStockError(_UNUSUAL) from None


@contextlib.contextmanager
def outline_of(path: str | None) -> Iterator[outline.Outline]:
    """Its weights can be read until the block ends."""
    with _scanned(path) as file:
        yield file.outline_of(ModelProto.FromString(file.read()))


def load(stock: Callable[..., Any], f: object, format: object = None, **options: Any) -> Any:
    """Stock holds the file's bytes beside the model. We hold one weight's."""
    if not is_binary(path := as_path(f), format):
        raise NoGainError("the format is not protobuf")
    with _scanned(None if hasattr(f, "read") else path) as file:
        model = stock(file, format, **options)
        # The largest first, while the model is still small and leaves room for their copies.
        for weight in sorted(file.outline_of(model).weights, key=lambda each: -each.size()):
            weight.put_into(weight.tensor)
    return model
