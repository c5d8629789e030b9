"""Exported models compute what eager PyTorch does, and keep stock's bytes where those are right."""

import itertools
import re

import onnxruntime
import pytest
import torch

import lowerkit
from lowerkit.onnx import symbolic_opset13
from opset13 import examples, families, oracle
from support import jit, served_by
from support.onnx_files import Computed, assert_computes, traced_bytes
from support.programs import IS_SWEEP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# These keep graphs of stock's whose values are right, but whose outputs declare wrong sizes.
DECLARED_AS_IN_STOCK = {"tensor_split", "chain"}


def ours(case, **options):
    is_vector_norm = re.search(r"torch\.(norm|linalg\.vector_norm)\(", case.code)
    with served_by("opset13_vector_norm" if is_vector_norm else "opset13_rules"):
        return oracle.export(case, **options)


def stock_if_right(case):
    try:
        model = oracle.export(case)
        oracle.assert_right(case, model)
    except Exception:
        return None
    return model


@pytest.mark.parametrize("case", examples.KEPT, ids=str)
def test_a_right_graph_keeps_its_bytes(case):
    model = ours(case)
    oracle.assert_right(case, model)
    assert model == oracle.export(case)


@pytest.mark.parametrize("case", examples.MENDED, ids=str)
def test_a_wrong_graph_is_mended(case):
    oracle.assert_right(case, ours(case))
    assert stock_if_right(case) is None


@pytest.mark.parametrize("case", examples.SIZED, ids=str)
def test_a_size_that_cannot_vary_is_known_to_later_operators(case):
    runner = oracle.load(ours(case))
    for sizes in (case.traced_sizes, dict.fromkeys(case.traced_sizes, 5)):
        [x] = case.arguments(sizes)
        oracle.assert_computes(runner, {"x": x}, oracle.Probed(oracle.function_of(case.code, 1))(x))


@pytest.mark.parametrize("case", examples.VARYING, ids=str)
def test_a_size_that_can_vary_is_not_frozen(case):
    oracle.assert_right(case, ours(case))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.float64])
@pytest.mark.parametrize("other", [lambda x: 0, lambda x: 0.5, lambda x: x * 2])
def test_where_in_a_function_that_was_traced_at_another_dtype(dtype, other):
    choose = jit.trace(lambda x: torch.where(x > 0, x, other(x)), torch.ones(3, dtype=dtype))
    model, x = Computed(lambda _, x: choose(x) + 1), torch.tensor([0.3, -1.7, 2.6])
    with served_by("opset13_rules"):
        runner = oracle.load(oracle.export_module(model, (x,), input_names=["x"]))
    oracle.assert_computes(runner, {"x": x}, model(x))


def test_a_custom_symbolic_may_give_unflatten_its_dim_as_a_vector():
    class Unflatten(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.unflatten(1, (2, 3))

        @staticmethod
        def symbolic(g, x):
            dim, sizes = (g.op("Constant", value_t=torch.tensor(each)) for each in ([1], [2, 3]))
            return symbolic_opset13.unflatten(g, x, dim, sizes)

    model, x = Computed(lambda _, x: Unflatten.apply(x) + 1), torch.randn(4, 6)
    runner = oracle.load(oracle.export_module(model, (x,), input_names=["x"]))
    oracle.assert_computes(runner, {"x": x}, model(x))


def test_a_tile_into_new_dims_loads_with_onnxruntimes_optimizations_on():
    model, inputs = Computed(lambda _, x: x.tile(2, 1, 3)), (torch.randn(2, 3),)
    with served_by("opset13_rules"):
        assert_computes(traced_bytes(model, inputs, opset_version=13), model, inputs)


@pytest.mark.parametrize("case", examples.EMPTY_TILES, ids=str)
def test_a_tile_of_an_empty_tensor_runs_with_onnxruntimes_optimizations_on(case):
    runner = onnxruntime.InferenceSession(ours(case))
    for feed, expected in itertools.islice(oracle.runs(case), 4):
        oracle.assert_computes(runner, feed, expected)


@pytest.mark.parametrize(
    "counts", [lambda c: c, lambda c: c.flip(0).int(), lambda c: c * 0, lambda _: torch.arange(3)]
)
def test_a_fixed_count_of_zero_survives_onnxruntimes_optimizations(counts):
    model = Computed(lambda self, x: x.repeat_interleave(counts(self.counts), 0))
    model.register_buffer("counts", torch.tensor([1, 0, 2]))
    inputs = (torch.randn(3, 2),)
    with served_by("opset13_rules"):
        assert_computes(traced_bytes(model, inputs, opset_version=13), model, inputs)


def test_an_empty_input_does_not_reach_the_division_in_shape_inference():
    oracle.assert_right(examples.FATAL_TO_STOCK, ours(examples.FATAL_TO_STOCK))


@pytest.mark.parametrize(("case", "message"), examples.REFUSED, ids=lambda value: str(value)[:50])
def test_a_refusal_names_the_operator_and_the_cause(case, message):
    with pytest.raises(torch.onnx.errors.SymbolicValueError, match=f"aten::{message}"):
        ours(case)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_sweep(family):
    for case in itertools.islice(families.cases(family), 45 if IS_SWEEP else 20):
        oracle.assert_right(case, ours(case), declared=family not in DECLARED_AS_IN_STOCK)


@pytest.mark.parametrize("family", ["total", "split", "unbind", "unsafe_chunk", "where"])
def test_sweep_of_bytes(family):
    cases = itertools.islice(families.cases(family, seed=1), 20)
    right = {case: model for case in cases if (model := stock_if_right(case))}
    assert len(right) > 5
    assert [str(case) for case, model in right.items() if ours(case) != model] == []


def test_more_pieces_than_outputs_is_an_error_and_not_a_wrong_cut():
    runner = oracle.load(ours(examples.traced("x.split(2)", ("5a",))))
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="Cannot split"):
        oracle.run(runner, {"x": torch.ones(9)})


def test_a_negative_dim_is_not_changed_for_the_other_users_of_its_constant():
    case = examples.scripted("x.repeat_interleave(2, -1), y.softmax(-1)", (2, 3), (2, 3, 4))
    oracle.assert_right(case, ours(case))


@pytest.mark.parametrize("folding", [True, False])
@pytest.mark.parametrize("targets", [("opset13",), ("opset13", "onnx")])
def test_attention_runs_at_any_batch_and_length(targets, folding):
    class Attend(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(8, 2)

        def forward(self, x):
            return self.attention(x, x, x)

    module, axes = Attend().eval().requires_grad_(False), {"x": {0: "length", 1: "batch"}}
    options = {"input_names": ["x"], "dynamic_axes": axes, "do_constant_folding": folding}
    with lowerkit.patched(*targets):
        runner = oracle.load(oracle.export_module(module, (torch.ones(5, 2, 8),), **options))
    for x in (torch.randn(5, 2, 8), torch.randn(9, 3, 8), torch.randn(1, 1, 8)):
        oracle.assert_computes(runner, {"x": x}, module(x), tolerance=1e-4)
