"""The checker and the evaluator, on models that break a rule and on values worked out by hand."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.ao.nn.quantized as nnq
import torch.nn.functional as F
from torch import nn
from torch.backends._nnapi import serializer as stock

from lowerkit import nnapi
from lowerkit.nnapi._simulator import kernels, rules
from nnapi.conversion import convert, frozen, sample


@pytest.mark.parametrize(
    ("function", "x", "level"),
    [
        (nn.Sequential(nn.Linear(4, 2), nn.Tanh()), sample(3, 4), 29),
        (lambda x: x[1:] / 2, sample(3, 4), 29),
        (nn.ZeroPad1d(1), sample(3, 4), 29),
        (nn.ZeroPad1d(1), sample(3, 4, quantized=True), 29),
        (lambda x: x, sample(3).int(), 29),
        (torch.tanh, sample(3, quantized=True), 29),
        (nn.Conv2d(1, 1, 1), sample(1, 1, 2, 2), 29),
        (F.hardswish, sample(3), 30),
        (lambda x: x + x, sample(3).int(), 30),
        (nn.Upsample(5, mode="bilinear"), sample(1, 1, 2, 2), 30),
        (lambda x: x @ x, sample(2, 3, 3), 33),
        (nn.ReflectionPad1d(1), sample(3, 4), 33),
    ],
)
def test_api_levels(function, x, level):
    assert nnapi.api_level(convert(function, x)) == level


@pytest.mark.parametrize(
    ("function", "x", "rule"),
    [
        (lambda x: x, sample(2), "listed twice"),
        (lambda x: x[:, 1:6:2], sample(1, 6), r"yields the shape \(1, 3\), but .* \(1, 2\)"),
        (lambda x: torch.cat([x, x], -1), sample(2), "axis -1 must be from 0"),
        (nn.Conv2d(1, 1, 1, padding=1), sample(1, 1, 2, 2), "below the kernel's extent"),
        (torch.relu, sample(1, 1, 1, 1, 2), "rank 5; the limit is 4"),
        (lambda x: x.mean(0), sample(2), "rank 0"),
        (torch.relu, sample(2).int(), "does not take TENSOR_INT32"),
        (
            lambda x: torch.ops.quantized.mul(x, x, 0.001, 0),
            sample(2, quantized=True),
            "must exceed the product",
        ),
    ],
)
def test_stocks_invalid_models_are_caught(function, x, rule):
    with pytest.raises(nnapi.InvalidModelError, match=rule):
        nnapi.run(stock.serialize_model(frozen(function, x), [x]), x)


def test_a_quantized_hard_swish_onto_too_fine_a_grid_is_caught():
    serialized = convert(nnq.Hardswish(0.25, 0), sample(3, quantized=True, scale=1.0))
    words = np.array(serialized.model, np.int32)
    scales = words.view(np.float32)
    scales[scales == 0.25] = 1 / 128
    with pytest.raises(nnapi.InvalidModelError, match="must exceed 1/128 of the input's"):
        nnapi.check(serialized._replace(model=words))


def test_softmax_of_a_quantized_input_gets_the_grid_that_nnapi_asks_for():
    x, stored = sample(2, 5), sample(2, 5, quantized=True)
    module = frozen(nn.Softmax(1), x)
    with pytest.raises(nnapi.InvalidModelError, match="must have the scale and zero point"):
        nnapi.check(stock.serialize_model(module, [stored]))
    result = nnapi.run(nnapi.serialize_model(module, [stored]), stored)
    torch.testing.assert_close(
        result.dequantize(), stored.dequantize().softmax(1), atol=0.004, rtol=0
    )


def test_nnapi_rounds_ties_away_from_zero():
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -2.5, 0.4, 300])
    result = nnapi.run(convert(nnq.Quantize(1.0, 10, torch.quint8), x), x)
    assert result.int_repr().tolist() == [11, 12, 13, 9, 7, 10, 255]


def test_an_average_leaves_padding_out():
    x = np.array([[1.0, 2], [3, 4]]).reshape(1, 2, 2, 1)
    y = kernels.KERNELS["AVERAGE_POOL_2D"](x, 1, 0, 0, 1, 1, 1, 2, 2, 0)
    assert y.squeeze().tolist() == [[2, 2.5], [3, 3.5]]


def test_nearest_resizing_steps_by_the_ratio_of_the_sizes():
    y = kernels.KERNELS["RESIZE_NEAREST_NEIGHBOR"](np.arange(5.0)[None, None, None], 1.3, 1.0, True)
    assert y.ravel().tolist() == [0, 0, 1, 2, 3, 4]


def test_every_rule_has_a_kernel():
    assert rules.RULES.keys() == kernels.KERNELS.keys()


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda s: s._replace(model=s.model[:-1]), "ends early"),
        (lambda s: s._replace(model=[2, *s.model[1:]]), "version 2"),
        (lambda s: s._replace(model=[1, -1, *s.model[2:]]), "a count is outside"),
        (lambda s: s._replace(model=[*s.model[:-1], 99]), "does not exist"),
        (lambda s: s._replace(model=[*s.model[:-1], 3]), "is a constant"),
        (lambda s: s._replace(weights=s.weights[:1]), "weight 1 is missing"),
        (lambda s: s._replace(weights=[w[:1] for w in s.weights]), "outside weight 0"),
        (lambda s: s._replace(input_dim_orders=[]), "needs a dim order"),
        (lambda s: s._replace(script=["return [unknown]"]), "does not compile"),
        (lambda s: s._replace(script=["return [torch.zeros(1)]"]), "cannot hold an output"),
    ],
)
def test_damaged_models(damage, rule):
    x = sample(2, 3)
    with pytest.raises(nnapi.InvalidModelError, match=rule):
        nnapi.run(damage(convert(nn.Linear(3, 2), x)), x)


def test_any_damaged_word_gives_a_result_or_a_clear_error():
    rng, x, refused = random.Random(0), sample(1, 2, 4, 4, nhwc=True), 0
    layers = [nn.Conv2d(2, 4, 2), nn.MaxPool2d(2, 1), nn.Conv2d(4, 4, 1, groups=4), nn.Softmax(1)]
    serialized = convert(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2)), x)
    for index in range(len(serialized.model)):
        words = list(serialized.model)
        words[index] = rng.choice([-1, 0, 1, 2, 3, 5, 6, 2**31 - 1])
        try:
            assert nnapi.run(serialized._replace(model=words), x).shape == (1, 2)
        except (ValueError, TypeError) as error:
            refused += 1
            is_clear = isinstance(error, nnapi.InvalidModelError) or "input 0" in str(error)
            assert is_clear
    assert refused > len(words) / 2


def test_inputs_must_suit_the_model():
    x = sample(2, 3, quantized=True)
    serialized = convert(torch.relu, x)
    for inputs, error, message in [
        ([], TypeError, "takes 1 inputs, but 0 were given"),
        ([[1.0]], TypeError, "input 0 is a list"),
        ([sample(2, 3)], TypeError, "torch.float32, but the model takes torch.quint8"),
        (
            [sample(3, 2, quantized=True)],
            ValueError,
            r"has shape \(3, 2\); the model takes \(2, 3\)",
        ),
        ([sample(2, 3, quantized=True, scale=1.0)], ValueError, "scale and zero point"),
    ]:
        with pytest.raises(error, match=message):
            nnapi.run(serialized, *inputs)
    with pytest.raises(TypeError, match="six results of serialize_model"):
        nnapi.run(frozen(torch.relu, x), x)


def test_the_example(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "nnapi_convert.py"
    monkeypatch.setattr("sys.argv", [str(example), str(tmp_path / "model.pt")])
    runpy.run_path(str(example), run_name="__main__")
    assert "Android API level: 30" in capsys.readouterr().out
    assert nnapi.run(torch.jit.load(tmp_path / "model.pt"), sample(1, 3, 20, 20)).shape == (1, 10)
