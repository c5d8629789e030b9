"""A hook that the `onnx` and `arm` targets share, since both hosts run torch's decompositions.

To collect the composite operators, torch looks up a thousand of them again for each operator
namespace. Once for each collection is enough.
"""

import contextvars
import importlib
from types import ModuleType
from typing import Any

from lowerkit._hooks.seams import Patch, Stock, require_mentions, setting

_LOOK_UP = "_materialize_cpp_cia_ops"

# Inside a collection, the wrappers that have passed on a look-up. There is one for each target.
_done: contextvars.ContextVar[set[Stock] | None] = contextvars.ContextVar("done", default=None)


def _collect(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with setting(_done, set()):
        return stock(*args, **kwargs)


def _look_up(stock: Stock) -> None:
    done = _done.get()
    if done is None or stock not in done:
        stock()
    if done is not None:
        done.add(stock)


def install_operator_scan(_: ModuleType, patch: Patch) -> None:
    host = importlib.import_module("torch._export.utils")
    require_mentions(host._collect_all_valid_cia_ops_for_namespace, [_LOOK_UP])
    patch.wrap_everywhere(host, ["_collect_all_valid_cia_ops"], _collect)
    patch.wrap(host, _LOOK_UP, _look_up)
