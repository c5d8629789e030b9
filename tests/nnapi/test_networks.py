import pytest
import torch
from benchmarks import vision
from torch.backends._nnapi import serializer as stock

from lowerkit import nnapi
from nnapi.conversion import assert_same_bytes, flexible, frozen, resized


def assert_agrees(serialized, model, image, tolerance):
    """The error must be small beside what the image does to the result."""
    with torch.no_grad():
        expected = model(image)
        signal = (expected - model(torch.randn_like(image))).abs().mean()
    assert (nnapi.run(serialized, image) - expected).abs().mean() < tolerance * signal


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("network", [vision.mobilenet_v2, vision.resnet50])
def test_networks_that_stock_converts(network, quantized):
    model, image = vision.build(network, quantized=quantized, size=64)
    module = frozen(model, image)
    serialized = nnapi.serialize_model(module, [image])
    assert_same_bytes(serialized, stock.serialize_model(module, [image]))
    assert_agrees(serialized, model, image, 0.1 if quantized else 1e-4)
    assert nnapi.api_level(serialized) == 29


def test_mobilenet_v3_in_both_layouts_and_at_any_size():
    model, image = vision.build(vision.mobilenet_v3, size=64)
    module = frozen(model, image)
    for nhwc in (True, False):
        image.nnapi_nhwc = nhwc
        assert_agrees(nnapi.serialize_model(module, [image]), model, image, 1e-4)
        serialized = nnapi.serialize_model(module, [flexible(image, 0, 2, 3)])
        assert_agrees(serialized, model, resized(image, (2, 3, 45, 70)), 1e-4)
    assert nnapi.api_level(serialized) == 30
