import inspect
import random
import re

import numpy as np
import pytest
import torch
import torch.ao.nn.quantized as nnq
import torch.nn.functional as F
from torch import nn
from torch.backends._nnapi import serializer as stock

from lowerkit import _C, nnapi
from lowerkit.nnapi._convert.records import Records
from nnapi import test_elementwise, test_shapes
from nnapi.conversion import convert, flexible, frozen, sample, traced


def problems(module, *inputs, **options):
    with pytest.raises(nnapi.ConversionError) as caught:
        nnapi.serialize_model(module, inputs, **options)
    assert isinstance(caught.value, AssertionError)
    assert all(str(problem) in str(caught.value) for problem in caught.value.problems)
    return caught.value.problems


def read_through_a_stale_view(x):
    y = x + 1
    y[0].relu_()
    return y * 2


STATE = torch.zeros(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("function", "subject", "cause"),
    [
        (torch.erf, "aten::erf", "no NNAPI lowering"),
        (nn.MaxPool2d(2, dilation=2), "aten::max_pool2d", "no dilated pooling"),
        (nn.AdaptiveAvgPool2d(3), "aten::adaptive_avg_pool2d", "must divide the input size"),
        (nn.ReplicationPad2d(1), "aten::pad", "not replicate"),
        (lambda x: x.unsqueeze(0), "aten::unsqueeze", "rank 5"),
        (lambda x: x.view(2, 3, 2, 2, 5), "aten::view", "rank 5"),
        (lambda x: x + torch.ones(1, 1, 1, 1, 5), "aten::add", "rank 5"),
        (lambda x: x.double(), "aten::to", "only to float32 and int32"),
        (lambda x: x + torch.ones(5, dtype=torch.float64), "aten::add", "torch.float64"),
        (lambda x: x // 0.1, "aten::floor_divide", "only for int32"),
        (lambda x: x.int().mT, "aten::mT", "TRANSPOSE does not take int32"),
        (lambda x: x[:, 2:1], "aten::slice", "would be empty"),
        (lambda x: x.mean(), "output 0", "rank 0"),
        (lambda x: (x, (x, x)), "output 1", "flat tuple"),
        (lambda x: [x.relu()], "the module", "return a tuple"),
        (lambda x: F.conv1d(x[0], torch.ones(1, 4, 1)), "aten::_convolution", "only 2-D"),
        (lambda x: F.max_pool2d(x[0], 2), "aten::max_pool2d", "rank 3"),
        (lambda x: F.batch_norm(x, None, None, training=True), "aten::batch_norm", "running"),
        (lambda x: F.dropout(x, training=True), "aten::dropout", "training mode"),
        (nnq.Quantize(0.1, 0, torch.qint8), "aten::quantize_per_tensor", "quint8 is the only"),
        (read_through_a_stale_view, "aten::mul", "changed in place through another view"),
        (lambda x: STATE.add_(x), "aten::add_", "has no state"),
    ],
)
def test_what_nnapi_cannot_express(function, subject, cause):
    x = sample(2, 3, 4, 5)
    (problem,) = problems(frozen(function, x), x)
    assert problem.subject == subject
    assert cause in problem.cause


class Troubled(nn.Module):
    def forward(self, x):
        x = torch.erf(x).relu()
        x = torch.max_pool2d(x, 2, dilation=2)
        return torch.cumsum(x + 1, 1)


@pytest.mark.parametrize("is_scripted", [False, True])
def test_one_error_lists_every_unsupported_node_with_its_line(is_scripted):
    x, model = sample(1, 2, 5, 5), Troubled().eval()
    module = torch.jit.script(model) if is_scripted else torch.jit.trace(model, x)
    found = problems(torch.jit.freeze(module), x)
    assert [problem.subject for problem in found] == [
        "aten::erf",
        "aten::max_pool2d",
        "aten::cumsum",
    ]
    lines, first = inspect.getsourcelines(Troubled.forward)
    for offset, problem in enumerate(found, 1):
        assert problem.source == f"{__file__}:{first + offset}: {lines[offset].strip()}"


@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_model_of_torchs_layers_alone_names_the_layer(is_scripted):
    x, model = sample(3), nn.Sequential()
    model.add_module("smooth", nn.GELU())
    module = torch.jit.script(model.eval()) if is_scripted else torch.jit.trace(model.eval(), x)
    (problem,) = problems(torch.jit.freeze(module), x)
    assert re.search(r"activation\.py:\d+ \(in smooth.*\): return F\.gelu", problem.source)


def test_a_module_that_keeps_state():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.totals = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(2, 3))

        def forward(self, x):
            self.calls.add_(1)
            self.totals[0].add_(x)
            return self.totals / self.calls

    found = problems(torch.jit.freeze(torch.jit.script(Counting().eval())), sample(3))
    assert ["has no state" in problem.cause for problem in found] == [True, True]


def test_a_branch_on_a_flexible_size_or_on_values():
    class Branching(nn.Module):
        def forward(self, x):
            y = x.relu() if x.size(0) > 1 else x.tanh()
            return y if bool(x.mean() > 0) else -y

    found = problems(torch.jit.freeze(torch.jit.script(Branching().eval())), sample(0, 2))
    assert "depends on a flexible size" in found[0].cause
    assert "comparing tensors" in found[1].cause


def test_per_channel_weights_in_every_layer():
    conv, linear = nnq.Conv2d(2, 2, 1), nnq.Linear(2, 2)
    for layer in (conv, linear):
        grid = torch.tensor([0.1, 0.2]), torch.zeros(2, dtype=torch.int64)
        weight = torch.quantize_per_channel(torch.ones(layer.weight().shape), *grid, 0, torch.qint8)
        layer.set_weight_bias(weight, None)
    x = sample(1, 2, 1, 1, quantized=True)
    found = problems(frozen(nn.Sequential(conv, nn.Flatten(), linear), x), x)
    assert [problem.subject for problem in found] == ["quantized::conv2d", "quantized::linear"]
    assert all("per channel" in problem.cause for problem in found)


def test_a_bias_that_int32_cannot_hold(desktop_engine):
    layer, x = nnq.Linear(2, 1), sample(1, 2, quantized=True)
    weight = torch.quantize_per_tensor(torch.zeros(1, 2), 1e-9, 0, torch.qint8)
    layer.set_weight_bias(weight, torch.ones(1))
    assert "a bias of 1 is beyond int32" in problems(frozen(layer, x), x)[0].cause


def test_modules_that_are_not_ready():
    x = sample(2)
    assert "not frozen; pass torch.jit.freeze" in problems(traced(torch.relu, x), x)[0].cause
    assert "it is a ReLU" in problems(nn.ReLU(), x)[0].cause
    for inputs in [(), (x, x)]:
        (problem,) = problems(frozen(torch.relu, x), *inputs)
        assert problem.cause == f"it takes 1 inputs, but {len(inputs)} were given"


def tagged(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def int16(**attributes):
    return tagged(torch.ones(2, dtype=torch.int16), **attributes)


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (torch.ones(1, 1, 1, 1, 1), "rank 5"),
        (torch.ones(()), "rank 0"),
        (torch.ones(1).expand(2**31), "2147483648 is beyond int32"),
        (torch.ones(1).expand(2**20, 2**20, 2**20), "count is beyond int32"),
        (torch.ones(1).expand(2**15, 2**15), "size in bytes is beyond"),
        (torch.ones(2, dtype=torch.int64), "torch.int64"),
        (torch.ones(2).half(), "torch.float16"),
        (np.ones(2), "not a tensor"),
        (tagged(torch.ones(2, 2), nnapi_nhwc=True), "nnapi_nhwc needs rank 4"),
        (int16(), "needs an `nnapi_dtype`"),
        (int16(nnapi_dtype=7, nnapi_scale="1)", nnapi_zero_point=0), "a float `nnapi_scale`"),
        (int16(nnapi_dtype=7, nnapi_scale=0.0, nnapi_zero_point=0), "positive float32"),
        (int16(nnapi_dtype=7, nnapi_scale=1.0, nnapi_zero_point=3), "outside 0 to 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_inputs(example, cause):
    (problem,) = problems(frozen(torch.relu, sample(2)), example, use_int16_for_qint16=True)
    assert problem.subject == "input 0"
    assert cause in problem.cause


def test_int16_must_be_asked_for():
    assert "use_int16_for_qint16=True" in problems(frozen(torch.relu, sample(2)), int16())[0].cause


@pytest.mark.parametrize(
    ("function", "shape", "cause"),
    [
        (nn.Conv2d(2, 1, 3), (1, 3, 4, 4), "channels of the input do not match the weight"),
        (nn.Conv2d(2, 1, 3), (1, 2, 2, 4), "would be empty"),
        (nn.Linear(4, 1), (1, 2, 4, 5), "features of the input do not match the weight"),
        (lambda x: x.view(8, 4), (1, 2, 4, 5), "another number of elements"),
        (lambda x: x + torch.ones(4), (1, 2, 4, 5), "cannot broadcast"),
        (lambda x: x[:, 1], (1, 1, 4, 4), "index is out of range"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_now_or_at_load_time(function, shape, cause):
    module, x = frozen(function, sample(1, 2, 4, 4)), sample(*shape)
    assert cause in problems(module, x)[0].cause
    with pytest.raises(ValueError, match=f"does not take inputs of these sizes: .*{cause}"):
        nnapi.run(nnapi.serialize_model(module, [flexible(x)]), x)


def test_a_flexible_size_that_a_fractional_factor_would_sample_wrongly():
    x = sample(1, 1, 5, 5)
    serialized = nnapi.serialize_model(frozen(nn.Upsample(scale_factor=1.3), x), [flexible(x)])
    with pytest.raises(ValueError, match="must be a whole number"):
        nnapi.run(serialized, x)


def test_results_and_weights_beyond_int32():
    x = sample(1, 1, 2, 2)
    module = frozen(nn.Upsample(scale_factor=4.0), x)
    assert "beyond int32" in problems(module, torch.ones(1).expand(1, 1, 1, 2**29))[0].cause
    module = frozen(lambda x: x + torch.ones(2), x)
    module.graph.findNode("aten::add").inputsAt(1).node().t_("value", torch.ones(1).expand(2**29))
    assert "under 2 GiB" in problems(module, x)[0].cause


def test_a_nested_example():
    x = sample(2, 3)
    example = torch.nested.nested_tensor([x[0], x[1, 1:]], layout=torch.jagged)
    assert "nested tensor" in problems(frozen(torch.relu, x), example)[0].cause


def test_a_weight_without_data():
    layer, x = nn.Linear(2, 2), sample(1, 2)
    module = frozen(layer, x)
    layer.weight.untyped_storage().resize_(0)
    assert "storage was freed" in problems(module, x)[0].cause


@pytest.mark.parametrize("shapes", [[], [(2,), (2,)], [(2, 2)], [("2",)], [(-2,)], [(2**31,)], [5]])
def test_bad_return_shapes(shapes):
    with pytest.raises(nnapi.ConversionError, match="return_shapes"):
        convert(torch.relu, sample(2), return_shapes=shapes)


def test_every_operator_of_stock_has_a_lowering():
    for kind in stock._NnapiSerializer.ADDER_MAP.keys() - {"prim::Constant", "prim::GetAttr"}:
        found, _ = _C.nnapi_lower((None,), (), ((kind, (), (0,)),), 0, 1)
        assert all("operator has no" not in cause for *_, cause in found), kind


@pytest.mark.parametrize(
    "arguments",
    [
        ((), (), (), 0),
        ((None,), (), (("aten::relu", (1,), (0,)),), 0),
        ((None,), (), (("aten::relu", (-1,), (0,)),), 0),
        ((None,), (), (("aten::relu", (), (1,)),), 0),
        ((None,), (), (("aten::relu", (), 0),), 0),
        ((None,), (((1,) * 5, 3, 0.0, 0, False),), (), 0),
        ((None,), (((1,), 99, 0.0, 0, False),), (), 0),
        (((np.ones(2, "i1"), 3, 0.0, 0, None),), (), (), 0),
        (((((((),),),),),), (), (), 0),
        ((object(),), (), (), 0),
        ((2**70,), (), (), 0),
    ],
)
def test_malformed_records(arguments):
    with pytest.raises((ValueError, OverflowError), match=r"malformed|convert"):
        _C.nnapi_lower(*arguments, 1)


def seed_records():
    functions = [*test_elementwise.FLOAT_ONLY.values(), *test_shapes.REARRANGEMENTS.values()][::3]
    functions += [nn.Conv2d(4, 4, 2, groups=2), nn.ConvTranspose2d(4, 2, 2), nn.Linear(5, 2)]
    functions += [nn.AvgPool2d(2, 1, 1), nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.ZeroPad2d(1)]
    functions += [nn.Upsample(None, 1.3, mode) for mode in ("nearest", "bilinear")]
    functions.append(lambda x: x @ x.mT)
    x = sample(2, 4, 3, 5)
    for function in functions:
        module, records = frozen(function, x), Records(use_int16=False)
        yield records, records.walk(module, module.graph, [x])


def test_scrambled_records_never_crash():
    rng, seeds, lowered = random.Random(0), list(seed_records()), 0
    kinds = sorted(
        {node[0] for records, _ in seeds for node in records.nodes}
        | {"prim::If", "prim::Repeat", "aten::movedim", "aten::view_as"}
        | {"aten::append", "aten::extend", "aten::list", "aten::add_", "aten::__contains__"}
        | {"aten::eq", "aten::find", "aten::remainder", "aten::pow", "prim::min", "aten::to"}
    )
    numbers = [0, 1, -1, 2, 5, 2**31, -(2**63), 2**63 - 1, 0.5, float("nan"), float("inf")]
    pool = [value for records, _ in seeds for value in records.values]
    pool += ["", "text", *numbers, *((a, b) for a in numbers for b in numbers[:8])]
    for _ in range(20_000):
        records, result = rng.choice(seeds)
        values = [rng.choice(pool) if rng.random() < 0.1 else value for value in records.values]
        nodes = [(rng.choice(kinds), *n[1:]) if rng.random() < 0.1 else n for n in records.nodes]
        shape = tuple(rng.choices([0, 1, 2, 4, 5], k=rng.choice([1, 2, 3, 4, 4, 4])))
        inputs = rng.choice([records.inputs[0], (shape, rng.choice([3, 4, 5]), 0.5, 0, True)])
        found, results = _C.nnapi_lower(tuple(values), (inputs,), tuple(nodes), result, 1)
        assert bool(found) == (results is None)
        lowered += not found
    assert lowered > 2000
