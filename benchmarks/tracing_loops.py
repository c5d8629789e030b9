"""The loops of tracing that are in C, beside the same work in Python."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.export._trace
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.graph import _Namespace

import lowerkit
from benchmarks import harness
from lowerkit import _C
from lowerkit._hooks.contract import export_scope, this_thread
from lowerkit._tracing.fakes import copy_of_size
from lowerkit._tracing.keys import key_writer
from lowerkit._tracing.sizes import SizeTable, proxy_mode

Rivals = dict[str, Callable[[], object]]


def size_key(node: SymNode) -> tuple[Any, ...]:
    return id(node._expr), node._hint, node.pytype, node.constant, node._optimized_summation


def multiplying(x: FakeTensor) -> Rivals:
    left, right = x.shape[0].node, x.shape[1].node
    results: dict[Any, Any] = {}

    def in_python() -> SymNode:
        env, table = left.shape_env, this_thread.scope[SizeTable]
        state = env._version_counter, env._replacements_version_counter, table.range_changes
        key = size_key(left), size_key(right), left is right, id(env), state, proxy_mode() is None
        if key not in results:
            results[key] = vars(left.mul(right))
        return copy_of_size(results[key])

    return {"Python": in_python, "C": lambda: left.mul(right)}


def describe(item: Any, key: list[Any], operands: dict[int, int]) -> list[Any]:
    key.append(kind := type(item))
    if kind is torch.SymInt:
        key += size_key(item.node), operands.setdefault(id(item.node), len(operands))
    elif kind is FakeTensor:
        key += item.layout, item.constant, item.fake_mode, item.dtype, item.fake_device
        key += item.requires_grad, item._has_symbolic_sizes_strides
        key += (
            torch._C._dispatch_keys(item).raw_repr(),
            operands.setdefault(id(item), len(operands)),
        )
        sizes = *item.shape, *item.stride(), item.storage_offset(), item.untyped_storage().nbytes()
        describe(sizes, key, operands)
    elif kind is tuple:
        key.append(len(item))
        for part in item:
            describe(part, key, operands)
    else:
        key.append(item)
    return key


def keying(x: FakeTensor) -> Rivals:
    key_of, args = key_writer(), (x, x.cos())
    return {
        "Python": lambda: hash(tuple(describe(args, [], {}))),
        "C": lambda: hash(key_of(args, None, None)[0]),
    }


def naming() -> Rivals:
    bases, plain, ours = ("mul", "eq") * 5, _Namespace(), _Namespace()

    def in_python() -> None:
        used, counts = plain._used_names, plain._base_count
        for base in bases:
            number = counts.get(base, 0) + 1
            while (name := f"{base}_{number}") in used:
                number += 1
            counts[base] = number
            used.add(name)

    return {
        "Python": in_python,
        "C": lambda: _C.take_names(ours, ours._used_names, ours._base_count, bases),
    }


def rows() -> Iterator[list[str]]:
    x = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.ones(2, 3, 4), static_shapes=False)
    with lowerkit.patched("export"), export_scope():
        loops = {
            "Multiplying two symbolic sizes": multiplying(x),
            "The key of a call on two tensors": keying(x),
            "Taking ten names": naming(),
        }
        for label, rivals in loops.items():
            python, c = harness.time_in_turns(rivals, repeats=1000).values()
            yield [label, *(f"{s * 1e6:.3g}" for s in (python, c)), f"{python / c:.1f}x"]


def main() -> None:
    header = ["Loop", "Python µs", "C µs", "Ratio"]
    harness.print_table("What C gains", header, rows())
