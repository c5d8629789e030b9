"""map exports to ONNX, checked in onnxruntime at other row counts than the exported one."""

import io
import runpy
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from functorch.experimental import control_flow
from torch.testing import assert_close

import lowerkit
from lowerkit.higher_order_ops.map import FixedRowCountWarning
from lowerkit.higher_order_ops.map import map as map_
from lowerkit.onnx.map_loop import TRANSLATIONS
from support import maps, served_by
from support.bodies import CHANGED_IN_OPSET_20, spectrum
from support.maps import ANY_COUNT, Model, loop, tensors

DYNAMIC = ({0: torch.export.Dim("rows")},) if maps.HAS_ANY_COUNT else None
EXAMPLE = torch.tensor([[1.0, -2.0], [-0.5, 0.3], [0.7, 0.9]])


def export(model, example=EXAMPLE, shapes=DYNAMIC, **options):
    program = torch.onnx.export(model, (example,), dynamic_shapes=shapes, verbose=False, **options)
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert [node.op_type for node in proto.graph.node].count("Loop") == 1
    return proto.SerializeToString()


def run(model, x):
    session = onnxruntime.InferenceSession(model)
    outputs = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return [torch.from_numpy(output) for output in outputs]


def assert_like_the_loop(model, scenario, counts=None):
    for count in counts or maps.counts(1, 7):
        x = torch.randn(count, 2)
        x[0, 0] = 1
        assert_close(run(model, x), tensors(Model(scenario, loop)(x)))


@pytest.mark.parametrize(
    "scenario", [maps.trees, maps.objects, maps.aliases, maps.nested, maps.filtered, maps.literals]
)
@ANY_COUNT
def test_stocks_map_with_the_target(scenario):
    with served_by("map_to_onnx"):
        model = export(Model(scenario, control_flow.map).eval())
    assert_like_the_loop(model, scenario)
    empty = [each[:0] for each in tensors(Model(scenario, loop)(EXAMPLE))]
    assert_close(run(model, torch.ones(0, 2))[0], empty[0])


def test_our_map_without_the_target():
    assert_like_the_loop(export(Model(maps.plain, map_).eval(), optimize=False), maps.plain)


@pytest.mark.parametrize("operator", CHANGED_IN_OPSET_20)
def test_a_body_is_converted_to_the_opset_of_the_model(operator):
    def body(row):
        return torch.cond(row[0] > 0, operator, torch.sin, (operator(row),))

    def scenario(run, model, x):
        return run(body, x)

    assert_like_the_loop(export(Model(scenario, map_).eval(), opset_version=20), scenario)


def test_with_the_target_so_is_a_body_at_any_depth():
    def scenario(run, model, x):
        def inner(row):
            return torch.cond(row[1] > 0, spectrum, torch.cos, (row,))

        return run(lambda row: torch.cond(row[0] > 0, inner, torch.sin, (row,)), x)

    with served_by("map_to_onnx", "body_versions"):
        assert_like_the_loop(export(Model(scenario, map_).eval(), opset_version=20), scenario)


def test_a_program_that_was_exported_earlier():
    program = torch.export.export(Model(maps.plain, map_), (EXAMPLE,), dynamic_shapes=DYNAMIC)
    model = export(program, shapes=None, custom_translation_table=TRANSLATIONS)
    assert_like_the_loop(model, maps.plain)


@ANY_COUNT
def test_rows_of_dynamic_width_with_every_target_on():
    def scenario(run, model, x):
        return run(lambda row: row * x.shape[0] + x.shape[1], x)

    with lowerkit.patched():
        model = export(Model(scenario, map_).eval(), shapes=({0: "rows", 1: "width"},))
    x = torch.randn(4, 5)
    assert_close(run(model, x), [x * 4 + 5])
    assert_close(run(model, x[:0]), [x[:0]])


@pytest.mark.parametrize("count", [3, 130])
def test_torchscript_unrolls_and_warns(count):
    def scenario(run, model, x):
        return run(lambda row: {"y": model.layer(row[0]), "z": row[1].sum()}, (x, x * 2))

    file, example = io.BytesIO(), torch.ones(count, 2)
    with (
        served_by("map_loop"),
        pytest.warns(FixedRowCountWarning, match=f"count is fixed at {count}"),
    ):
        torch.onnx.export(Model(scenario, control_flow.map), (example,), file, dynamo=False)
    assert_like_the_loop(file.getvalue(), scenario, [count])


@ANY_COUNT
@pytest.mark.sweep
def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(Path(__file__).parents[2] / "examples/map_to_onnx.py", run_name="__main__")
    assert "50 documents: onnxruntime agrees with eager" in capsys.readouterr().out
