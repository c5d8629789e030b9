"""Takes a plain call in capture straight to its node, past the checks for all other kinds."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import _ops
from torch.fx.experimental import proxy_tensor

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing import plain_calls

_KEYS = torch._C.DispatchKey
_SKIPPED = (
    *("proxy_call", "_fetch_proxies_and_all_constant_flag", "fetch_sym_proxy"),
    *("maybe_handle_decomp", "ProxyTorchDispatchMode.__torch_dispatch__"),
)


def _is_only_the_tracer_on() -> bool:
    modes = _ops.mode_stack_state_for_pre_dispatch()
    return (
        type(modes.get(0)) is proxy_tensor.ProxyTorchDispatchMode
        and modes.count() == 1
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(_KEYS.Python)
    )


def _hand_to_tracer(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The tracer's mode does not read the types of the arguments, so we do not collect them."""
    mode = _ops.unset_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)
    try:
        return mode.__torch_dispatch__(func, (), args, kwargs)
    finally:
        _ops._set_mode_pre_dispatch(mode)


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        proxy_tensor, _SKIPPED, {"7671b0f607": "torch 2.13", "d8aa19d031": "torch 2.14 to 2.16"}
    )
    require_fingerprint(
        _ops,
        ["OpOverload._get_dispatch"],
        {"d5c5993e50": "torch 2.13 to 2.15", "a77fdbc915": "torch 2.16"},
    )
    require_fingerprint(
        torch._library.utils, ["handle_dispatch_mode"], {"7046a2f5f6": "torch 2.13 to 2.16"}
    )

    def dispatching(stock: Stock) -> Stock:
        def kernel_for(func: Any, key: Any) -> Any:
            is_ours = this_thread.scope is not None and key == _KEYS.PreDispatch
            if is_ours and _is_only_the_tracer_on():
                return functools.partial(_hand_to_tracer, func)
            return stock(func, key)

        return kernel_for

    def tracing(stock: Stock) -> Stock:
        def trace(mode: Any, func: Any, is_capture: bool, args: Any, kwargs: Any) -> Any:
            is_ours = is_capture and this_thread.scope is not None
            node = plain_calls.node_for(mode, func, args, kwargs) if is_ours else None
            if node is None:
                return stock(mode, func, is_capture, args, kwargs)
            patch.count_step()
            return plain_calls.run(mode.tracer, node, args, kwargs)

        return trace

    patch.layer(_ops.OpOverload, "_get_dispatch", dispatching)
    patch.layer(proxy_tensor, "proxy_call", tracing)
