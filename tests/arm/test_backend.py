"""Whole models through ExecuTorch: stock's bytes, and what real consumers make of them."""

import copy
import hashlib
import sys
import types
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
import tosa_reference_model
from executorch.backends.arm import process_node as stock
from executorch.backends.arm._passes import fuse_equal_placeholders_pass
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import (
    EthosUQuantizer,
    TOSAQuantizer,
    get_symmetric_quantization_config,
)
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.tosa.specification import TosaSpecification
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import lowerkit
from lowerkit import _C
from lowerkit._weights import duplicates
from lowerkit.arm import _folding
from support import python, served_by
from support.hosts import has
from support.onnx_files import Computed
from support.tosa_graphs import Program, lowered


def network(dtype=torch.float32):
    model = nn.Sequential(
        nn.Conv2d(8, 24, 3),
        nn.ReLU(),
        nn.Conv2d(24, 24, 3, groups=24),
        nn.Flatten(),
        nn.Linear(96, 32),
    )
    return model.to(dtype).eval(), (torch.randn(1, 8, 6, 6).to(dtype),)


def quantized(quantizer):
    model, inputs = network()
    quantizer.set_global(get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared), inputs


@pytest.fixture
def lowered_like_stock(monkeypatch):
    def lower(model, inputs, partitioner, *more_hooks):
        before = copy.deepcopy(model.state_dict())
        expected = lowered(torch.export.export(model, inputs), partitioner)
        splices, splice = [], _C.tosa_splice
        monkeypatch.setattr(_C, "tosa_splice", lambda *a: splices.append(a[2]) or splice(*a))
        with served_by("arm_nodes", "executorch_scope", *more_hooks):
            blobs, pte = lowered(torch.export.export(model, inputs), partitioner)
        assert (blobs, pte) == expected
        assert len(splices) == len(blobs)
        assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
        return blobs

    return lower


def reference(blob, *arrays):
    outputs, status = tosa_reference_model.run(
        blob, list(arrays), initialize_variable_tensor_from_numpy=True
    )
    assert status == tosa_reference_model.GraphStatus.TOSA_VALID
    return outputs[0]


def assert_agrees(actual, model, inputs, tolerance=1e-5):
    expected = model(*inputs).detach().float().numpy()
    np.testing.assert_allclose(actual.astype(np.float32), expected, atol=tolerance)


def test_float32(lowered_like_stock, monkeypatch):
    folds, to_numpy = [], _folding.to_numpy
    monkeypatch.setattr(_folding, "to_numpy", lambda a: folds.append(a.shape) or to_numpy(a))
    body, inputs = network()
    model = Computed(lambda m, x: m.body(x) + m.w.permute(1, 0), body=body, w=torch.randn(32, 40))
    hooks = ["arm_constant_folding"] + ["arm_conv_folding"] * has("executorch>=1.3")
    [blob] = lowered_like_stock(model, inputs, "TOSA-1.0+FP", *hooks)
    assert (24, 3, 3, 8) in folds or not has("executorch>=1.3")  # 1.2 permutes as it serializes
    assert (40, 32) in folds
    assert_agrees(reference(blob, inputs[0].numpy()), model, inputs)


def test_rounding_takes_a_tie_to_the_even_number():
    x = torch.tensor([-2.5, -1.5, -0.5, -0.3, -0.7, 0.5, 1.5, 2.5, 0.49999997, 8388609.0, -0.25])
    model = Computed(lambda _, x: x.round() + 1)
    with lowerkit.patched("arm"):
        [blob], _ = lowered(torch.export.export(model, (x,)), "TOSA-1.0+FP")
        assert lowerkit.status()["arm"].fixes or has("executorch>=1.6")
    assert_agrees(reference(blob, x.numpy()), model, (x,))


def test_bfloat16(lowered_like_stock):
    model, inputs = network(torch.bfloat16)
    [blob] = lowered_like_stock(model, inputs, "TOSA-1.1+FP+bf16")
    result = reference(blob, inputs[0].view(torch.uint16).numpy())
    assert_agrees(result.view(ml_dtypes.bfloat16), model, inputs, 0.02)


def test_int8(lowered_like_stock):
    model, inputs = quantized(TOSAQuantizer(TosaSpecification.create_from_string("TOSA-1.0+INT")))
    [blob] = lowered_like_stock(model, inputs, "TOSA-1.0+INT")
    steps = [node for node in model.graph.nodes if "quantize_per_tensor" in str(node.target)]
    codes = steps[0].target(inputs[0], *steps[0].args[1:])
    result = torch.from_numpy(reference(blob, codes.numpy()))
    scale = steps[-1].args[1]
    assert_agrees(steps[-1].target(result, *steps[-1].args[1:]).numpy(), model, inputs, 2.1 * scale)


def test_int8_through_vela(lowered_like_stock):
    target = EthosUCompileSpec("ethos-u55-128")
    [blob] = lowered_like_stock(*quantized(EthosUQuantizer(target)), EthosUPartitioner(target))
    assert blob.startswith(b"vela_bin_stream")


@pytest.mark.sweep
def test_a_branch_and_a_loop(lowered_like_stock):
    def forward(m, x, limit):
        x = torch.cond(x.sum() > 0, lambda x: x * m.a, lambda x: x + m.b, (x,))
        return torch.while_loop(lambda x: x.sum() < limit, lambda x: (x + m.c,), (x,))[0]

    model = Computed(forward, a=torch.randn(400), b=torch.randn(400), c=torch.rand(400))
    inputs = torch.ones(400), torch.tensor(900.0)
    [blob] = lowered_like_stock(model, inputs, "TOSA-1.0+FP+cf")
    for x in (inputs[0], -inputs[0]):
        assert_agrees(reference(blob, x.numpy(), inputs[1].numpy()), model, (x, inputs[1]))


def test_several_partitions_and_equal_weights(lowered_like_stock, monkeypatch):
    def forward(m, x):
        return torch.special.ndtri((x * m.a + m.twin - m.near).sigmoid()) * m.b

    weight = torch.randn(400)
    near = weight.index_add(0, torch.tensor(399), torch.ones(1))
    model = Computed(forward, a=weight, twin=weight.clone(), near=near, b=torch.randn(400))
    blobs = lowered_like_stock(model, (torch.ones(400),), "TOSA-1.0+FP")
    assert [blob.count(weight[:399].numpy().tobytes()) for blob in blobs] == [2, 0]
    hashing = mock.Mock(wraps=hashlib)
    monkeypatch.setattr(fuse_equal_placeholders_pass, "hashlib", hashing)
    with served_by("arm_equal_weights"):
        assert lowered(torch.export.export(model, (torch.ones(400),)), "TOSA-1.0+FP")[0] == blobs
    hashed = {call.args[0] for call in hashing.sha1.call_args_list}
    assert hashed == (set() if has("executorch>=1.4") else {weight.numpy().tobytes()})


def test_a_buffer_that_the_model_writes_to(lowered_like_stock):
    """From executorch 1.6 it is a TOSA variable, and before that an input of the partition."""

    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.randn(400))
            self.register_buffer("step", torch.randn(400))

        def forward(self, x):
            self.total.add_(x * self.step)
            return self.total * x

    model, partitioner = Accumulator(), TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))
    partitioner.delegate_mutable_buffers = True
    [blob] = lowered_like_stock(model, (torch.ones(400),), partitioner)
    assert (model.total.numpy().tobytes() in blob) == has("executorch>=1.6")


def test_a_step_that_a_newer_release_adds_is_left_to_stock(monkeypatch):
    added = types.FunctionType(assert_agrees.__code__, vars(stock))
    monkeypatch.setattr(stock, "process_tokens", added, raising=False)
    before = stock.process_placeholder, stock.ts.TosaSerializer
    with pytest.warns(RuntimeWarning, match="functions that we do not know: process_tokens"):
        lowerkit.patch("arm")
    assert (stock.process_placeholder, stock.ts.TosaSerializer) == before


def test_labels_follow_the_bits():
    base = np.zeros((3, 70_000), np.float32)
    arrays = [base, np.asfortranarray(base), base.view(np.int32), base.reshape(70_000, 3)]
    for index, value in [(-1, 1), (-1, 1), (-2, 1), (0, -0.0), (5, np.nan), (5, np.nan)]:
        arrays.append(base.copy())
        arrays[-1].flat[index] = value
    labels = list(map(duplicates.Labels().of, [*arrays, base[0, 0, ...], base[:0]]))
    assert [labels.index(label) for label in labels] == [0, 0, 2, 3, 4, 4, 6, 7, 8, 8, 10, 11]


def test_the_reference_model_reads_outside_buffers():
    program, weight = Program(), torch.randn(1000)
    program.add(weight)
    with served_by("arm_nodes"):
        graph = program.added_to(stock.ts.TosaSerializer("", fb_size_cap=100), stock)
    graph.addOutputTensor(graph.currRegion.currBasicBlock.tensors["w0"])
    assert reference(graph.serialize()).tolist() == weight.tolist()


def test_the_target_reaches_modules_that_imported_by_name(monkeypatch):
    early, late = (type(sys)(name) for name in ("early", "late"))
    for module in (early, late):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    original = early.renamed = stock.process_placeholder
    with lowerkit.patched("arm"):
        late.process_placeholder = stock.process_placeholder
        assert early.renamed is late.process_placeholder is not original
    assert early.renamed is late.process_placeholder is original


@pytest.mark.sweep
def test_the_example(tmp_path):
    # Our module comes first, so that its own import of the host sets off the hook.
    code = """if True:
        import lowerkit, runpy, sys
        lowerkit.patch("arm")
        import lowerkit.arm.process_node
        runpy.run_path(sys.argv.pop(1))
    """
    result = python("-c", code, Path(__file__).parents[2] / "examples" / "export_tosa.py", tmp_path)
    assert result.stdout.endswith("agrees with PyTorch. lowerkit is active.\n"), result.stderr
    assert (tmp_path / "model.tosa").read_bytes() in (tmp_path / "model.pte").read_bytes()


def test_a_function_that_the_program_replaces_is_called(monkeypatch):
    program, seen = torch.export.export(Computed(lambda _, x: x + x), (torch.ones(2),)), []
    [node] = program.graph.find_nodes(op="placeholder")
    with lowerkit.patched("arm"), monkeypatch.context() as context:
        context.setattr(stock, "process_inputs", lambda node, *_: seen.append(node))
        stock.process_placeholder(node, None, program, None, None)
    assert seen == [node]
