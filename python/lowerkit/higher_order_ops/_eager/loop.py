"""`map` on real tensors: what the C loop needs from torch, and the inputs that it hands back."""

import operator
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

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


class Host(NamedTuple):
    """C reads these by position (csrc/python/map/host.h). The strings name attributes."""

    shape: str
    requires_grad: str
    is_cpu: str
    base: str
    address: str  # of a storage
    tensor_type: type
    parameter_type: type
    function_type: type
    storage: Callable[[torch.Tensor], torch.UntypedStorage]
    storage_bytes: Callable[[torch.UntypedStorage], int]
    is_resizable: Callable[[torch.UntypedStorage], bool]
    tensor_users: Callable[[torch.Tensor], int]
    storage_users: Callable[[int], int]
    pins: bool
    unbind: Callable[[torch.Tensor], Rows]
    stack: Callable[[list[torch.Tensor]], torch.Tensor]
    node_functions: Callable[[object], object]
    pieces_of: Callable[[torch.Tensor], Iterable[Rows]]
    stack_column: Callable[..., torch.Tensor]
    shield: Callable[[], object]
    pour: Callable[..., torch.Tensor | None]
    refuse_row: Callable[[Layout, object, int], None]


def _pieces_of(leaf: torch.Tensor) -> Iterable[Rows]:
    # Each slice would have a backward step as large as the whole tensor.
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


HOST = Host(
    "shape",
    "requires_grad",
    "is_cpu",
    "_base",
    "_cdata",
    torch.Tensor,
    torch.nn.Parameter,
    FunctionType,
    torch.Tensor.untyped_storage,
    torch.UntypedStorage.nbytes,
    torch.UntypedStorage.resizable,
    torch.Tensor._use_count,
    torch._C._storage_Use_Count,
    _pins_objects(),
    torch.Tensor.unbind,
    torch.stack,
    layout.node_functions,
    _pieces_of,
    stacking.stack_column,
    stacking.shield,
    stacking.pour,
    _refuse_row,
)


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
        host = HOST._replace(pieces_of=lambda leaf: [leaf.unbind()])
        _C.map_rows(host, rows.append, xs, (), False, count)
    return rows


def stack(trees: Iterable[Any]) -> Any:
    if not (trees := tuple(trees)):
        raise MapError("map: there are no rows to stack, so their structure is unknown")
    return _C.map_stack(HOST, trees)
