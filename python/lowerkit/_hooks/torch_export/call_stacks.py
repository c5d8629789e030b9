"""Resolves and formats each of the tracer's call stacks once, not for each node."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    attribute,
    require_fingerprint,
    require_mentions,
    this_thread,
)
from lowerkit._tracing.call_stacks import Stacks, Summary


def install(_: ModuleType, patch: Patch) -> None:
    host = torch.fx.proxy
    tracer_class = host.TracerBase
    require_mentions(tracer_class.create_node, ["CapturedTraceback", "extract", "summary"])
    require_fingerprint(
        host, ["TracerBase._filter_traceback_frames"], {"1d060b092c": "torch 2.13 to 2.16"}
    )
    stock, create_node = host.CapturedTraceback, tracer_class.create_node.__code__

    def extract(*, skip: int = 0, **options: Any) -> Any:
        scope, caller = this_thread.scope, sys._getframe(1)
        if scope is not None and caller.f_code is create_node and not skip and not options:
            tracer = caller.f_locals["self"]
            is_own_filter = (
                type(tracer)._filter_traceback_frames is tracer_class._filter_traceback_frames
            )
            if is_own_filter and tracer._record_forward_stack_traces_only:
                patch.count_step()
                summary = scope.table(Stacks).summary(caller, tracer._filter_traceback_frames)
                return SimpleNamespace(summary=lambda: summary)
        # One more frame is skipped, which is ours. Stock can skip none if the stack has C++ in it.
        return stock.extract(skip=skip + (not any(options.values())), **options)

    def filter_once(stock: Stock) -> Stock:
        return lambda tracer, frames: frames if type(frames) is Summary else stock(tracer, frames)

    ours = type(stock.__name__, (stock,), {"extract": staticmethod(extract)})
    patch.put(attribute(host, "CapturedTraceback"), ours)
    patch.layer(tracer_class, "_filter_traceback_frames", filter_once)
