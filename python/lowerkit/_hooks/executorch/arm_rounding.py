"""Makes the Arm backend's `round` take a tie to the even number, as torch does."""

from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock


def install(host: ModuleType, patch: Patch) -> None:
    if not hasattr(host, "_get_round_decomposition_ops"):  # executorch 1.6 rounds rightly
        return
    owner, edge = host.DecomposeRoundPass, host.exir_ops.edge.aten

    def decompose(
        stock: Stock,
        self: Any,
        op: Any,
        args: Any,
        kwargs: Any,
        meta: Any,
        *rest: Any,
        **options: Any,
    ) -> Any:
        result = stock(self, op, args, kwargs, meta, *rest, **options)
        ops = {edge.round.default: edge, torch.ops.aten.round.default: torch.ops.aten}.get(op)
        if ops is None or result.node.target == op:
            return result

        def call(target: Any, *operands: Any) -> Any:
            return super(owner, self).call_operator(target, operands, {}, meta, updated=True)

        # Each step is exact: half of the floor has a fraction if the floor is odd.
        x, below = args[0], call(ops.floor.default, args[0])
        excess, half = call(ops.sub.Tensor, x, below), call(ops.mul.Scalar, below, 0.5)
        is_odd = call(ops.gt.Tensor, half, call(ops.floor.default, half))
        from_half, past_half = (call(test, excess, 0.5) for test in (ops.ge.Scalar, ops.gt.Scalar))
        goes_up = call(
            ops.logical_or.default, past_half, call(ops.logical_and.default, from_half, is_odd)
        )
        patch.count_fix("arm_round")
        return call(ops.where.self, goes_up, call(ops.ceil.default, x), below)

    patch.wrap(owner, "call_operator", decompose)
