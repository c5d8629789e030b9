"""Models for the tests of onnx_io, and the comparison of one call with stock's."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import lowerkit
from lowerkit.onnx._io import from_memory, outline

WIDTH = 600  # a square weight of this width makes a model worth taking apart


def weight(name, seed=0, shape=(WIDTH, WIDTH)):
    return numpy_helper.from_array(np.random.default_rng(seed).random(shape, np.float32), name)


def value(name, shape=(1, WIDTH), data_type=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, data_type, shape)


def model_of(nodes, initializers=(), functions=(), output=(1, WIDTH)):
    graph = helper.make_graph(nodes, "main", [value("x")], [value("y", output)], initializers)
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("lib", 1)]
    return helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=10)


def plain(seed=0, width=WIDTH):
    nodes = [helper.make_node("MatMul", [a, w], [b]) for a, w, b in ("xvh", "hwy")]
    return model_of(
        nodes, [weight("v", seed, (WIDTH, width)), weight("w", seed + 1, (width, WIDTH))]
    )


def weights_everywhere():
    """As raw_data and as float_data; in a Constant, in branches and in a function."""

    def branch(name):
        product = helper.make_node("MatMul", ["b", name], [f"{name}_out"])
        return helper.make_graph([product], name, [], [value(f"{name}_out")], [weight(name, 3)])

    typed = TensorProto(name="typed", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
    nans = np.full(WIDTH**2, 0x7F800001, "<u4").tobytes()  # a Python float would make them quiet
    typed.MergeFromString(outline.field_header(4, len(nans)) + nans)
    body = [
        helper.make_node("Constant", [], ["k"], value=weight("", 4)),
        helper.make_node("MatMul", ["i", "k"], ["o"]),
    ]
    function = helper.make_function("lib", "F", ["i"], ["o"], body, [helper.make_opsetid("", 18)])
    nodes = [
        helper.make_node("Constant", [], ["c"], value=weight("", 1)),
        helper.make_node("MatMul", ["x", "c"], ["a"]),
        helper.make_node("MatMul", ["a", "typed"], ["b"]),
        helper.make_node("If", ["q"], ["d"], then_branch=branch("t"), else_branch=branch("e")),
        helper.make_node("MatMul", ["d", "w"], ["f"]),
        helper.make_node("F", ["f"], ["y"], domain="lib"),
    ]
    question = numpy_helper.from_array(np.array(True), "q")
    model = model_of(nodes, [question, weight("w"), typed], [function])
    model.graph.initializer[1].metadata_props.add(key="after", value="raw_data")
    return model


@contextlib.contextmanager
def any_size_is_large():
    with (
        mock.patch.multiple(outline, SMALLEST_WEIGHT=1, SMALLEST_MODEL=0),
        mock.patch.object(from_memory, "BYTES_PER_NODE", 0),
    ):
        yield


def copy_of(model):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def outcome(call, model, folder):
    """All that `call(model, folder)` does: its result or error, the model, and the files."""
    shutil.rmtree(folder, ignore_errors=True)
    (inner := folder / "inner").mkdir(parents=True)  # old releases write to ".." too
    model = copy_of(model) if isinstance(model, onnx.ModelProto) else model
    try:
        result = call(model, inner)
    except Exception as error:
        result = type(error), str(error)
    files = {
        path: (os.lstat(path).st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }
    return *(
        each.SerializeToString() if isinstance(each, onnx.ModelProto) else each
        for each in (result, model)
    ), files


class Case(NamedTuple):
    call: Callable
    model: object
    served: Sequence[str] | None = ()  # the hook of each call that must take the fast path
    fallbacks: int = 0


def _assert_case(label, case, expected, folder):
    before = lowerkit.status()["onnx_io"]
    found = outcome(case.call, case.model, folder)
    after = lowerkit.status()["onnx_io"]
    parts = zip(("result", "model", "files"), found, expected, strict=True)
    # pytest would take minutes to show how megabytes differ.
    assert not [(n, repr(a)[:300], repr(b)[:300]) for n, a, b in parts if a != b], label
    if case.served is not None:
        calls = {name: hook.calls - before.hooks[name].calls for name, hook in after.hooks.items()}
        assert Counter(calls) == Counter(f"model_{name}" for name in case.served), label
        assert after.fallbacks - before.fallbacks == case.fallbacks, label


def assert_all_like_stock(cases, tmp_path):
    """Returns the results by label. It patches once, which takes longer than most cases."""
    folder = tmp_path / "out"
    expected = {label: outcome(case.call, case.model, folder) for label, case in cases.items()}
    with lowerkit.patched("onnx_io"):
        for label, case in cases.items():
            _assert_case(label, case, expected[label], folder)
    return {label: each[0] for label, each in expected.items()}


def assert_like_stock(call, model, tmp_path, served=(), fallbacks=0):
    return assert_all_like_stock({"": Case(call, model, served, fallbacks)}, tmp_path)[""]
