"""Inputs, outputs, aliases, scripted modules, and the ways to call the serializer."""

import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.backends._nnapi import prepare
from torch.backends._nnapi import serializer as stock

import lowerkit
import support
from lowerkit import nnapi
from lowerkit.nnapi import serializer as ours
from nnapi.conversion import (
    assert_matches_eager,
    assert_same_bytes,
    check,
    convert,
    flexible,
    frozen,
    operations,
    sample,
    scripted,
    traced,
)


@pytest.mark.parametrize(
    ("function", "stock_is"),
    [
        (lambda x: (x.relu(), x.sigmoid()), "right"),
        (lambda x: (x.relu(),), "right"),
        (lambda x: x, "wrong"),
        (lambda x: (x.detach(), x[:], x.relu()), "wrong"),
        (lambda x: (y := x.relu(), y, y), "wrong"),
    ],
)
def test_each_output_has_an_operand_of_its_own(function, stock_is, nhwc, quantized):
    x = sample(2, 3, 4, 5, nhwc=nhwc, quantized=quantized)
    check(function, x, stock_is=stock_is)
    check(function, x, declared=[flexible(x)])


def test_outputs_that_are_constants_or_integers():
    class Anchors(nn.Module):
        def __init__(self):
            super().__init__()
            self.anchors = nn.Buffer(torch.randn(2, 3))

        def forward(self, x):
            return x, self.anchors, self.anchors

    check(Anchors(), torch.arange(4, dtype=torch.int32))


def test_a_table_of_margins_is_not_taken_for_an_equal_vector():
    check(lambda x: F.pad(x.reshape(1, 2, 1, 2).reshape(2, 2), (1, 2, 1, 2)), sample(4))


class InPlace(nn.Module):
    def forward(self, x):
        y = x + 1
        kept = y.clone()
        y.relu_().mul_(2)
        y.sub_(kept)
        return y, kept, y.view(-1).sigmoid()


class Attributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.offset = nn.Linear(3, 3), nn.Parameter(torch.randn(2, 3))

    def forward(self, x):
        return self.linear(x) + self.offset


class Sizes(nn.Module):
    def forward(self, x):
        batch, channels, height, width = x.shape
        if x.dim() == 4 and channels > 2:
            x = x.view(batch, channels // 2, 2 * height, width)
        else:
            x = x.erf()
        return F.adaptive_avg_pool2d(x, x.shape[2:]).flatten(1) / float(len(x.shape))


def test_a_change_in_place_reaches_later_readers():
    x = sample(2, 3)
    assert_matches_eager(nnapi.serialize_model(scripted(InPlace()), [x]), InPlace(), x)
    check(InPlace(), x)


class Dequantized(nn.Module):
    def forward(self, x):
        y = x.clone()
        return y.dequantize().relu_(), y


def test_dequantize_copies_all_but_a_float_tensor():
    for x in (sample(4, 5), sample(4, 5, quantized=True), sample(4, 5).int()):
        assert_matches_eager(nnapi.serialize_model(scripted(Dequantized()), [x]), Dequantized(), x)


class Floors(nn.Module):
    def forward(self, x):
        third = math.floor(x.size(1) / 3)
        return x * third, x.float()[:, :third], x + math.floor(-x.size(1) / 3)


def test_a_scripted_floor_is_an_integer():
    x = torch.arange(12, dtype=torch.int32).view(3, 4) + 2**25
    assert_matches_eager(nnapi.serialize_model(scripted(Floors()), [x]), Floors(), x)


NEARLY = 0.9 - 1e-9  # times 10, it is 9 in float32 alone


def width_of(x):
    return x.size(-1) if torch.jit.is_tracing() else torch.tensor(x.size(-1))


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: n * torch.tensor(NEARLY, dtype=torch.float64),
        lambda n: n * torch.tensor(NEARLY),
        lambda n: n * NEARLY,
        lambda n: n.double() * NEARLY,
        lambda n: (n.double() * NEARLY).float(),
        lambda n: (n.double() * n - 1e-9).sqrt(),
        lambda n: n.float() * torch.tensor(NEARLY, dtype=torch.float64),
        lambda n: n.float().mul_(torch.tensor(NEARLY, dtype=torch.float64)),
        lambda n: (n.double() * NEARLY < 9).float(),
        lambda n: (n.float() == 10 + 1e-9).float(),
    ],
)
def test_arithmetic_on_sizes_has_torchs_precision(formula):
    check(lambda x: x + formula(width_of(x)).floor(), sample(2, 10))


@pytest.mark.parametrize(
    ("function", "bits"),
    [
        (lambda x: x.int() * width_of(x).double(), 64),
        (lambda x: x + x.mean() * width_of(x).double(), 64),
        (lambda x: x + width_of(x).double().reshape(1), 64),
        (lambda x: x + width_of(x).double().reciprocal(), 64),
        (lambda x: x + width_of(x) * torch.tensor(0.9, dtype=torch.float16), 16),
    ],
)
def test_other_floats_are_not_taken_for_float32(function, bits):
    with pytest.raises(nnapi.ConversionError, match=f"in a float of {bits} bits"):
        convert(function, sample(2, 10))


def test_attributes_that_freezing_kept():
    model, x = Attributes(), sample(2, 3)
    module = scripted(model, preserved_attrs=["offset", "linear.weight"])
    assert module.graph.findNode("prim::GetAttr")
    serialized = nnapi.serialize_model(module, [x])
    assert_matches_eager(serialized, model, x)
    assert_same_bytes(serialized, stock.serialize_model(module, [x]))
    assert not any(weight.requires_grad for weight in serialized.weights)


def test_scripted_layers_branch_on_what_is_known(nhwc):
    layers = [nn.BatchNorm2d(4), nn.Conv2d(4, 4, 2, padding="valid"), nn.ReLU6(inplace=True)]
    layers += [nn.ConvTranspose2d(4, 4, 2, 2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2), Sizes()]
    model, x = nn.Sequential(*layers), sample(2, 4, 5, 5, nhwc=nhwc)
    module = scripted(model)
    for declared in (x, flexible(x, 0)):
        assert_matches_eager(nnapi.serialize_model(module, [declared]), model, x)


def test_scripted_layers_that_build_and_search_lists(nhwc):
    layers = [nn.Upsample(scale_factor=2.0), nn.UpsamplingBilinear2d(scale_factor=1.5)]
    model = nn.Sequential(*layers, nn.Dropout2d(), nn.Softmax2d()).eval()
    x = sample(2, 4, 5, 5, nhwc=nhwc)
    for declared in (x, flexible(x)):
        assert_matches_eager(nnapi.serialize_model(scripted(model), [declared]), model, x)
    elu, x = torch.ao.nn.quantized.ELU(0.04, 30), sample(2, 3, quantized=True)
    assert_matches_eager(nnapi.serialize_model(scripted(elu), [x]), elu, x)


class Counts(nn.Module):
    def forward(self, x):
        return x.permute([axis for axis in range(x.dim())])  # noqa: C416


def test_any_other_loop_is_refused():
    with pytest.raises(nnapi.ConversionError, match="prim::Loop: this operator has no"):
        nnapi.serialize_model(scripted(Counts()), [sample(2, 3)])


def test_weights_packed_for_the_desktop_engine(desktop_engine):
    conv, linear = torch.ao.nn.quantized.Conv2d(3, 48, 12), torch.ao.nn.quantized.Linear(48, 5)
    for layer in (conv, linear):
        weight = torch.quantize_per_tensor(torch.randn(layer.weight().shape), 0.02, 0, torch.qint8)
        layer.set_weight_bias(weight, torch.randn(len(weight)))
    x = sample(1, 3, 12, 12, nhwc=True, quantized=True)
    module = frozen(nn.Sequential(conv, nn.Flatten(), linear), x)
    assert_same_bytes(nnapi.serialize_model(module, [x]), stock.serialize_model(module, [x]))


def test_the_model_is_left_alone_and_shares_what_needs_no_copy():
    model, x = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 3, 1)), sample(1, 2, 3, 3)
    module = frozen(model, x)
    before = str(module.graph)
    _, permuted, _, pointwise = nnapi.serialize_model(module, [x]).weights
    assert str(module.graph) == before
    assert pointwise.data_ptr() == model[1].weight.data_ptr()
    assert permuted.data_ptr() != model[0].weight.data_ptr()
    assert all(parameter.untyped_storage().resizable() for parameter in model.parameters())


def int16(kind, zero_point=0):
    x = torch.tensor([[1, 200, 3], [40, 5, 6000]], dtype=torch.int16)
    x.nnapi_dtype, x.nnapi_scale, x.nnapi_zero_point = kind, 0.125, zero_point
    return x


@pytest.mark.parametrize("x", [int16(7), int16(12), int16(12, 9)])
def test_int16(x):
    def function(x):
        return torch.cat([x, x[1:]]).reshape(1, -1)

    module = frozen(function, x)
    serialized = nnapi.serialize_model(module, [x], use_int16_for_qint16=True)
    assert_same_bytes(serialized, stock.serialize_model(module, [x], use_int16_for_qint16=True))
    with pytest.warns(RuntimeWarning, match="NNAPI defines no .* for 16-bit tensors"):
        assert_matches_eager(serialized, function, x)


def test_return_shapes():
    x = sample(2, 3)
    module = frozen(lambda x: (x.relu(), x.sigmoid()), x)
    options = {"return_shapes": [(4, 3), (-1, 3)]}
    assert_same_bytes(*(m.serialize_model(module, [x], **options) for m in (ours, stock)))
    serialized = nnapi.serialize_model(module, [flexible(x, 0)], return_shapes=[(0, 0), (9, 9)])
    assert_matches_eager(serialized, lambda x: (x.relu(), x.sigmoid()), x)


def test_no_text_of_the_model_reaches_the_script():
    class Sneaky(int):
        def __str__(self):
            return "sneaky"

        __repr__ = __str__

    model = nn.Sequential()
    model.add_module("sneaky", nn.MaxPool2d(2, ceil_mode=True))
    x = sample(1, 2, 5, 5, quantized=True)
    module = frozen(model, x)
    for index, value in enumerate(module.graph.inputs()):
        value.setDebugName(f"sneaky{index}")
    serialized = nnapi.serialize_model(module, [flexible(x)], return_shapes=[[Sneaky(9)] * 4])
    assert "sneaky" not in "".join(serialized.script)


def test_flexible_sizes_that_pass_through_add_nothing_to_work_out():
    x = sample(1, 2, 5, 5)
    layers = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(5)))
    script = nnapi.serialize_model(frozen(layers, x), [flexible(x, 0, 2, 3)]).script
    assert sum(line.startswith("s") and not line.startswith("ser_model") for line in script) == 3


def test_one_serializer_serves_many_models():
    serializer, x = ours._NnapiSerializer(config=None), sample(2, 7)
    for function in (lambda x: x[:, ::3], lambda x: (x.tanh(), x * 2)):
        converted = prepare.convert_model_to_nnapi(traced(function, x), x, serializer)
        assert_matches_eager(converted, function, x)


def test_the_target_serves_both_of_stocks_entry_points():
    x, before = sample(2, 7), (prepare._NnapiSerializer, stock.serialize_model)
    with support.served_by("nnapi_convert", "nnapi_serialize", calls=2):
        converted = prepare.convert_model_to_nnapi(traced(F.hardswish, x), flexible(x))
        serialized = stock.serialize_model(frozen(F.hardswish, x), inputs=[x])
    assert_matches_eager(converted, F.hardswish, sample(3, 4))
    assert [argument.name for argument in converted.forward.schema.arguments] == ["self", "arg_0"]
    assert operations(serialized) == ["HARD_SWISH"]
    assert (prepare._NnapiSerializer, stock.serialize_model) == before


def test_the_target_leaves_an_unfrozen_module_to_stock():
    x, layer = sample(2, 3), nn.Linear(3, 2)
    with support.served_by("nnapi_serialize", calls=0, fallbacks=1):
        serialized = stock.serialize_model(torch.jit.trace(layer, x), [x])
    assert_matches_eager(serialized, layer, x)


def test_the_target_declines_a_host_of_another_form(monkeypatch):
    monkeypatch.setattr(prepare, "process_for_nnapi", lambda program: None)
    monkeypatch.setattr(stock, "serialize_model", lambda program: None)
    with pytest.warns(RuntimeWarning, match="leaves this to stock"):
        lowerkit.patch("nnapi")
    assert lowerkit.status()["nnapi"].state == "declined"
    assert prepare._NnapiSerializer is stock._NnapiSerializer


def test_results_and_errors_can_be_pickled():
    serialized = convert(nn.Conv2d(2, 2, 2), sample(1, 2, 3, 3))
    assert_same_bytes(pickle.loads(pickle.dumps(serialized)), serialized)
    error = nnapi.ConversionError(nnapi.Problem("aten::erf", "no"), nnapi.Problem("input 0", "no"))
    assert pickle.loads(pickle.dumps(error)).problems == error.problems


def test_codes_and_records_are_stocks():
    for name in ["NNAPI_OperandCode", "NNAPI_OperationCode", "NNAPI_FuseCode"]:
        theirs = {key: code for key, code in vars(getattr(stock, name)).items() if key.isupper()}
        assert theirs.items() <= vars(getattr(ours, name)).items()
    for name in ["DimOrder", "TorchScalarTypes"]:
        members = [{m.name: m.value for m in getattr(module, name)} for module in (ours, stock)]
        assert members[0] == members[1]
    assert ours.OperandValueSourceType.NUMBERED_MEMORY == 3
    assert ours.Operand._fields == stock.Operand._fields
    assert ours.ConvPoolArgs2d._fields == stock.ConvPoolArgs2d._fields


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return "refused"


def helper_outcomes(module):
    results = [module.flex_name(12, 3), module.change_element((1, 2, 3), -1, 9)]
    results += [module.approx_equal(1.0, other) for other in (1.0, 1 + 1e-7, 1.1, 0)]
    results += [outcome(module.tensor_size, kind, (2, 3)) for kind in range(13)]
    for pair in itertools.product([(1, 3), (2, 1), (0, 3), (2, 4)], repeat=2):
        results.append(outcome(module.broadcast_shapes, *pair))
    for order in module.DimOrder:
        results += [outcome(module.fix_shape, shape, order) for shape in [(7,) * 4, (1, 2, 3, 4)]]
        results += [outcome(module.reverse_map_dim, order, axis) for axis in range(4)]
        results.append(outcome(module.Operand(3, (1,), order, 0.0, 0).use_nchw))
    window = module.ConvPoolArgs2d(3, 2, 2, 1, 1, 1, 0, 0, 1, 1, 1)
    for shape, transposed in itertools.product([(2, 3, 8, 9), (0, 3, 0, 9)], [False, True]):
        results.append(module.get_conv_pool_shape(shape, window, 5, transposed))
    return results


def test_the_helpers_agree_with_stocks():
    assert helper_outcomes(ours) == helper_outcomes(stock)


def test_the_helpers_take_what_stocks_refuse():
    assert ours.broadcast_shapes((4, 1, 3), (5, 1)) == (4, 5, 3)
    assert ours.approx_equal(-2.0, -2.0)
    window = ours.ConvPoolArgs2d(3, 3, 1, 2, 0, 0, 0, 1, 2, 1, 1)
    assert ours.get_conv_pool_shape((1, 1, 9, 9), window, 1, False) == (1, 1, 5, 4)
    assert ours.get_conv_pool_shape((1, 1, 9, 9), window, 1, True) == (1, 1, 13, 18)
