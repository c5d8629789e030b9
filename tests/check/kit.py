"""Small exports for the checks, and faults to plant in them."""

import onnx
import torch
from torch import nn

from support.onnx_files import Computed, traced_bytes

LENGTH = {0: "batch", 1: "length"}


def traced(model, inputs, *axes, **options):
    """The TorchScript exporter's bytes, which cost little. Each input has a dict of axes."""
    names = [f"in{at}" for at in range(len(axes))]
    dynamic = dict(zip(names, axes, strict=True))
    return traced_bytes(model, inputs, input_names=names or None, dynamic_axes=dynamic, **options)


def of(function, **parts):
    return Computed(lambda _, *inputs: function(*inputs), **parts)


class Mean(nn.Module):
    """With `freezes`, tracing takes the length for a constant."""

    def __init__(self, freezes):
        super().__init__()
        self.freezes, self.mix = freezes, nn.Linear(16, 16)

    def forward(self, x):
        length = len(x[0]) if self.freezes else x.shape[1]
        mean = x.sum(1, keepdim=True) / length
        return self.mix(mean)


class Block(nn.Module):
    def __init__(self, freezes):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16)
        self.feed = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
        self.mean, self.last = Mean(freezes), nn.LayerNorm(16)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, x):
        x = x + self.norm(self.conv(x.transpose(1, 2))).transpose(1, 2)
        return self.last(x + self.feed(x) + self.mean(x))


def deep(layers=12, frozen=None):
    model = nn.Sequential(*(Block(at == frozen) for at in range(layers)))
    return model.eval(), (torch.randn(2, 4, 16),)


def with_fault(serialized, op_type, number, replacement):
    """The model with another operator for one node, and that node's name."""
    model = onnx.load_from_string(serialized)
    node = [node for node in model.graph.node if node.op_type == op_type][number]
    node.op_type = replacement
    return model, node.name
