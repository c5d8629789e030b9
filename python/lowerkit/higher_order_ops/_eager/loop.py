"""`map` on real tensors: what the C loop needs from torch, and the inputs that it hands back."""

import operator
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from lowerkit import _C
from lowerkit.errors import MapError
from lowerkit.higher_order_ops._eager import layout, stacking
from lowerkit.higher_order_ops._eager.layout import Layout

# Many views at once take more memory than small rows do, and set off the garbage collector.
VIEWS_AT_A_TIME = 128
PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

Rows = tuple[torch.Tensor, ...]
_unbind = operator.methodcaller("unbind")


def _pieces_of(leaf: torch.Tensor) -> Iterable[Rows]:
    """Slices a long tensor into tuples of rows, a few at a time where that is cheaper."""
    # With gradients, one unbind is cheaper: each slice's backward is as large as the whole tensor.
    is_tracked = leaf.requires_grad and torch.is_grad_enabled()
    is_dense = type(leaf) in PLAIN_CLASSES and leaf.layout is torch.strided
    if is_tracked or not is_dense or torch._C._are_functorch_transforms_active():
        return map(_unbind, [leaf])
    leaf = leaf[:]  # the body may give the caller's tensor other memory, or another shape
    starts = range(0, leaf.size(0), VIEWS_AT_A_TIME)
    return (leaf[at : at + VIEWS_AT_A_TIME].unbind() for at in starts)


def _refuse_row(first: Layout, result: object, row: int) -> None:
    _, other = _C.map_flatten(HOST, result)
    for name, expected, found in layout.differences(first, other, "result"):
        raise MapError(f"map: {name} is {found} in row {row}, but {expected} in row 0")


def _pins_objects() -> bool:
    """Whether this torch keeps a reference to the Python object of whatever C++ also uses."""
    storage = torch.UntypedStorage(0, device="cpu")
    alone = sys.getrefcount(storage)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        _user = torch.empty(0, device="cpu").set_(storage)
    return sys.getrefcount(storage) > alone


# All that C knows of torch. csrc/python/map/host.h describes each part.
HOST_PARTS = {
    "tensor_type": torch.Tensor,
    "parameter_type": torch.nn.Parameter,
    "function_type": FunctionType,
    "storage": torch.Tensor.untyped_storage,
    "storage_bytes": torch.UntypedStorage.nbytes,
    "is_resizable": torch.UntypedStorage.resizable,
    "tensor_users": torch.Tensor._use_count,
    "storage_users": torch._C._storage_Use_Count,
    "pins": _pins_objects(),
    "unbind": torch.Tensor.unbind,
    "stack": torch.stack,
    "node_functions": layout.node_functions,
    "pieces_of": _pieces_of,
    "stack_column": stacking.stack_column,
    "shield": stacking.shield,
    "copy_rows": stacking.copy_rows,
    "refuse_row": _refuse_row,
}
HOST = _C.map_host(HOST_PARTS)
_UNBINDING_HOST = _C.map_host(HOST_PARTS | {"pieces_of": lambda leaf: [leaf.unbind()]})


def count_rows(xs: Any) -> int:
    leaves, xs_layout = _C.map_flatten(HOST, xs)

    def names() -> list[str]:
        return list(layout.leaf_names(xs_layout, "xs"))

    layout.check_mappable(leaves, names)
    # The TorchScript tracer turns a size into a tensor.
    counts = [len(x.unbind()) if torch.jit.is_tracing() else x.size(0) for x in leaves]
    for index, count in enumerate(counts):
        if count != counts[0]:
            raise layout.unequal_rows(names(), index, count, counts[0])
    return int(counts[0])


def unstack(xs: Any) -> list[Any]:
    count = count_rows(xs)
    rows: list[Any] = []
    if count:
        _C.map_rows(_UNBINDING_HOST, rows.append, xs, (), False, count)
    return rows


def stack(trees: Iterable[Any]) -> Any:
    if not (trees := tuple(trees)):
        raise MapError("map: there are no rows to stack, so their structure is unknown")
    return _C.map_stack(HOST, trees)
