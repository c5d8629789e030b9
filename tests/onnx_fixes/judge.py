"""Exports calls with the default exporter, and judges each model against eager PyTorch.

Many calls share one export, which saves its fixed costs. The model is then cut into one for each.
"""

import enum
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from torch.onnx._internal.exporter import _core
from torch.utils import _pytree

TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-3,
    torch.float16: 2e-2,
    torch.bfloat16: 1e-1,
}
RANDOM_NODES = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Verdict(enum.StrEnum):
    RIGHT = "right"
    RUNTIME = "only onnxruntime is off"  # it fails or differs, and onnx.reference agrees with torch
    UNDECIDED = "no runtime has a sound kernel"  # but the checker accepts the model
    OPEN = "differs where ONNX or torch leaves the result open"
    WRONG = "silently wrong"
    INVALID = "invalid"
    REFUSED = "refused"
    UNSUPPORTED = "torch.export refuses, or there is no lowering"


class Case(NamedTuple):
    label: str
    function: Callable
    inputs: tuple  # tensors, which the export traces
    more_inputs: Mapping = {}  # by a word for them. Those that eager PyTorch refuses do not count
    dynamic_axes: object = None  # those of each input, or True for all that can be
    compared: slice = slice(None)  # the results whose values are defined
    layer: torch.nn.Module | None = None  # which the function calls


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


def results_of(function, inputs):
    made = _pytree.tree_leaves(function(*(x.clone() for x in inputs)))
    tensors = [x for x in made if isinstance(x, torch.Tensor)]
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]


def _first_cause(error):
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class _Call(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.function, self.layer = case.function, case.layer

    def forward(self, *inputs):
        try:
            return results_of(self.function, inputs), None
        except Exception as error:
            return [], _first_cause(error)


class _Batch(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.calls = torch.nn.ModuleList(map(_Call, cases))
        self.notes = _Notes()

    def forward(self, inputs):
        results = []
        for at, call in enumerate(self.calls):
            made, failure = call(*inputs[at])
            if failure:
                self.notes.failed[at] = Outcome(Verdict.UNSUPPORTED, failure)
            self.notes.outputs[at] = range(len(results), len(results) + len(made))
            results += made
        return results


class _Notes:
    """In an object of its own, since an export restores a module's attributes."""

    def __init__(self):
        self.failed, self.outputs = {}, {}


def _going_on_after_refusals(notes):
    """A call that cannot be translated becomes a node of no known kind, and the others go on."""
    translate = _core._handle_call_function_node_with_lowering

    def translate_or_note(model, node, values, *, graph_like, **options):
        try:
            translate(model, node, values, graph_like=graph_like, **options)
        except Exception as error:
            paths = [path.split(".") for path, _ in node.meta["nn_module_stack"].values()]
            at = next(int(path[1]) for path in paths if len(path) > 1)
            has_none = type(error).__name__ == "DispatchError"
            verdict = Verdict.UNSUPPORTED if has_none else Verdict.REFUSED
            notes.failed.setdefault(at, Outcome(verdict, f"{node.target} {_first_cause(error)}"))
            val = node.meta.get("val")
            is_list = isinstance(val, list | tuple)
            made = ir.Node("test", "Refused", [], num_outputs=len(val) if is_list else 1)
            graph_like.append(made)
            values[node.name] = list(made.outputs) if is_list else made.outputs[0]

    return mock.patch.object(_core, "_handle_call_function_node_with_lowering", translate_or_note)


def _axes(case):
    if case.dynamic_axes is True:
        return [[torch.export.Dim.AUTO if size else None for size in x.shape] for x in case.inputs]
    return [dict.fromkeys(case.dynamic_axes or (), torch.export.Dim.DYNAMIC) for _ in case.inputs]


def _export(cases, **options):
    batch = _Batch(cases).eval()
    inputs = [[x.clone() for x in case.inputs] for case in cases]
    is_dynamic = any(case.dynamic_axes and case.inputs for case in cases)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), _going_on_after_refusals(batch.notes):
            shapes = ([_axes(case) for case in cases],) if is_dynamic else None
            program = torch.onnx.export(
                batch, (inputs,), dynamic_shapes=shapes, verbose=False, **options
            )
    finally:
        logging.disable(logging.NOTSET)
    return program.model_proto, batch.notes


def _names_read(node):
    graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = [name for graph in graphs for each in graph.node for name in _names_read(each)]
    return [*node.input, *inner]


def _cut(model, inputs, outputs):
    graph, needed, nodes = model.graph, {value.name for value in outputs}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - {""}:
            needed.update(_names_read(node))
            nodes.append(node)
    part = onnx.helper.make_graph(
        nodes[::-1],
        "part",
        [*inputs, *(x for x in graph.input if x.name in needed and x not in inputs)],
        outputs,
        [tensor for tensor in graph.initializer if tensor.name in needed],
        value_info=[info for info in graph.value_info if info.name in needed],
    )
    return onnx.helper.make_model(
        part,
        ir_version=model.ir_version,
        opset_imports=[opset for opset in model.opset_import if opset.domain != "test"],
        functions=model.functions,
    )


def _array(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.detach().resolve_neg().numpy().copy()


def _difference(found, expected, compared):
    for at, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        actual, tolerance, wanted = np.asarray(actual), TOLERANCES.get(wanted.dtype), _array(wanted)
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            return f"{actual.dtype}{actual.shape} for {wanted.dtype}{wanted.shape}"
        if at not in range(len(expected))[compared]:
            continue
        if tolerance is None:
            agrees = actual == wanted
        else:
            actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
            scale = min(np.abs(wanted[np.isfinite(wanted)]).max(initial=1), 100)
            agrees = np.isclose(actual, wanted, tolerance, tolerance * scale / 10, equal_nan=True)
        if not agrees.all():
            return f"{actual[~agrees][:3]} for {wanted[~agrees][:3]} in result {at}"
    return None


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _attempt(work, *arguments):
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return work(*arguments)
    except Exception as error:
        return error


def _by_reference(model, feeds):
    is_resized = any(node.op_type == "Resize" for node in model.graph.node)
    if is_resized and sum(x.size for x in feeds.values()) > 500:
        raise TimeoutError("onnx.reference would take minutes")
    return ReferenceEvaluator(model).run(None, feeds)


def _accepts(model, inputs):
    """Whether the model's inputs have these sizes, with one size for each name."""
    sizes = {}
    for value, tensor in zip(model.graph.input, inputs, strict=False):
        for dim, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=True):
            is_formula = dim.dim_param and not dim.dim_param.isidentifier()
            if is_formula or size != sizes.setdefault(dim.dim_param or id(dim), size):
                return False
            if dim.HasField("dim_value") and dim.dim_value != size:
                return False
            sizes.pop(id(dim), None)
    return True


def _judge_run(model, session, feeds, expected, compared):
    found = session if isinstance(session, Exception) else _attempt(session.run, None, feeds)
    has_failed = isinstance(found, Exception)
    fault = _first_cause(found) if has_failed else _difference(found, expected, compared)
    if fault is None:
        return Outcome(Verdict.RIGHT)
    second = _attempt(_by_reference, model, feeds)
    lacks_kernel = has_failed and any(
        words in fault
        for words in ("NOT_IMPLEMENTED", "umpy_type", "bfloat16", "type is not supported")
    )
    if isinstance(second, Exception):
        if lacks_kernel:
            return Outcome(Verdict.UNDECIDED, _first_cause(second))
    elif (second_fault := _difference(second, expected, compared)) is None:
        return Outcome(Verdict.RUNTIME, fault)
    elif lacks_kernel:
        return Outcome(Verdict.WRONG, f"onnx.reference gives {second_fault}")
    return Outcome(Verdict.INVALID if has_failed else Verdict.WRONG, fault)


def _judge_model(case, model, others):
    if (error := _attempt(onnx.checker.check_model, model, True)) is not None:
        return Outcome(Verdict.INVALID, _first_cause(error))
    is_random = any(node.op_type.startswith(RANDOM_NODES) for node in model.graph.node)
    session, outcomes = _attempt(session_of, model), []
    for word, inputs in {"": case.inputs, **case.more_inputs}.items():
        expected = _attempt(results_of, case.function, inputs)
        has_failed = isinstance(expected, Exception) or len(expected) != len(model.graph.output)
        if word and (has_failed or not _accepts(model, inputs)):
            continue
        names = [value.name for value in model.graph.input]
        feeds = {name: _array(others[name]) for name in names}
        feeds.update(zip(names, map(_array, inputs), strict=False))
        compared = slice(0) if is_random else case.compared
        verdict, detail = _judge_run(model, session, feeds, expected, compared)
        outcomes.append(Outcome(verdict, f"[{word}] {detail}" if word and detail else detail))
    return max(outcomes, key=lambda outcome: list(Verdict).index(outcome.verdict))


def _in_a_child(work, *arguments):
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        writer.send(work(*arguments))
        os._exit(0)
    writer.close()
    outcome = _attempt(reader.recv)
    os.waitpid(child, 0)
    return (
        Outcome(Verdict.INVALID, "a runtime crashes") if isinstance(outcome, EOFError) else outcome
    )


def judge(cases, *, may_crash=False, **options):
    """The outcome of each case. The options are those of torch.onnx.export."""
    try:
        model, notes = _export(cases, **options)
    except Exception as error:
        if len(cases) == 1:
            is_torchs = type(error).__name__ == "TorchExportError"
            verdict = Verdict.UNSUPPORTED if is_torchs else Verdict.REFUSED
            return [Outcome(verdict, _first_cause(error))]
        half = len(cases) // 2
        halves = cases[:half], cases[half:]
        return [each for part in halves for each in judge(part, may_crash=may_crash, **options)]
    traced = [x for case in cases for x in case.inputs]
    others = {value.name: x for value, x in zip(model.graph.input, traced, strict=True)}
    outcomes, inputs = [], iter(model.graph.input)
    for at, case in enumerate(cases):
        own = [next(inputs) for _ in case.inputs]
        if at in notes.failed:
            outcomes.append(notes.failed[at])
        else:
            outputs = [model.graph.output[place] for place in notes.outputs[at]]
            arguments = case, _cut(model, own, outputs), others
            outcomes.append(
                _in_a_child(_judge_model, *arguments) if may_crash else _judge_model(*arguments)
            )
    return outcomes
