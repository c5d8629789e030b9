"""Whole networks through each backend: stock's programs and bytes, and eager's results."""

import pytest
import torch
from benchmarks import lowering, models, vision
from executorch import exir
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e

from support.lowerings import lowers_like_stock, method_of, steps_like_stock, whole, xnnpack
from support.programs import IS_SWEEP, Function

_TRUSTING = exir.EdgeCompileConfig(_check_ir_validity=False)


def convolutions():
    blocks = [vision.inverted_residual(8, 16, 8, 3, 1, nn.ReLU6) for _ in range(2)]
    head = nn.AdaptiveAvgPool2d((1, 1)), nn.Flatten(), nn.Linear(8, 4)
    body = nn.Sequential(vision.ConvNorm(3, 8, 3), *blocks, *head)
    return Function(lambda m, x: m.body(x), body=body).eval(), (torch.randn(1, 3, 8, 8),)


def test_convolutions_to_xnnpack():
    model, args = convolutions()
    outcome = lowers_like_stock(model, args)
    hooks = "replay torch_retrace graph_nodes delegate_results verified_calls debug_text"
    hooks += " xnnpack_patterns xnnpack_weights field_types kernel_tables wrapped_inputs lazy_code"
    assert [name for name in hooks.split() if not outcome.served[name]] == []
    assert outcome.served["retrace"] > 5 * outcome.left["retrace", "a result that is new"]
    torch.testing.assert_close(method_of(outcome.last)(*args), model(*args), atol=1e-5, rtol=1e-4)


def test_a_transformer_of_any_length_to_xnnpack():
    body, (tokens,) = models.encoder(1, 64, 100)
    model = Function(lambda m, x: m.body(x), body=body).eval()
    length = {1: torch.export.Dim("length", min=2, max=64)}
    outcome = lowers_like_stock(model, (tokens,), dynamic=((length,),))
    assert outcome.served["delegate_results"] > 2
    shorter = tokens[:, :5].contiguous()
    result = method_of(outcome.last)(shorter)
    torch.testing.assert_close(result, model(shorter), atol=1e-4, rtol=1e-4)


def test_each_decomposition_of_a_lowering_is_replayed():
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
    outcome = lowers_like_stock(Function(lambda m, x: m.body(x), body=layers), (torch.ones(2, 4),))
    assert outcome.served["replay"] >= 3 * 2 * 6  # three decompositions, of two passes each
    assert [why for hook, why in outcome.left if hook == "replay"] == ["the first of its kind"]


def quantized(model, args, options):
    """Yields each step of an int8 flow."""
    program = torch.export.export(model, args)
    observed = quantize_pt2e.prepare_pt2e(
        program.module(check_guards=False), options.pop("quantizer")
    )
    yield observed
    observed(*args)
    yield (converted := quantize_pt2e.convert_pt2e(observed))
    yield (program := torch.export.export(converted, args))
    partitioners = options.pop("partitioner")
    yield from whole(program, lambda: partitioners, **options)


def _ethos_u():
    from executorch.backends.arm import ethosu, quantizer

    spec = ethosu.EthosUCompileSpec("ethos-u55-128")
    config = quantizer.get_symmetric_quantization_config()
    return {
        "partitioner": [ethosu.EthosUPartitioner(spec)],
        "quantizer": quantizer.EthosUQuantizer(spec).set_global(config),
        "compile_config": _TRUSTING,
    }


QUANTIZED = {"XNNPACK int8": lowering.BACKENDS["XNNPACK int8"]}
if IS_SWEEP:  # tests/arm compares their bytes too
    QUANTIZED |= {"TOSA int8": lowering.BACKENDS["TOSA int8"], "Ethos-U": _ethos_u}


@pytest.mark.parametrize("backend", QUANTIZED)
def test_int8(backend):
    model, args = convolutions()
    outcome = steps_like_stock(lambda: quantized(model, args, QUANTIZED[backend]()))
    assert outcome.served["quantization_scope"] == 2
    assert ("replay", "a custom operator") not in outcome.left
    if backend == "XNNPACK int8":
        torch.testing.assert_close(method_of(outcome.last)(*args), model(*args), atol=0.05, rtol=0)


def test_tosa_float():
    def partitioner():
        return lowering.BACKENDS["TOSA float"]()["partitioner"]

    outcome = lowers_like_stock(*convolutions(), partitioner=partitioner, compile_config=_TRUSTING)
    assert outcome.served["capability_partitions"]


@pytest.mark.sweep
def test_vulkan():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    outcome = lowers_like_stock(*convolutions(), partitioner=lambda: [VulkanPartitioner()])
    assert b"VulkanBackend" in outcome.last.buffer


def test_the_separate_steps_and_portable_kernels():
    def lower(program):
        yield (edge := exir.to_edge(program))
        yield (edge := edge.to_backend(xnnpack(per_op_mode=True)[0]))
        yield edge.to_executorch()

    def compute(m, x):
        return (m.first(x).cumsum(0) + m.second(x).relu_()).flip(1).sigmoid()

    model, args = (
        Function(compute, first=nn.Linear(4, 4), second=nn.Linear(4, 4)),
        (torch.randn(3, 4),),
    )
    outcome = lowers_like_stock(model, args, lower)
    torch.testing.assert_close(method_of(outcome.last)(*args), model(*args))


def _attend(m, x, position):
    m.cache.index_copy_(0, position, m.key(x))
    return m.key(x) @ m.cache.T


def test_a_cache_that_the_model_writes_to():
    def make():
        torch.manual_seed(1)
        return Function(_attend, key=nn.Linear(4, 4), cache=torch.zeros(6, 4)).requires_grad_(False)

    def lower(program):
        passes = [InitializedMutableBufferPass(["cache"])]
        return whole(program, config=exir.ExecutorchBackendConfig(passes=passes))

    outcome = lowers_like_stock(make(), (torch.ones(1, 4), torch.tensor([0])), lower)
    run, eager = method_of(outcome.last), make()
    for step in range(3):
        args = torch.randn(1, 4), torch.tensor([step])
        torch.testing.assert_close(run(*args), eager(*args))


def test_control_flow_and_sizes_that_depend_on_data():
    def compute(m, x):
        y = torch.cond(
            x.sum() > 0, lambda x: x.sigmoid() + x, lambda x: x.cos() * x, (m.linear(x),)
        )
        count = (x > 0).sum().item()
        torch._check(count >= 0)
        torch._check(count <= 12)
        return y + torch.ones(count).sum()

    model, x = Function(compute, linear=nn.Linear(4, 4)), torch.rand(3, 4)
    run = method_of(lowers_like_stock(model.requires_grad_(False), (x,)).last)
    for given in x, x - 0.9:
        torch.testing.assert_close(run(given), model(given))


def test_several_methods_and_their_record(tmp_path):
    shared, x = nn.Linear(4, 4), torch.randn(2, 4)
    parts = {
        "encode": Function(lambda m, x: m.linear(x).tanh().cumsum(0), linear=shared),
        "decode": Function(lambda m, x: m.linear(x.cumsum(1)) * 2, linear=shared),
    }

    def steps():
        from executorch.devtools.etrecord import parse_etrecord

        exported = {name: torch.export.export(part, (x,)) for name, part in parts.items()}
        yield from whole(exported, constant_methods={"width": 4})
        *_, manager = whole(exported["encode"], generate_etrecord=True)
        manager.get_etrecord().save(tmp_path / "record")
        record = parse_etrecord(str(tmp_path / "record"))
        yield record.exported_program
        yield record.edge_dialect_program
        yield record._debug_handle_map, record._delegate_map

    steps_like_stock(steps)


@pytest.mark.sweep
def test_attention():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    model, x = Function(lambda m, x: m.layer(x), layer=layer), torch.randn(1, 5, 16)
    outcome = lowers_like_stock(model, (x,))
    torch.testing.assert_close(method_of(outcome.last)(x), model(x), atol=1e-4, rtol=1e-4)
