"""Copies and describes each node's tensor without working out its layout again."""

from types import ModuleType
from typing import Any

import torch
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.passes import shape_prop

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.layouts import is_overheard
from lowerkit._tracing.sizes import SizeTable, is_served
from lowerkit._tracing.snapshots import Snapshots


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        fake_impls,
        ["fast_detach"],
        {
            "af55b0f650": "torch 2.13",
            "543d3e7c59": "torch 2.14 and 2.15",
            "8bcd80493d": "torch 2.16",
        },
    )
    require_fingerprint(
        shape_prop, ["_extract_tensor_metadata"], {"5d2c13e3c1": "torch 2.13 to 2.16"}
    )

    def detach(stock: Stock) -> Stock:
        def fast_detach(mode: Any, fake: Any, include_real: bool = False) -> Any:
            scope = this_thread.scope
            if (
                scope is None
                or is_overheard()
                or type(fake) is not FakeTensor
                or fake.layout is not torch.strided
                or fake.real_tensor is not None
                or fake.dispatch_keys is not None
            ):
                return stock(mode, fake, include_real)
            return scope[Snapshots].detached(fake, scope[SizeTable])

        return fast_detach

    def describe(stock: Stock) -> Stock:
        def description(fake: Any) -> Any:
            scope = this_thread.scope
            if scope is None or is_overheard() or type(fake) is not FakeTensor or not is_served():
                return stock(fake)
            patch.count_step()
            return scope[Snapshots].description(fake, stock, scope[SizeTable])

        return description

    patch.layer(proxy_tensor, "fast_detach", detach)
    patch.layer(proxy_tensor, "_extract_tensor_metadata", describe)
