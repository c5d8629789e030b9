"""Finds a delegate's results without building and running a module of its whole graph."""

import importlib
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing import dry_run
from lowerkit._tracing.call_results import CallResults
from lowerkit._tracing.sizes import SizeTable, is_served
from lowerkit._tracing.unrepeatable import UnrepeatableError


def install(_: ModuleType, patch: Patch) -> None:
    host = importlib.import_module("torch._higher_order_ops.executorch_call_delegate")
    require_fingerprint(host, ["call_delegate_cpu"], {"a643d33fd2": "torch 2.13 to 2.15"})

    def run(stock: Stock, lowered: Any, /, *args: Any) -> Any:
        scope = this_thread.scope
        mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if scope is None or mode is None or not is_served():
            return stock(lowered, *args)
        program = lowered.original_module
        try:
            results = dry_run.results_of(program, args, mode, scope[CallResults], scope[SizeTable])
        except UnrepeatableError as error:
            patch.count_skipped_step(str(error))
            return stock(lowered, *args)
        patch.count_step()
        return results

    patch.wrap(host, "call_delegate_cpu", run)
