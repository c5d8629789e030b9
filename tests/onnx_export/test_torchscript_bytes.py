"""The TorchScript exporter writes stock's bytes."""

import copy
import io

import onnx
import onnxscript
import pytest
import torch
from torch import nn

from lowerkit._weights import stream
from lowerkit.onnx._file.skeleton import Stubs
from support import jit, served_by
from support.onnx_files import Computed, assert_computes, layers, traced_bytes


def square(*extra):
    return torch.randn(48, 48, *extra)


def of_weights(function, **weights):
    return Computed(function, **weights), (torch.randn(2, 48),)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(48, 48), nn.Linear(48, 48)

    def forward(self, x):
        for _ in range(x.size(0)):
            x = self.left(x) if bool(x.sum() > 0) else self.right(x)
        return x


def convolutions():
    model = nn.Sequential(
        nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.ConvTranspose2d(32, 8, 3)
    )
    return model.eval(), (torch.randn(2, 8, 6, 6),)


def channels_last():
    model, inputs = convolutions()
    return model.to(memory_format=torch.channels_last), inputs


def tied():
    words, head = nn.Embedding(100, 48), nn.Linear(48, 100, bias=False)
    head.weight = words.weight
    return nn.Sequential(words, head).eval(), (torch.tensor([[1, 5, 99]]),)


def twins(change):
    first = square()
    first[0, 0] = 0
    second = first.clone()
    change(second)
    return of_weights(lambda m, x: x @ m.a @ m.b @ m.c, a=first, b=second, c=square())


def quantized():
    model = nn.Sequential(
        torch.ao.quantization.QuantStub(), nn.Linear(48, 48), torch.ao.quantization.DeQuantStub()
    )
    model.qconfig = torch.ao.quantization.default_qconfig
    inputs = (torch.randn(2, 48),)
    prepared = torch.ao.quantization.prepare(model.eval())
    prepared(*inputs)
    return torch.ao.quantization.convert(prepared), inputs


def transformer():
    layer = nn.TransformerEncoderLayer(48, 4, 64, dropout=0)
    return nn.Sequential(layer).eval(), (torch.randn(5, 2, 48),)


class Merging(nn.Linear):
    """Merges an update into its weight for evaluation only, as a LoRA layer does."""

    def train(self, mode=True):
        self.weight.data += int(self.training) - int(mode)
        return super().train(mode)


class Logged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs or {})


def subclassed():
    model, inputs = of_weights(lambda m, x: x @ m.w)
    model.register_buffer("w", torch.Tensor._make_subclass(Logged, square()))
    return model, inputs


def reaches_a_shape(function):
    return of_weights(function, w=torch.full((48, 48), 3.0))


MODELS = {
    "linear": layers,
    "float16": lambda: layers(dtype=torch.float16),
    "bfloat16": lambda: layers(dtype=torch.bfloat16),
    "float64": lambda: layers(dtype=torch.float64),
    "convolutions": convolutions,
    "channels last": channels_last,
    "transformer": transformer,
    "lstm": lambda: (nn.LSTM(24, 24, 2, bidirectional=True).eval(), (torch.randn(3, 1, 24),)),
    "tied": tied,
    "equal twins": lambda: twins(lambda weight: None),
    "twins but for one value": lambda: twins(lambda weight: weight[47, 46].add_(1)),
    "twins but for a zero's sign": lambda: twins(lambda weight: weight[0, 0].neg_()),
    "subgraphs": lambda: (jit.script(Branches().eval()), (torch.randn(2, 48),)),
    "frozen": lambda: (jit.freeze(jit.script(Branches().eval())), (square(),)),
    "traced": lambda: (jit.trace(*layers()), layers()[1]),
    "quantized": quantized,
    "changed by its mode": lambda: (Merging(48, 48), (square(),)),
    "tensor subclass": subclassed,
    "squeezed": lambda: of_weights(lambda m, x: x @ m.w.squeeze() + m.w.squeeze()[0], w=square(1)),
    "strided": lambda: of_weights(
        lambda m, x: x @ m.a @ m.b, a=square(3)[..., 1], b=torch.randn(48).expand(48, 48)
    ),
    "integers and flags": lambda: of_weights(
        lambda m, x: torch.where(m.mask, x[0], x[:, m.index].sum(0)),
        mask=square() > 0,
        index=torch.randint(48, (48, 48)),
    ),
    "large constant": lambda: of_weights(lambda m, x: x[0] + torch.ones(48, 48).tril()),
    "weight as a bound": lambda: reaches_a_shape(lambda m, x: x[:, : m.w[0, 0].long()]),
    "weight as a count": lambda: reaches_a_shape(lambda m, x: x.repeat(m.w[1, 1].long(), 1)),
    "weight as a length": lambda: reaches_a_shape(lambda m, x: torch.arange(m.w.max()) + x[0, 0]),
}

OPTIONS = {
    "default": {},
    "unfolded": {"do_constant_folding": False},
    "opset 14": {"opset_version": 14, "input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}},
}


@pytest.fixture
def stubbed(monkeypatch):
    """The sizes of the weights that stock was spared."""
    sizes, add = [], Stubs.add

    def recording_add(self, payload, *rest):
        sizes.append(stream.size_of([payload]))
        return add(self, payload, *rest)

    monkeypatch.setattr(Stubs, "add", recording_add)
    return sizes


def assert_same_bytes(make, **options):
    def export():
        torch.manual_seed(0)
        return traced_bytes(*make(), **options)

    export()  # the first compilation of a class gives it other names than later ones do
    expected = export()
    with served_by("torchscript_export", "torchscript_inference", calls=1):
        assert export() == expected
    return expected


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", MODELS)
def test_models(name, options, stubbed):
    assert_same_bytes(MODELS[name], **OPTIONS[options])
    assert stubbed or name.startswith("weight as")


@pytest.mark.parametrize(
    "options",
    [
        {"export_params": False},
        {"keep_initializers_as_inputs": True},
        {"opset_version": 8},
        {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False},
        {"training": torch.onnx.TrainingMode.PRESERVE},
        # With several classes, stock orders the functions by their addresses.
        {"export_modules_as_functions": {nn.Linear}, "opset_version": 15},
        {"operator_export_type": torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK},
        {"input_names": ["größe"], "output_names": ["a b"]},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("name", ["linear", "convolutions", "equal twins"])
def test_options(name, options):
    assert_same_bytes(MODELS[name], **options)


def test_a_custom_symbolic_with_an_onnxscript_function(stubbed):
    opset = onnxscript.opset15

    @onnxscript.script(onnxscript.values.Opset("custom", 1), default_opset=opset)
    def Rectify(x):
        return opset.Max(x, opset.Sub(x, x))

    torch.onnx.register_custom_op_symbolic(
        "aten::relu", lambda g, x: g.onnxscript_op(Rectify, x).setType(x.type()), 15
    )
    try:
        written = assert_same_bytes(layers, opset_version=15, custom_opsets={"custom": 1})
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::relu", 15)
    assert [function.name for function in onnx.load_from_string(written).functions] == ["Rectify"]
    assert stubbed


class Collector:
    """The least that a file-like object can be."""

    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data


def test_destinations(tmp_path):
    model, inputs = layers()
    expected = traced_bytes(model, inputs)
    paths = [tmp_path / name for name in ("text.onnx", "ü. x.onnx", "opened", "unbuffered")]
    memory, collector = io.BytesIO(), Collector()
    with (
        served_by("torchscript_export", calls=6),
        paths[2].open("wb") as opened,
        paths[3].open("wb", buffering=0) as unbuffered,
    ):
        for destination in (str(paths[0]), paths[1], opened, unbuffered, memory, collector):
            torch.onnx.export(model, inputs, destination, dynamo=False)
        assert {path.read_bytes() for path in paths} == {expected}
    assert memory.getvalue() == collector.data == expected
    assert_computes(expected, model, inputs)


def test_the_weights_are_left_as_they_were():
    model, inputs = transformer()
    before = copy.deepcopy(model.state_dict())
    with served_by("torchscript_export", "torchscript_equal_weights"):
        traced_bytes(model, inputs)
    for name, weight in model.state_dict().items():
        assert torch.equal(weight, before[name])
        assert weight.untyped_storage().resizable()


@pytest.mark.parametrize("side", [4, 48])
def test_a_lazy_sign_reaches_the_file(side):
    imaginary = torch.randn(side, side, dtype=torch.complex64).conj().imag
    for weight in (imaginary, torch.randn(side, side)._neg_view()):
        assert weight.is_neg()
        model, inputs = Computed(lambda m, x: x @ m.w, w=weight), (torch.randn(2, side),)
        with served_by("torchscript_export"):
            assert_computes(traced_bytes(model, inputs), model, inputs)
