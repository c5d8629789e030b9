"""The optimizer and the version converter leave the model that stock's leave."""

import logging

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.version_converter
import pytest
import torch
from onnxscript.optimizer import _constant_folding

from onnx_export import kit
from onnx_export.kit import applying
from onnx_export.random_graphs import STEPS, Builder, chain, random_model
from support import served_by
from support.onnx_files import Computed

pytestmark = kit.needs_new_hosts


def fold(model, **options):
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, **options)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_model(seed):
    step = applying(onnxscript.optimizer.optimize_ir, lambda: random_model(seed))
    # One of stock's rules fails on some chains of Min and Max.
    kit.same_as_stock(step, "repeated_folds", "rule_filter", may_raise=True)


@pytest.mark.parametrize("rows", [3, "rows"])
@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_fold(step, rows):
    kit.same_as_stock(applying(fold, chain(getattr(Builder, step), rows=rows)), "repeated_folds")


def test_under_a_low_limit_a_shared_input_is_not_folded():
    def build():
        model = ir.from_proto(
            onnx.parser.parse_model(
                """<ir_version: 10, opset_import: ["": 20]>
                g (float[6,1] x) => (float[6,1] y, float[6,1] z, float[1,6] w)
                <float[1,6] a = {1, 2, 3, 4, 5, 6}, float[1,6] b = {1, 2, 3, 4, 5, 6}> {
                    p = Transpose(a)  y = Add(x, p)  q = Transpose(b)  z = Add(x, q)
                    t = Transpose(x)  w = Add(t, b) }"""
            )
        )
        for value in model.graph.initializers.values():
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), name=value.name)
        return model

    kit.same_as_stock(applying(lambda m: fold(m, input_size_limit=4), build), "repeated_folds")


def test_a_repeat_is_not_evaluated_again(monkeypatch):
    evaluator, calls = _constant_folding._reference_evaluator, []
    evaluate = evaluator.evaluate
    monkeypatch.setattr(evaluator, "evaluate", lambda *a, **k: calls.append(a) or evaluate(*a, **k))

    def step(builder, x):
        return builder.add("Mul", x, builder.add("Neg", builder.add("Identity", builder.number())))

    with served_by("repeated_folds"), kit.export_scope():
        fold(chain(step, repeats=20)())
    assert [call[1] for call in calls] == ["Identity", "Neg"]


def test_a_fold_that_warns_or_logs_does_so_for_each_node():
    def step(builder, x):
        one, zero = (builder.constant(n, np.float32) for n in (1, 0))
        unfit = builder.add("Reshape", one, builder.constant([5]))
        return builder.add("Sum", x, builder.add("Log", zero), unfit)

    said = kit.same_as_stock(applying(fold, chain(step)), "repeated_folds").said
    assert sum("Evaluation failed" in text for *_, text in said) == 3
    assert sum("divide by zero" in text for *_, text in said) == 3


def test_a_log_of_what_is_not_folded_is_whole():
    with kit.log_level("onnxscript.optimizer", logging.INFO):
        build = chain(lambda builder, x: builder.add("Add", x, builder.input))
        assert len(kit.same_as_stock(applying(fold, build), "repeated_folds").said) == 3


@pytest.mark.parametrize("limits", [{"input_size_limit": 0}, {"output_size_limit": 0}])
def test_other_limits_in_one_export(limits):
    def step():
        models = [chain(Builder.step_folded)() for _ in range(2)]
        fold(models[0])
        fold(models[1], **limits)
        return tuple(map(kit.described, models))

    kit.same_as_stock(step, "repeated_folds")


def test_a_custom_evaluator_sees_each_node(monkeypatch):
    def by_name(node, op, state):
        return op.Abs(*node.inputs) if node.name == "v6" else None

    entry = [_constant_folding.PartialEvaluator(None, None, by_name)]
    monkeypatch.setitem(_constant_folding.registry.op_evaluators, ("", "Neg"), entry)
    build = chain(lambda builder, x: builder.add("Sin", builder.add("Neg", x)))
    found = kit.same_as_stock(applying(fold, build), "repeated_folds")
    assert found.result["operators"][::2] == ["Neg", "Abs", "Neg"]
    assert found.left == {"the operator has a custom evaluator": 3}


def test_a_custom_should_fold_is_asked_about_each_node():
    def change(model):
        answers = iter([True, False] * 20)
        fold(model, should_fold=lambda node: next(answers))

    step = applying(change, chain(Builder.step_folded))
    expected = step()
    with served_by("repeated_folds", calls=0, fallbacks=1), kit.export_scope():
        assert step() == expected


@pytest.mark.parametrize("step", ["step_optional_outputs", "step_clips"])
def test_unused_nodes_inputs_and_outputs_go(step):
    build = chain(getattr(Builder, step))
    found = kit.same_as_stock(
        applying(onnxscript.optimizer.remove_unused_nodes, build), "unused_nodes"
    )
    assert found.result != kit.described(build())


@pytest.mark.parametrize("target", [18, 20, 23])
def test_conversion_to_another_opset(target):
    def step(builder, x):
        sampled = builder.add("GridSample", x, x, mode="bilinear")
        return builder.step_branch(builder.add("Add", sampled, builder.add("DFT", x, axis=0)))

    def convert(model):
        onnxscript.version_converter.convert_version(model, target)

    hooks = ["opset_conversion"] if target > 18 else ["unused_nodes"]
    found = kit.same_as_stock(applying(convert, chain(step)), *hooks).result
    assert (b"bilinear" in found["bytes"]) == (target == 18)


def test_a_later_call_of_optimize_is_served():
    model = Computed(lambda _, x: x[1:].sin()[1:].sin() + x[1:].cos()[1:])
    program = kit.prepared(model, (torch.ones(4),))

    def step():
        exported = torch.onnx.ONNXProgram(kit.translated(program), program)
        exported.optimize()
        return kit.described(exported.model)

    expected = step()
    with served_by("program_scope", "repeated_folds"):
        assert step() == expected
