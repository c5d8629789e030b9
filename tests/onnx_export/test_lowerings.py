"""The default exporter does less work, and finds the same lowerings and rewrites."""

import copy
import gc
import re

import onnxscript
import pytest
import torch
from onnxscript.function_libs.torch_lib import registration
from onnxscript.rewriter import _matcher
from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

import lowerkit
from support import served_by
from support.bodies import CHANGED_IN_OPSET_20
from support.onnx_files import Computed, assert_computes
from support.programs import needs_replay

op = onnxscript.opset18


def operators(function, **options):
    model = Computed(lambda _, x: function(x))
    program = torch.onnx.export(model, (torch.ones(2, 4),), verbose=False, **options)
    return [node.op_type for node in program.model.graph]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or original(*a, **k))
    return calls


def described(table):
    def signature(meta):
        found = meta.signature
        return found and (found.domain, found.name, [(p.name, p.required) for p in found.params])

    return {
        name: [(m.onnx_function, m.fx_target, m.is_complex, signature(m)) for m in metas]
        for name, metas in table.functions.items()
    }


@pytest.mark.parametrize("opset", [18, 23])
def test_the_table_is_stocks_and_no_source_is_parsed(opset, monkeypatch):
    expected = described(ONNXRegistry.from_torchlib(opset))
    parses = count_calls(monkeypatch, onnxscript._internal.ast_utils, "get_src_and_ast")
    with lowerkit.patched("onnx"):
        table = ONNXRegistry.from_torchlib(opset)
        assert parses == []
        assert described(table) == described(copy.copy(table)) == expected
        function = table.get_decomps(torch.ops.aten.add.Tensor)[0].onnx_function
        assert function.function_ir.domain == function.opset.domain
        assert len(parses) == 1


def test_a_custom_table_and_an_opset_hold_for_one_export():
    def sign(self, approximate: str = "none"):  # torch 2.9 matches the schema by name and type
        return op.Sign(self)

    gelu, custom = torch.nn.functional.gelu, {torch.ops.aten.gelu.default: sign}
    with served_by("lowering_table", calls=4):
        assert operators(gelu, opset_version=20) == ["Gelu"]
        assert operators(gelu, opset_version=20, custom_translation_table=custom) == ["Sign"]
        assert "Erf" in operators(gelu, opset_version=18)
        assert operators(gelu, opset_version=20) == ["Gelu"]


def test_an_operator_registered_later_takes_effect():
    with served_by("lowering_table"), torch.library._scoped_library("later", "DEF") as library:
        operators(torch.relu)
        library.define("twist(Tensor x) -> Tensor")
        library.impl("twist", torch.cos, "CompositeImplicitAutograd")
        assert operators(torch.ops.later.twist) == ["Cos"]

        @registration.torch_op("later::twist", trace_only=True)
        def twist(x):
            return op.Sin(x)

        try:
            assert operators(torch.ops.later.twist) == ["Sin"]
        finally:
            del registration.default_registry._registry["later::twist"]
        assert operators(torch.ops.later.twist) == ["Cos"]


@pytest.mark.parametrize("operator", CHANGED_IN_OPSET_20)
def test_a_branch_is_converted_to_the_opset_of_the_model(operator, tmp_path):
    model = Computed(lambda _, x: torch.cond(x[0] > 0, operator, torch.sin, (x,)))
    inputs = (torch.tensor([0.5, -1.0]),)
    with served_by("body_versions"):
        torch.onnx.export(model, inputs, tmp_path / "model.onnx", opset_version=20, verbose=False)
    assert_computes(tmp_path / "model.onnx", model, inputs)


def test_other_branches_stay_as_stock_has_them():
    model = Computed(lambda _, x: torch.cond(x[0] > 0, torch.nn.functional.gelu, torch.sin, (x,)))

    def export():
        torch._dynamo.reset()
        program = torch.onnx.export(model, (torch.ones(2),), verbose=False)
        # The call stacks name torch's generated files, which it numbers through the process.
        return re.sub(r"key>\.\d+", "", str(program.model_proto))

    stock = export()
    with served_by("body_versions"):
        assert export() == stock


def test_the_optimizer_makes_the_same_rewrites_in_far_fewer_tries(monkeypatch):
    def forward(m, x):
        x = m.norm(m.conv(torch.nn.functional.pad(x, (1, 1, 1, 1)))).relu().clamp(0, 6)
        x = x.permute(0, 2, 3, 1).transpose(1, 2).reshape(2, -1).reshape(-1, 8) * 1 + 0
        return x[:, :4] + x[:, 4:]

    model = Computed(forward, conv=torch.nn.Conv2d(3, 8, 3), norm=torch.nn.BatchNorm2d(8))

    def export():
        program = torch.onnx.export(model, (torch.ones(2, 3, 4, 4),), verbose=False)
        return program.model_proto.SerializeToString()

    tries = count_calls(monkeypatch, _matcher.SimplePatternMatcher, "_init_match")
    expected, stock_tries = export(), len(tries)
    assert b"pkg.onnxscript.rewriter.rule_name" in expected
    tries.clear()
    with served_by("rule_filter"):
        assert export() == expected
    assert 0 < len(tries) < stock_tries / 5


@needs_replay
def test_the_recorded_call_stacks_are_stocks_and_torch_resolves_fewer(monkeypatch):
    def twice(x):
        return x.sin().cos()

    inner = Computed(lambda _, x: twice(x) + twice(x.exp()))
    model = Computed(lambda m, x: m.inner(x) * m.inner(x + 1), inner=inner)

    def stacks():
        program = torch.onnx.export(model, (torch.ones(2),), verbose=False)
        return [node.metadata_props["pkg.torch.onnx.stack_trace"] for node in program.model.graph]

    resolved = count_calls(monkeypatch, torch._C._profiler, "symbolize_tracebacks")
    expected, by_stock = stacks(), len(resolved)
    assert all("forward" in stack for stack in expected)
    resolved.clear()
    with served_by("onnx_export", "call_stacks"):
        assert stacks() == expected
        assert len(resolved) <= by_stock - len(expected)
        here = torch.fx.proxy.CapturedTraceback.extract().summary()[-1]
    assert here.filename == __file__


def test_full_collections_wait_only_while_an_export_runs():
    before, seen = gc.get_threshold(), []

    def fail(x):
        seen.append(gc.get_threshold())
        raise ZeroDivisionError

    with lowerkit.patched("onnx"), pytest.raises(torch.onnx.OnnxExporterError):
        operators(fail)
    assert seen[0][:2] == before[:2]
    assert seen[0][2] > 1_000_000
    assert gc.get_threshold() == before


def test_composite_operators_are_looked_up_once_for_all_namespaces(monkeypatch):
    look_ups = count_calls(monkeypatch, utils, "_materialize_cpp_cia_ops")
    expected, by_stock = utils._collect_all_valid_cia_ops(), len(look_ups)
    look_ups.clear()
    with served_by("operator_scan"):
        assert utils._collect_all_valid_cia_ops() == expected
    assert len(look_ups) == 1 < by_stock
