"""Saved models go through PyTorch's own loader, into a library that records what it is given."""

import collections
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch
import torch.ao.nn.quantized as nnq
import torch.nn.functional as F
from torch import nn
from torch.backends._nnapi import prepare

import support
from lowerkit.nnapi import _codes
from lowerkit.nnapi._simulator import decoding, evaluation, rules
from nnapi.conversion import Function, flexible, sample, traced

# Neither lowerkit nor the model's Python code is there, as on a phone.
DEVICE = """
    import ctypes, json, sys, torch

    ctypes.CDLL(sys.argv[1])
    for path in sys.argv[2:]:
        outputs = torch.jit.load(path)(torch.load(path + ".input"))
        print(json.dumps(["shapes", *(list(output.shape) for output in outputs)]), flush=True)
"""


def cases():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3, dilation=2), nn.Hardswish(), nn.Conv2d(4, 4, 1))
    layers.requires_grad_(False)
    image = sample(2, 3, 9, 10, nhwc=True)

    def several(x):
        y = F.max_pool2d(layers(x), 2, ceil_mode=True)
        return y, y, x, F.adaptive_avg_pool2d(y, 1).flatten(1), x[:, ::2, -3:]

    conv = nnq.Conv2d(3, 64, 10)
    weight = torch.quantize_per_tensor(torch.randn(64, 3, 10, 10) / 9, 0.01, 0, torch.qint8)
    conv.set_weight_bias(weight, torch.randn(64))
    conv.scale, conv.zero_point = 0.1, 128
    stored = sample(1, 3, 11, 12, quantized=True)
    return [
        (several, image, image),
        (several, image, flexible(image, 0, 2, 3)),
        (nn.Sequential(conv, Function(lambda y: (y,))), stored, stored),
    ]


def recordings(text):
    models = []
    for call, *details in map(json.loads, text.splitlines()):
        if call == "model":
            models.append(collections.defaultdict(list))
        models[-1][call].append(details)
    return models


def replay(calls):
    """The outputs of the model that the library was told about, for the input that it was given."""
    operands = [decoding.Operand(kind, tuple(shape), *q) for kind, shape, *q in calls["operand"]]

    def array(index, data):
        dtype = (decoding.SCALARS | decoding.TENSORS)[operands[index].type]
        return np.frombuffer(bytes.fromhex(data), dtype).reshape(operands[index].shape)

    model = decoding.Model(
        operands,
        {index: array(index, data) for index, data in calls["value"]},
        [decoding.Operation(_codes.OPERATION_NAMES[code], *io) for code, *io in calls["operation"]],
        *calls["ends"][0],
    )
    rules.check_model(model)
    return evaluation.evaluate(model, [array(model.inputs[n], data) for n, data in calls["input"]])


def test_the_loader_passes_on_a_model_that_matches_eager(tmp_path):
    library, source = tmp_path / "libneuralnetworks.so", Path(__file__).with_name("recorder.c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    models = cases()
    paths = [tmp_path / f"{index}.pt" for index in range(len(models))]
    for path, (function, x, declared) in zip(paths, models, strict=True):
        with support.served_by("nnapi_convert", calls=1):
            prepare.convert_model_to_nnapi(traced(function, x), declared).save(str(path))
        torch.save(x, f"{path}.input")

    recorded = recordings(support.output_of(DEVICE, library, *paths))
    for calls, (function, x, _) in zip(recorded, models, strict=True):
        expected, results = function(x), replay(calls)
        assert calls["shapes"] == [[list(tensor.shape) for tensor in expected]]
        assert [size for _, size in calls["output"]] == [result.nbytes for result in results]
        for result, tensor in zip(results, expected, strict=True):
            tensor = tensor.permute(0, 2, 3, 1) if x.nnapi_nhwc and tensor.ndim == 4 else tensor
            wanted = tensor.int_repr().int() if tensor.is_quantized else tensor
            np.testing.assert_allclose(result, wanted, atol=1 if tensor.is_quantized else 1e-5)
