"""Lowers a small network to XNNPACK, saves it, and runs the file beside eager PyTorch."""

import sys

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

import lowerkit


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x


lowerkit.patch()
path = sys.argv[1] if len(sys.argv) > 1 else "model.pte"
model, rows = Network().eval(), torch.export.Dim("rows", max=32)
program = torch.export.export(model, (torch.randn(8, 64),), dynamic_shapes=({0: rows},))
lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
lowered.to_executorch().save(path)

x = torch.randn(3, 64)
[result] = Runtime.get().load_program(path).load_method("forward").execute([x])
torch.testing.assert_close(result, model(x), atol=1e-5, rtol=1e-4)
print(f"{path} agrees with eager PyTorch")
