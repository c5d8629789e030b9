"""Lowers a network to TOSA and to a .pte file, and checks it on the TOSA reference model.

python examples/export_tosa.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
import tosa_reference_model
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

import lowerkit

lowerkit.patch()

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 32, 3),
    torch.nn.ReLU(),
    torch.nn.Flatten(),
    torch.nn.Linear(32 * 14 * 14, 10),
).eval()
image = torch.randn(1, 3, 16, 16)

edge = to_edge_transform_and_lower(
    torch.export.export(model, (image,)),
    partitioner=[TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))],
    compile_config=EdgeCompileConfig(_check_ir_validity=False),
)
tosa = edge.exported_program().graph_module.lowered_module_0.processed_bytes
(folder / "model.tosa").write_bytes(tosa)
(folder / "model.pte").write_bytes(edge.to_executorch().buffer)

[actual], _ = tosa_reference_model.run(tosa, [image.numpy()])
np.testing.assert_allclose(actual, model(image).detach().numpy(), atol=1e-4)
print(f"The reference model agrees with PyTorch. lowerkit is {lowerkit.status()['arm'].state}.")
