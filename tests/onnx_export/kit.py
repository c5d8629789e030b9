"""Runs a step of the default exporter with stock and with lowerkit, and compares all it gives."""

import collections
import contextlib
import copy
import functools
import logging
import re
import warnings

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _core, _registration

import lowerkit
from lowerkit._hooks.contract import export_scope
from support import served_by
from support.hosts import needs

needs_new_hosts = [
    needs("torch>=2.13", "the hooks stay off with older releases"),
    needs("onnx-ir>=1.2", "the hooks stay off with older releases"),
]


class _Log(logging.Handler):
    def __init__(self, said):
        super().__init__()
        self.said = said

    def emit(self, record):
        self.said.append((record.name, record.levelname, record.getMessage()))


def _without_addresses(text):
    return re.sub(r"0x[0-9a-f]+|anonymous(_node)?:\d+", "", text)


def outcome(step):
    """What the step returns or raises, and what it warns and logs."""
    said = []
    handler = _Log(said)
    loggers = [logging.getLogger(name) for name in ("onnxscript", "onnx_ir", "torch.onnx")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", FutureWarning)  # from copying a program
            result = step()
    except Exception as error:
        result = []
        while error is not None:
            result.append((type(error), _without_addresses(str(error))))
            error = error.__cause__
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    said += [(each.category, each.filename, str(each.message)) for each in warned]
    return result, [(*head, _without_addresses(text)) for *head, text in said]


def _first_difference(found, expected):
    if isinstance(found, dict) and isinstance(expected, dict):
        found, expected = [*found.items()], [*expected.items()]
    if isinstance(found, list | tuple) and isinstance(expected, list | tuple):
        for ours, stocks in zip(found, expected, strict=False):
            if ours != stocks:
                return f"{_first_difference(ours, stocks)}\n  in {ours!r:.300}"
    return f"{found!r:.1000}\n  where stock has {expected!r:.1000}"


Compared = collections.namedtuple("Compared", "result said served left")


def same_as_stock(step, *hooks, may_raise=False):
    """Asserts that the hooks ran and changed nothing. The counts are those of the first hook."""
    expected = outcome(step)
    assert may_raise or not isinstance(expected[0], list), expected[0][-1]
    with served_by(*hooks), export_scope():
        before = lowerkit.status()["onnx"].hooks[hooks[0]]
        found = outcome(step)
        after = lowerkit.status()["onnx"].hooks[hooks[0]]
    assert found == expected, _first_difference(found, expected)
    left = collections.Counter(after.fallback_reasons)
    left.subtract(before.fallback_reasons)
    return Compared(*found, after.calls - before.calls, +left)


def described(model):
    """The bytes, and what only a later pass could see: uses, frozen shapes and shared objects."""
    first = {}

    def value(each):
        shared = [first.setdefault(id(part), len(first)) for part in (each.shape, each.type)]
        uses = [(node.name, index) for node, index in each.uses()]
        frozen = each.shape is not None and each.shape.frozen
        tensor = each.const_value
        tensor = None if tensor is None else (tensor.name, tensor.dtype, tuple(tensor.shape))
        return each.name, type(each), shared, uses, frozen, tensor, sorted(each.meta)

    nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    values += [output for node in nodes for output in node.outputs]
    return {
        "operators": [node.op_type for node in nodes],
        "nodes": [(node.name, node.version, node.graph.name, sorted(node.meta)) for node in nodes],
        "values": list(map(value, values)),
        "bytes": ir.to_proto(model).SerializeToString(),
    }


@functools.cache
def _registry(opset):
    with lowerkit.patched("onnx"):  # which builds stock's table sooner
        return _registration.ONNXRegistry.from_torchlib(opset)


def registry(opset=20, custom=None):
    table = copy.copy(_registry(opset))
    table.functions = {name: [*found] for name, found in table.functions.items()}
    for target, lowering in (custom or {}).items():
        table.register_op(target, lowering)
    return table


def prepared(model, inputs, dynamic_shapes=None):
    """The program that the exporter translates."""
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    return _core._prepare_exported_program_for_export(program, registry=registry())


def translated(program, table=None):
    return _core._exported_program_to_onnx_program(program, registry=table or registry()).model


@contextlib.contextmanager
def log_level(name, level):
    logger = logging.getLogger(name)
    old = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(old)


def applying(change, build):
    """A step that builds an ONNX model and changes it."""

    def step():
        model = build()
        change(model)
        return described(model)

    return step
