"""Resolves each frame of the tracer's call stacks once, not for each node."""

import sys
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, attribute, require_mentions, this_thread
from lowerkit._tracing import call_stacks


def install(_: ModuleType, patch: Patch) -> None:
    host = torch.fx.proxy
    require_mentions(host.TracerBase.create_node, ["CapturedTraceback", "extract", "summary"])
    stock, create_node = host.CapturedTraceback, host.TracerBase.create_node.__code__

    def extract(*, skip: int = 0, **options: Any) -> Any:
        scope, caller = this_thread.scope, sys._getframe(1)
        if scope is not None and caller.f_code is create_node and not skip and not options:
            patch.count_step()
            return call_stacks.CallStack(caller, scope.table(call_stacks.KnownFrames))
        # One more frame is skipped, which is ours. Stock can skip none if the stack has C++ in it.
        return stock.extract(skip=skip + (not any(options.values())), **options)

    ours = type(stock.__name__, (stock,), {"extract": staticmethod(extract)})
    patch.put(attribute(host, "CapturedTraceback"), ours)
