"""Weights that a batch norm is folded into have stock's bits, and are not held in memory."""

import copy
import gc
import io
import os
import pickle
import tracemalloc

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import pytest
import torch
from torch import nn
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.torchscript_exporter import utils

import lowerkit
from lowerkit._hooks.contract import export_scope
from onnx_export.kit import described, needs_new_hosts
from support import file_size_limit, jit, listing, served_by
from support.hosts import needs
from support.onnx_files import traced_bytes

SCRATCH = "weights that torch cannot share went to a scratch file"
ODD_VALUES = [float("nan"), -float("nan"), float("inf"), 0.0, -0.0, 1e-40, 6e-8, 6e4, 3e38]


def norm(channels=130):
    layer = nn.BatchNorm2d(channels)
    for values in layer.weight, layer.bias, layer.running_mean:
        nn.init.normal_(values)
    nn.init.uniform_(layer.running_var, 0.1, 3)
    return layer


def block(**options):
    """Its weights take two runs of rows."""
    return nn.Sequential(nn.Conv2d(130, 130, 3, padding=1, **options), norm()).eval()


def image(dtype=torch.float32, side=4):
    return (torch.randn(1, 130, side, side, dtype=dtype),)


def with_odd_values(dtype):
    model = block()
    with torch.no_grad():
        model[0].weight[:9, :9, 0, 0] = torch.tensor(ODD_VALUES)
        model[0].weight[-1, -1] = torch.tensor(ODD_VALUES).view(3, 3)
        model[1].weight[:9] = torch.tensor(ODD_VALUES)
    return model.to(dtype), image(dtype)


def mixed_types():
    model = block()
    model[0].bfloat16()
    return model, image(torch.bfloat16)


def zeroed():
    model = nn.Sequential(block(), block())
    for each in model:
        nn.init.zeros_(each[1].weight)
    return model.eval(), image()


def equal_to_a_plain_weight():
    model = block()
    model[1] = nn.BatchNorm2d(130, eps=2**-30)
    return model.append(copy.deepcopy(model[0])).eval(), image()


def one_weight_in_three_layers():
    model = block()
    return model.extend([model[0], norm(), model[0]]).eval(), image()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = block(), block(bias=False)

    def forward(self, x):
        return self.left(x) if bool(x.sum() > 0) else self.right(x)


TRACED = {
    "plain": lambda: (nn.Sequential(block(), block(bias=False)).eval(), image()),
    "channels last": lambda: (block().to(memory_format=torch.channels_last), image()),
    "float16": lambda: (block().half(), image(torch.float16)),
    "bfloat16": lambda: (block().bfloat16(), image(torch.bfloat16)),
    "odd float32": lambda: with_odd_values(torch.float32),
    "odd float64": lambda: with_odd_values(torch.float64),
    "odd float16": lambda: with_odd_values(torch.float16),
    "odd bfloat16": lambda: with_odd_values(torch.bfloat16),
    "mixed types": mixed_types,
    "called twice": lambda: (nn.Sequential(*[block()] * 2).eval(), image()),
    "zeroed": zeroed,
    "equal to a plain weight": equal_to_a_plain_weight,
    "one weight in three layers": one_weight_in_three_layers,
    "two norms in a row": lambda: (nn.Sequential(*block(), norm(), block()).eval(), image()),
}


@pytest.mark.parametrize("name", TRACED)
def test_torchscript_writes_stocks_bytes(name):
    model, inputs = TRACED[name]()
    expected = traced_bytes(model, inputs)
    with served_by("torchscript_batch_norms"):
        assert traced_bytes(model, inputs) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"export_params": False},
        {"keep_initializers_as_inputs": True},
        {"export_modules_as_functions": {nn.Sequential}, "opset_version": 17},
        {"opset_version": 9},
    ],
    ids=str,
)
def test_torchscript_options(options):
    model, inputs = block(), image()  # of two like modules, stock makes either one the function
    expected = traced_bytes(copy.deepcopy(model), inputs, **options)
    with served_by("torchscript_batch_norms"):
        assert traced_bytes(model, inputs, **options) == expected


@pytest.mark.parametrize("skipped", ["torchscript_equal_weights", "torchscript_inference"])
def test_torchscript_needs_no_other_hook(skipped, monkeypatch):
    model, inputs = nn.Sequential(block(), block(), *[block()] * 2).eval(), image()
    expected = traced_bytes(model, inputs)
    monkeypatch.setenv("LOWERKIT_SKIP", skipped)
    with lowerkit.patched("onnx"):
        assert traced_bytes(model, inputs) == expected
        hooks = lowerkit.status()["onnx"].hooks
        assert hooks[skipped].state != "active"
        assert hooks["torchscript_batch_norms"].calls


def test_torchscript_never_gives_stock_the_real_weights(monkeypatch):
    stock, sizes = torch._C._jit_pass_onnx_eval_peephole, []

    def fold(graph, params):
        result = stock(graph, params)
        sizes.extend(weight.numel() for weight in result.values())
        return result

    monkeypatch.setattr(torch._C, "_jit_pass_onnx_eval_peephole", fold)
    with served_by("torchscript_batch_norms"):
        traced_bytes(*TRACED["plain"]())
    assert max(sizes) == 130


@pytest.mark.parametrize(
    ("owner", "step"), [(utils, "_model_to_graph"), (torch._C, "_jit_pass_onnx_constant_fold")]
)
def test_a_library_that_reads_the_graphs_weights_gets_real_ones(owner, step, monkeypatch):
    model, inputs, seen = block(), image(), []

    def export():
        def watched(*args, **kwargs):
            result = stock(*args, **kwargs)
            seen.append(result[1] if type(result) is tuple else result)
            return result

        stock = getattr(owner, step)
        with monkeypatch.context() as context:
            context.setattr(owner, step, watched)
            traced_bytes(model, inputs)

    export()
    with served_by("torchscript_export"):
        export()
    torch.testing.assert_close(*seen, rtol=0, atol=0)


@needs("torch>=2.13", "the hook stays off with older releases")
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"groups": 2, "dilation": 2}], ids=str)
def test_a_backward_after_the_trace_has_stocks_gradients(options):
    model, inputs, results = block(**options).append(nn.ReLU()), image(side=32), []
    model[1].register_forward_hook(lambda _, __, result: results.append(result))
    expected = traced_bytes(model, inputs)
    with served_by("torchscript_activations"):
        assert traced_bytes(model, inputs) == expected
    assert [bool(each.grad_fn._raw_saved_input.unpack_hook) for each in results] == [False, True]
    gradients = [torch.autograd.grad(each.square().sum(), model.parameters()) for each in results]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@needs("torch>=2.13", "the hook stays off with older releases")
def test_an_output_that_cannot_be_computed_again_is_kept():
    frozen_bias, written = block(), block()
    frozen_bias[0].bias.requires_grad_(False)
    written[0].register_forward_hook(lambda _, __, result: [result.detach().add_(1), result][1])
    for model in frozen_bias, written:
        results = []
        model.append(nn.ReLU())
        model[1].register_forward_hook(lambda _, __, result, kept=results: kept.append(result))
        with served_by("torchscript_export"):
            traced_bytes(model, image(side=32))
        assert results[0].grad_fn._raw_saved_input.unpack_hook is None


def layer_and_norm(operator, shape, channels, dtype=torch.float32, weights=None, **attributes):
    """Builds the same model each time, without the cost of an export."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape), *(torch.rand(channels) + 0.5 for _ in range(4))]
    tensors = [_core.TorchTensor(tensor.to(dtype)) for tensor in tensors]
    if weights is not None:
        tensors[0] = weights(tensors[0].raw)
    values = [
        ir.Value(name=f"w{i}", shape=t.shape, type=ir.TensorType(t.dtype), const_value=t)
        for i, t in enumerate(tensors)
    ]
    x = ir.Value(name="x", type=ir.TensorType(tensors[0].dtype))
    nodes = [ir.node(operator, [x, values[0]], attributes)]
    nodes.append(ir.node("BatchNormalization", [*nodes[0].outputs, *values[1:]]))
    graph = ir.Graph(
        [x], nodes[1].outputs, nodes=nodes, initializers=values, opset_imports={"": 20}, name="g"
    )
    return ir.Model(graph, ir_version=10)


def conv(**options):
    return layer_and_norm("Conv", (130, 130, 3, 3), 130, **options)


def optimized(model):
    with export_scope():
        onnxscript.optimizer.optimize_ir(model)
    assert [node.op_type for node in model.graph] != ["Conv", "BatchNormalization"]
    return model


def counts():
    hook = lowerkit.status()["onnx"].hooks["batch_norm_weights"]
    return np.array([hook.calls, hook.fallback_reasons.get(SCRATCH, 0)])


def channels_last(weights):
    return _core.TorchTensor(weights.contiguous(memory_format=torch.channels_last))


# Each model, and whether its weights can be read later.
LAYERS = {
    "conv": (conv, True),
    "float16": (lambda: conv(dtype=torch.float16), True),
    "bfloat16": (lambda: conv(dtype=torch.bfloat16), True),
    "float64": (lambda: conv(dtype=torch.float64), True),
    "mixed types": (lambda: conv(weights=lambda w: _core.TorchTensor(w.half())), True),
    "channels last": (lambda: conv(weights=channels_last), True),
    "gemm": (lambda: layer_and_norm("Gemm", (300, 500), 500), True),
    "transposed gemm": (lambda: layer_and_norm("Gemm", (300, 500), 300, transB=1), True),
    "transposed": (lambda: layer_and_norm("ConvTranspose", (150, 120, 3, 3), 120), False),
    "groups": (lambda: layer_and_norm("ConvTranspose", (150, 120, 3, 3), 360, group=3), False),
    "array": (lambda: conv(weights=lambda w: ir.Tensor(w.numpy())), False),
    "lazy sign": (lambda: conv(weights=lambda w: _core.TorchTensor(w._neg_view())), False),
}


def with_new_hosts(test):
    for mark in needs_new_hosts:
        test = mark(test)
    return test


@with_new_hosts
@pytest.mark.parametrize("name", LAYERS)
def test_the_optimizer_gives_stocks_model(name):
    build, is_shared = LAYERS[name]
    expected = described(optimized(build()))
    with lowerkit.patched("onnx"):
        before = counts()
        model = optimized(build())
        assert [*counts() - before] == [is_shared, not is_shared]
    gc.collect()
    assert described(model) == expected


@with_new_hosts
def test_a_full_disk_leaves_the_weights_in_memory():
    build = LAYERS["array"][0]
    expected = described(optimized(build()))
    with lowerkit.patched("onnx"), file_size_limit(1000):
        model = optimized(build())
        reasons = lowerkit.status()["onnx"].hooks["batch_norm_weights"].fallback_reasons
    assert reasons["there was no room for a scratch file"]
    assert described(model) == expected


@with_new_hosts
@pytest.mark.parametrize("name", ["conv", "array"])
def test_the_result_serves_as_any_tensor(name):
    expected = optimized(LAYERS[name][0]()).graph.initializers["w0"].const_value
    with lowerkit.patched("onnx"):
        tensor = optimized(LAYERS[name][0]()).graph.initializers["w0"].const_value
    tensor.tofile(file := io.BytesIO())
    assert file.getvalue() == tensor.tobytes() == expected.tobytes()
    tensor.name, tensor.metadata_props["key"] = "name", "value"
    for twin in pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor):
        assert ir.to_proto(twin) == ir.to_proto(tensor)
    assert np.array_equal(np.from_dlpack(tensor), expected.numpy())
    tensor.numpy()[0] = expected.numpy()[0] = 7
    assert tensor.tobytes() == expected.tobytes()


@with_new_hosts
@pytest.mark.parametrize("weights", [_core.TorchTensor, lambda w: ir.Tensor(w.numpy())])
def test_no_copy_is_held_and_no_file_stays_open(weights):
    model = layer_and_norm("Conv", (512, 512, 3, 3), 512, weights=weights)
    with lowerkit.patched("onnx"):
        optimized(conv())  # imports all that it needs
        gc.collect()
        files = len(os.listdir("/proc/self/fd"))
        tracemalloc.start()
        try:
            program = torch.onnx.ONNXProgram(optimized(model), None)
            program.save(os.devnull)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 512 * 512 * 9 * 4 / 4
    del model, program
    optimized(conv())  # stock's rules hold on to their last match
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == files


@with_new_hosts
def test_a_weight_that_changes_after_the_export_is_saved_as_it_was(tmp_path):
    def export_change_and_save(folder):
        torch.manual_seed(0)
        model = nn.Sequential(*(block() for _ in range(7))).eval()
        weights = [each[0].weight for each in model]
        array, alias = weights[0].detach().numpy(), torch.from_dlpack(weights[1].detach())
        program = torch.onnx.export(model, image(), verbose=False)
        array[...] = 1
        alias.fill_(1)
        weights[2].data.mul_(2)
        weights[3].detach().numpy()[...] = 3
        weights[4].untyped_storage().fill_(0)
        model[5].load_state_dict(block().state_dict())
        model[6].half()
        folder.mkdir()
        program.save(folder / "one.onnx")
        program.save(folder / "two.onnx", external_data=True)
        return listing(folder), [weight.detach().numpy().tobytes() for weight in weights]

    found = []
    for targets in ([], ["onnx"]):  # from one line, since a node names the lines that made it
        with lowerkit.patched(*targets) if targets else export_scope():
            before = counts()
            found.append(export_change_and_save(tmp_path / str(len(found))))
            assert [*counts() - before] == ([5, 2] if targets else [0, 0])
    assert found[0] == found[1]


@with_new_hosts
def test_a_write_through_dlpack_to_a_frozen_weight_does_not_reach_the_model():
    weight = nn.Parameter(torch.ones(130, 130, 3, 3), requires_grad=False)
    alias = torch.from_dlpack(weight)  # which holds the weight, and not another view of its memory
    expected = described(optimized(conv(weights=lambda _: _core.TorchTensor(weight))))
    with lowerkit.patched("onnx"):
        before = counts()
        model = optimized(conv(weights=lambda _: _core.TorchTensor(weight)))
        assert [*counts() - before] == [0, 1]
    alias.zero_()
    assert described(model) == expected


@with_new_hosts
def test_a_model_trains_on_after_its_weights_were_shared():
    models = [block()]
    models.append(copy.deepcopy(models[0]))
    with served_by("batch_norm_weights"):
        exported = optimized(conv(weights=lambda _: _core.TorchTensor(models[1][0].weight)))
    before, inputs = ir.to_proto(exported), image()
    for model in models:
        model.train()(*inputs).square().sum().backward()
        torch.optim.Adam(model.parameters(), fused=True).step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert ir.to_proto(exported) == before


def test_scripted_branches():
    def export():
        torch.manual_seed(0)
        return traced_bytes(jit.script(Branches().eval()), image())

    export()  # the first compilation of a class gives it other names than later ones do
    expected = export()
    with served_by("torchscript_batch_norms"):
        assert export() == expected
