"""The example, under `lowerkit run --verify --timings`."""

import re
from pathlib import Path

import torch
from executorch import exir

import lowerkit
from lowerkit._verify import facts, programs
from support import python
from support.lowerings import whole
from support.programs import Function

EXAMPLE = Path(__file__).parents[2] / "examples" / "lower_to_xnnpack.py"


def test_each_step_and_the_whole_file_are_compared_and_the_slowest_passes_are_listed(tmp_path):
    path = tmp_path / "model.pte"
    result = python("-m", "lowerkit", "run", "--verify", "--timings", EXAMPLE, path)
    assert (result.returncode, result.stdout) == (0, f"{path} agrees with eager PyTorch\n")
    for line in (
        "Edge program from to_edge_transform_and_lower: the program agrees with stock's",
        f"ExecuTorch .pte export: same bytes as stock ({path.stat().st_size:,} bytes)",
        "compared 3 exports: 3 with the same bytes as stock",
    ):
        assert f"lowerkit: {line}" in result.stderr
    assert re.search(
        r"Slowest passes +Seconds +Runs\n(  \w+ +\d+\.\d\d +\d+\n){10}\n", result.stderr
    )
    assert re.search(r"accelerated .*executorch \(3 calls\)", result.stderr)


def test_a_delegate_with_another_weight_counts_as_different():
    def described(weight):
        model = Function(lambda m, x: torch.nn.functional.linear(x, m.w), w=torch.ones(8, 8))
        edge = next(whole(torch.export.export(model, (torch.ones(1, 8),))))
        assert isinstance(edge, exir.EdgeProgramManager)
        data = edge.exported_program().graph_module.lowered_module_0.named_data_store_output
        data.buffers[0] = weight.numpy().tobytes()
        return programs.describe_methods(edge)

    with lowerkit.patched("executorch"):
        sides = [described(torch.full((8, 8), value)) for value in (1.0, 2.0)]
    [difference] = facts.compare(*sides)
    assert "named_data_store_output > buffers > [0]: 256 bytes with hash" in difference
