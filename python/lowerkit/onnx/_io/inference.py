"""`infer_shapes` and `infer_shapes_path` on a skeleton."""

import contextlib
import errno
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowerkit._weights import stream
from lowerkit.onnx._file.destination import Destination
from lowerkit.onnx._file.skeleton import LARGEST_MODEL
from lowerkit.onnx._io import from_file, from_memory, outline, readers, saving
from lowerkit.onnx._io.outline import FLOAT_DATA, RAW_DATA, LeftToStockError, NoGainError

# More than the longer lengths around a weight can add to the skeleton.
_HEADER_BYTES = 512
# An empty field of the highest number. onnx does not know it, and so writes it last.
_END = b"\xfa\xff\xff\xff\x0f\x00"


def _survives_parsing(weight: outline.Weight) -> bool:
    """A parser refuses a part of a float, and integers are encoded anew."""
    return weight.field == RAW_DATA or (weight.field == FLOAT_DATA and weight.size() % 4 == 0)


def _unread_apart(found: outline.Outline) -> outline.Outline:
    is_unread = readers.is_unread_in(found.skeleton)
    return found.keep_apart(lambda weight: _survives_parsing(weight) and is_unread(weight))


def infer(stock: Callable[..., Any], model: object, **options: Any) -> Any:
    found, marker = _unread_apart(from_memory.outline_of(model)), os.urandom(16)
    for index, weight in enumerate(found.weights):
        weight.tensor.raw_data = marker + struct.pack("<Q", index)
    inferred = stock(found.skeleton, **options)
    size = len(inferred.SerializeToString())
    for tensor, stub in outline.stubs_in(inferred, marker, len(found.weights)):
        size += found.weights[struct.unpack("<Q", stub)[0]].put_into(tensor) + _HEADER_BYTES
    if size > LARGEST_MODEL:
        raise LeftToStockError(outline.TOO_LARGE)
    return inferred


def _inferred(
    stock: Callable[..., Any], skeleton: bytes, place: Destination, **options: Any
) -> bytes:
    """Stock says nothing if it cannot write its result, so a last field shows that it is whole."""
    with place.scratch_folder(2 * len(skeleton)) as folder:
        (path := Path(folder, "m.onnx")).write_bytes(skeleton + _END)
        stock(path, path, **options)
        content = path.read_bytes()
    if not content.endswith(_END):
        raise OSError(errno.ENOSPC, "No room for the inferred model's scratch file", place.path)
    return content.removesuffix(_END)


def infer_path(
    stock: Callable[..., Any], model_path: object, output_path: object = "", **options: Any
) -> None:
    source, target = from_file.as_path(model_path), from_file.as_path(output_path)
    if source is None or target is None:
        raise NoGainError("an argument is not a path")
    with contextlib.ExitStack() as stack:
        # First, so that the source is read during our turn, and does not count as open elsewhere.
        place = stack.enter_context(saving.turn_at(target or source))
        found = _unread_apart(stack.enter_context(from_file.outline_of(source)))
        stubs = found.mark([weight.payload() for weight in found.weights])
        parts = stubs.embed(_inferred(stock, found.skeleton.SerializeToString(), place, **options))
        if stream.size_of(parts) > LARGEST_MODEL:
            raise LeftToStockError(outline.TOO_LARGE)
        place.write(parts)
