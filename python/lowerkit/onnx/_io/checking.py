"""`check_model` on a skeleton.

Only a weight about which the checker can have nothing to say is left out. It becomes external data
whose location starts with '#', which is how onnx marks data that a program holds in memory.
"""

import functools
from collections.abc import Callable
from typing import Any

from onnx import ModelProto, TensorProto, checker

from lowerkit.onnx._file import elements, protos
from lowerkit.onnx._file.skeleton import LARGEST_MODEL
from lowerkit.onnx._io import from_file, from_memory, outline, readers
from lowerkit.onnx._io.outline import FLOAT_DATA, RAW_DATA, LeftToStockError, Weight

_OTHER_DATA = (*elements.TYPED_FIELDS, "string_data", "external_data")
# Stock's limit counts the header of the bytes object in some releases.
_LARGEST_CHECKED = LARGEST_MODEL - 64


def _is_faultless(weight: Weight) -> bool:
    """Whether one field holds exactly the numbers that the tensor's shape and type call for."""
    tensor = weight.tensor
    is_float = (weight.field, tensor.data_type) == (FLOAT_DATA, TensorProto.FLOAT)
    return (
        (weight.field == RAW_DATA or is_float)
        and weight.size() == from_memory.promised_size(tensor) > 0
        and elements.bits_of(tensor.data_type) != 6  # the checker reads their last byte
        and tensor.data_location == TensorProto.DEFAULT
        and not tensor.HasField("segment")
        and not any(getattr(tensor, name) for name in _OTHER_DATA)
    )


def _hold_in_memory(tensor: TensorProto) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="#lowerkit")


@functools.cache
def _checker_allows_it() -> bool:
    _hold_in_memory(tensor := TensorProto(data_type=TensorProto.FLOAT, dims=[1 << 20]))
    try:
        checker.check_tensor(tensor)
    except checker.ValidationError:
        return False
    return True


def _skeleton(found: outline.Outline, *, is_inferred: bool) -> bytes:
    if not _checker_allows_it():
        raise LeftToStockError("this release of onnx does not check a model without its weights")
    found = found.keep_apart(_is_faultless)
    if is_inferred:
        found = found.keep_apart(readers.is_unread_in(found.skeleton))
    for weight in found.weights:
        _hold_in_memory(weight.tensor)
    return bytes(found.skeleton.SerializeToString())


def _has_data_files(skeleton: ModelProto) -> bool:
    if b"location" not in skeleton.SerializeToString():  # quicker than the walk
        return False
    try:
        return any(tensor.external_data for tensor, _ in protos.all_tensors(skeleton))
    except ValueError as error:
        raise LeftToStockError(str(error)) from None


def check(
    stock: Callable[..., Any], model: object, full_check: object = False, **options: Any
) -> Any:
    if (path := from_file.as_path(model)) is None:
        found = from_memory.outline_of(model)
        if found.size() > _LARGEST_CHECKED:
            raise LeftToStockError(outline.TOO_LARGE)
        skeleton = _skeleton(found, is_inferred=bool(full_check))
    else:
        with from_file.outline_of(path) as found:
            # The checker looks for data files beside the path, and our skeleton has none.
            if _has_data_files(found.skeleton):
                raise outline.NoGainError("the model has data files")
            skeleton = _skeleton(found, is_inferred=bool(full_check))
    return stock(skeleton, full_check, **options)
