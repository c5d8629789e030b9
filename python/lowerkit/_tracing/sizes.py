"""Arithmetic on symbolic sizes, from a table.

torch's C++ asks Python for each `+` and `==` of a size, dozens of times for each tensor, and Python
asks sympy. The C in `csrc/python/tracing/sizes.c` looks the results up.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config, proxy_tensor
from torch.fx.experimental.sym_node import SymNode, wrap_node

from lowerkit import _C

_PROXY = torch._C._TorchDispatchModeKey.PROXY


class Kind(enum.IntEnum):
    """What a method does, which decides what is in its key."""

    WRAPS = 0  # makes a node of a plain number
    READS = 1  # gives the expression, which depends on the symbols' replacements and ranges
    COMPUTES = 2  # makes a node from others, which depends on the same
    COMPUTES_FROM_RANGES = 3  # and also on the guards, and the settings in `SizeTable.mood`
    ASKS = 4  # gives a plain answer, which depends on all of these


def proxy_mode() -> Any:
    """The mode that turns calls into nodes, if one is on."""
    mode = torch._ops._mode_stack_state_for_pre_dispatch.get(0)
    if mode is None and torch._C._len_torch_dispatch_stack():  # which is the quicker question
        return torch._C._get_dispatch_mode(_PROXY)
    return mode


def is_served() -> bool:
    """Whether the hook on sizes is on. Without it, a table knows nothing of ranges or scripts."""
    return type(SymNode.mul) is _C.SizeMethod


class SizeTable:
    """One export's results. C reads and fills it."""

    def __init__(self) -> None:
        self.results: dict[bytes, tuple[Any, ...]] = {}
        self.range_changes = 0
        # Is called with the operation of each new node, and may give the node or raise.
        self.script: Callable[[Any], SymNode | None] | None = None

    def mood(self, shape_env: Any) -> int:
        return int(shape_env._suppress_guards_tls() + 2 * _config.backed_size_oblivious)

    def state(self, shape_env: Any) -> tuple[int, ...]:
        """Changes when anything does that a question about sizes depends on."""
        return (
            len(shape_env.guards),
            shape_env.num_deferred_runtime_asserts,
            shape_env._version_counter,
            shape_env._replacements_version_counter,
            self.range_changes,
            self.mood(shape_env),
        )

    def trace(self, mode: Any, operation: Any, operands: tuple[SymNode, ...], out: SymNode) -> None:
        """Tells the tracer where a result came from."""
        tracer, sizes = mode.tracer, tuple(map(wrap_node, operands))
        if tracer.enable_thunkify:
            proxy_tensor._sym_register(tracer, operation, sizes, wrap_node(out))
            return
        with proxy_tensor.disable_proxy_modes_tracing():
            proxy_tensor._sym_register(tracer, operation, sizes, wrap_node(out))
