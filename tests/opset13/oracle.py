"""Exports a case, and holds the model against onnx.checker, onnxruntime and eager PyTorch."""

import dataclasses
import functools
import io
import itertools
import linecache
import math
import random

import numpy as np
import onnx
import onnxruntime
import torch

from support import jit

# What a dynamic axis is run at, after its traced size.
OTHER_SIZES = (0, 1, 2, 3, 4, 5, 6, 7, 12)
RUNS = 10


@dataclasses.dataclass(frozen=True)
class Input:
    """A size that is written as a string is dynamic, and "4" is traced at 4. Axes that are written
    alike, such as "4n", vary together."""

    shape: tuple = ()
    dtype: torch.dtype = torch.float32
    values: tuple = ()  # to draw from

    def make(self, sizes, seed):
        shape = [sizes.get(size, size) for size in self.shape]
        pool = self.values or [0, *(step / 4 for step in range(-40, 40, 3))]
        if not self.values and not self.dtype.is_floating_point:
            pool = [0, 0, 0, *range(-9 if self.dtype.is_signed else 1, 10), 127]
        drawn = random.Random(seed).choices(pool, k=math.prod(shape))
        return torch.tensor(drawn, dtype=torch.float64).to(self.dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Case:
    """`code` is an expression of x, y and z, after any statements that end in a semicolon."""

    code: str
    inputs: tuple
    scripted: bool = False
    opset: int = 13
    probed: bool = True

    def __str__(self):
        inputs = [f"{str(each.dtype)[6:]}{list(each.shape)}" for each in self.inputs]
        return f"{'scripted' if self.scripted else 'traced'}@{self.opset} {self.code} {inputs}"

    @property
    def names(self):
        return list("xyz"[: len(self.inputs)])

    @property
    def traced_sizes(self):
        axes = (size for each in self.inputs for size in each.shape if isinstance(size, str))
        return {axis: int(axis.rstrip("abcn")) for axis in axes}

    @property
    def options(self):
        """Those that tell the exporter of the dynamic axes."""
        axes = {
            name: {at: f"n{size}" for at, size in enumerate(each.shape) if isinstance(size, str)}
            for name, each in zip(self.names, self.inputs, strict=True)
        }
        return {"input_names": self.names, "dynamic_axes": axes}

    @property
    def tolerance(self):
        """For a result that was computed in a narrower type than its own."""
        return 0.02 if "bfloat16" in self.code else 1e-6 if "fake_quantize" in self.code else 0.0

    def arguments(self, sizes, seed=0):
        return tuple(each.make(sizes, seed * 3 + at) for at, each in enumerate(self.inputs))


@functools.cache
def function_of(code, count):
    *statements, result = code.split("; ")
    lines = [f"def forward({', '.join('xyz'[:count])}):", *statements, f"return {result}\n"]
    source, name = "\n    ".join(lines), f"<{code} of {count}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"torch": torch, "__name__": "case"}
    exec(compile(source, name, "exec"), scope)
    return scope["forward"]


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


class Probed(torch.nn.Module):
    """Also returns what shows a result's frozen size, and a wrongly inferred rank."""

    def __init__(self, function, probed=True):
        super().__init__()
        self.function = function
        self.probed = probed

    def forward(self, *arguments):
        results = leaves(self.function(*arguments))
        probed = results if self.probed else []
        turned = [result.transpose(0, -1) for result in probed if result.dim() > 1]
        return *results, *turned, *map(torch._shape_as_tensor, probed)


def export_module(module, arguments, opset=13, **options):
    file = io.BytesIO()
    torch.onnx.export(module, arguments, file, dynamo=False, opset_version=opset, **options)
    return file.getvalue()


def export(case, **options):
    function = function_of(case.code, len(case.inputs))
    # The exporter rewrites a script function's graph, so each export needs its own.
    module = (
        jit.script(function_of.__wrapped__(case.code, len(case.inputs)))
        if case.scripted
        else Probed(function, case.probed)
    )
    arguments = case.arguments(case.traced_sizes)
    return export_module(module, arguments, case.opset, **case.options, **options)


def load(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def run(runner, feed):
    return runner.run(None, {each.name: feed[each.name].numpy() for each in runner.get_inputs()})


def assert_computes(runner, feed, expected, tolerance=0.0):
    got, wanted = leaves(run(runner, feed)), [leaf.numpy() for leaf in leaves(expected)]
    assert [(g.shape, g.dtype) for g in got] == [(w.shape, w.dtype) for w in wanted]
    for result, want in zip(got, wanted, strict=True):
        if want.dtype.kind == "f":
            error = max(tolerance, 8 * np.finfo(want.dtype).eps)
            np.testing.assert_allclose(result, want, rtol=error, atol=error / 4)
        else:
            np.testing.assert_array_equal(result, want)


def assert_declares(runner, feed):
    """onnxruntime only warns of an output whose declared sizes are wrong."""
    for output, result in zip(runner.get_outputs(), run(runner, feed), strict=True):
        if isinstance(result, np.ndarray):
            sizes = zip(output.shape, result.shape, strict=True)
            assert all(size == real or not isinstance(size, int) for size, real in sizes), output


def runs(case):
    """The inputs that the model may get, each with eager's results."""
    function = function_of(case.code, len(case.inputs))
    eager = function if case.scripted else Probed(function, case.probed)
    traced = case.traced_sizes
    others = [
        dict(zip(traced, sizes, strict=True))
        for sizes in itertools.product(OTHER_SIZES, repeat=len(traced))
    ]
    random.Random(0).shuffle(others)
    empties = [traced | {axis: 0} for axis in traced]
    count = len(leaves(eager(*case.arguments(traced))))
    for seed, sizes in enumerate([traced, traced, *empties, *others]):
        arguments = case.arguments(sizes, seed)
        try:
            expected = eager(*arguments)
        except (RuntimeError, IndexError, ValueError):
            continue
        # Tracing fixes the number of results.
        if case.scripted or len(leaves(expected)) == count:
            yield dict(zip(case.names, arguments, strict=True)), expected


def assert_right(case, model, declared=False):
    runner = load(model)
    for feed, expected in itertools.islice(runs(case), RUNS):
        try:
            assert_computes(runner, feed, expected, case.tolerance)
            if declared:
                assert_declares(runner, feed)
        except Exception as error:
            error.add_note(f"{case}, run at {[list(each.shape) for each in feed.values()]}")
            raise
