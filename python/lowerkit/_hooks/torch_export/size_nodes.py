"""Notes where each symbolic size comes from in a light record, and makes its node on demand."""

from types import ModuleType
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.layouts import is_overheard
from lowerkit._tracing.size_nodes import SizeNodes

_RESTATED = (
    *("_sym_register", "_compute_proxy", "track_tensor", "_SymNodeDict.__setitem__"),
    *("set_proxy_slot", "get_proxy_slot", "dispatch_trace"),
)


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        proxy_tensor,
        _RESTATED,
        {
            "d888927aa6": "torch 2.13",
            "6d4c1411da": "torch 2.14 and 2.15",
            "eaba298646": "torch 2.16",
        },
    )
    require_fingerprint(
        torch.fx.graph, ["_Namespace.create_name"], {"e32da54196": "torch 2.13 to 2.16"}
    )

    def register_size(stock: Stock) -> Stock:
        def register(tracer: Any, func: Any, args: Any, out: Any) -> None:
            size_nodes = tracer.symnode_tracker
            if (
                type(size_nodes) is SizeNodes
                and isinstance(out, proxy_tensor.py_sym_types)
                and not isinstance(args[0], list | tuple)
            ):
                size_nodes.track_arithmetic(func, args, out)
            else:
                stock(tracer, func, args, out)

        return register

    def track_tensor(stock: Stock) -> Stock:
        def track(tensor: Any, proxy: Any, *, constant: Any, tracer: Any) -> None:
            is_ours = this_thread.scope is not None and isinstance(
                tracer, proxy_tensor.PythonKeyTracer
            )
            if is_ours and type(tracer.symnode_tracker) is not SizeNodes:
                tracer.symnode_tracker = SizeNodes(tracer)
            if (
                not is_ours
                or is_overheard()
                or tensor.layout is not torch.strided
                or tensor.is_nested
            ):
                stock(tensor, proxy, constant=constant, tracer=tracer)
                return
            patch.count_step()
            tracer.symnode_tracker.track_dimensions(tensor, proxy.node)
            proxy_tensor.set_proxy_slot(tensor, tracer, proxy_tensor._ProxyTensor(proxy, constant))

        return track

    patch.layer(proxy_tensor, "_sym_register", register_size)
    patch.layer(proxy_tensor, "track_tensor", track_tensor)
