"""Types as onnx's schemas spell them, such as `seq(tensor(float))`. None is an unknown type."""

import functools
import re
from typing import Any

from onnx import TensorProto, TypeProto

FLOAT32: int = TensorProto.FLOAT
# The element types that are converted. float64 and the 8-bit floats are left alone.
NAMES: dict[int, str] = {
    FLOAT32: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}
# Stands for a type of which we know only that it is none of those.
OTHER = "other"

_ELEMENT = re.compile(r"(?<=tensor\()\w+")
_CONTAINERS = {"sequence_type": "seq", "optional_type": "optional"}


@functools.cache
def tensor_of(data_type: int) -> str | None:
    if not data_type or data_type not in TensorProto.DataType.values():
        return None
    return f"tensor({TensorProto.DataType.Name(data_type).lower()})"


@functools.cache
def element(spelled: str | None) -> int:
    """The element type of a tensor, or of the tensors in a container. Otherwise 0."""
    found = None if not spelled or "map(" in spelled else _ELEMENT.search(spelled)
    return int(getattr(TensorProto, found[0].upper(), 0)) if found else 0


@functools.cache
def is_float(spelled: str | None) -> bool:
    return element(spelled) in NAMES


def is_tensor(spelled: str | None) -> bool:
    return spelled is None or spelled.startswith("tensor")


def with_element(spelled: str, data_type: int) -> str:
    return _ELEMENT.sub(TensorProto.DataType.Name(data_type).lower(), spelled)


def spell(declared: TypeProto) -> str | None:
    kind = declared.WhichOneof("value")
    if kind in _CONTAINERS:
        inner = spell(getattr(declared, kind).elem_type)
        return inner and f"{_CONTAINERS[kind]}({inner})"
    if kind in ("tensor_type", "sparse_tensor_type"):
        return tensor_of(getattr(declared, kind).elem_type)
    return kind and OTHER


def set_element(declared: Any, data_type: int) -> None:
    kind = declared.WhichOneof("value")
    if kind in _CONTAINERS:
        set_element(getattr(declared, kind).elem_type, data_type)
    elif kind in ("tensor_type", "sparse_tensor_type"):
        getattr(declared, kind).elem_type = data_type
