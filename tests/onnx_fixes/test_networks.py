"""Common networks, at tiny widths, need no fix and keep stock's bytes."""

import pytest
import torch

import lowerkit
from export.test_architectures import network
from support.hosts import needs
from support.programs import Function, sample

pytestmark = [
    needs("torch>=2.13", "the fixes stay off with older releases"),
    needs("transformers", "it has the architectures"),
]
TOKENS = torch.arange(14).reshape(2, 7)
TEXT = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
IMAGE = {"pixel_values": torch.ones(2, 3, 32, 32)}
SPEECH = {"input_features": torch.ones(2, 80, 3000), "decoder_input_ids": TOKENS}
INPUTS = {
    "llama": TEXT,
    "bert": TEXT,
    "gpt2": TEXT,
    "vit": IMAGE,
    "resnet": IMAGE,
    "whisper": SPEECH,
}
CASES = [(name, kind) for name in INPUTS for kind in ("dynamic", "static")]


@pytest.mark.parametrize(("name", "kind"), sample(CASES, 1))
def test_a_network_keeps_its_bytes(name, kind):
    model, inputs = Function(lambda m, named: m.net(**named)[0], net=network(name)), INPUTS[name]
    axes = dict.fromkeys([0, 1] if inputs is TEXT else [0], torch.export.Dim.DYNAMIC)
    shapes = ((dict.fromkeys(inputs, axes),),) if kind == "dynamic" else None
    before, made = lowerkit.status()["onnx_fixes"].fixes, []
    for target in "onnx", "onnx_fixes":
        lowerkit.patch(target)
        program = torch.onnx.export(
            model.eval(), (inputs, {}), dynamic_shapes=shapes, verbose=False
        )
        made.append(program.model_proto.SerializeToString())
    status = lowerkit.status()["onnx_fixes"]
    assert (status.hooks["mended_lowerings"].state, status.fixes) == ("active", before)
    assert made[0] == made[1]
