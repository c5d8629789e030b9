"""ExecuTorch's Arm backend: constants into TOSA, and the whole export to a .pte file."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from benchmarks import harness, models

Work = Callable[[Path], object]
SPECS = {torch.float32: "TOSA-1.0+FP", torch.bfloat16: "TOSA-1.1+FP+bf16"}


def linear(dtype: torch.dtype) -> models.Example:
    model, _ = models.linear_stack(4)
    return model.to(dtype), (torch.ones(1, 4096, dtype=dtype),)


def convolutional(dtype: torch.dtype) -> models.Example:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(1365, 1365, 3, padding=1) for _ in range(4)))
    return model.to(dtype).eval(), (torch.ones(1, 1365, 4, 4, dtype=dtype),)


def resnet(dtype: torch.dtype) -> models.Example:
    return models.from_hub(models.RESNET, dtype)


Network = Callable[[torch.dtype], models.Example]


def prepare_constants(network: Network, dtype: torch.dtype) -> Work:
    import tosa_serializer
    from executorch.backends.arm import process_node
    from executorch.backends.arm.tosa.specification import TosaSpecification

    program = torch.export.export(*network(dtype))
    spec = TosaSpecification.create_from_string(SPECS[dtype])
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.users]

    def run(_: Path) -> bytes:
        graph = tosa_serializer.TosaSerializer("")
        for node in nodes:
            process_node.process_placeholder(node, graph, program, None, spec)
        return graph.serialize()

    return run


def prepare_export(network: Network, dtype: torch.dtype) -> Work:
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    def export(example: models.Example, path: Path) -> None:
        edge = to_edge_transform_and_lower(
            torch.export.export(*example),
            partitioner=[TOSAPartitioner(TosaCompileSpec(SPECS[dtype]))],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        with path.open("wb") as file:
            edge.to_executorch().write_to_file(file)

    logging.disable(logging.WARNING)
    # Both rivals import the backend before the clock starts.
    export(models.tiny(), Path(os.devnull))
    example = network(dtype)
    return lambda folder: export(example, folder / "model.pte")


LINEAR = ("4 x Linear(4096, 4096), float32", linear, torch.float32)
LINEAR_BF16 = ("4 x Linear(4096, 4096), bfloat16", linear, torch.bfloat16)
CONVOLUTIONAL = ("4 x Conv2d(1365, 1365, 3), float32", convolutional, torch.float32)
RESNET = ("ResNet-50", resnet, torch.float32)


def table(title: str, prepare: harness.Prepare, cases: dict[tuple, int]) -> None:
    rows = (
        [label, *harness.comparison(*harness.against_stock("arm", prepare, *case, rounds=rounds))]
        for (label, *case), rounds in cases.items()
    )
    harness.print_table(title, ["Network", *harness.COMPARISON], rows)


def main() -> None:
    table("Placeholders and serialize()", prepare_constants, {LINEAR: 5, LINEAR_BF16: 5, RESNET: 5})
    table("Export to .pte", prepare_export, {LINEAR: 3, LINEAR_BF16: 3, CONVOLUTIONAL: 3})
