"""A process's first lowering with ExecuTorch. Run as a module, it takes single rows."""

import collections
import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import lowerkit
from benchmarks import first_runs, models, vision

# Both rivals import these before the clock starts. Nothing is exported before it.
IMPORTS = ("torch._dynamo", "torch.export._trace", "torchao.quantization.pt2e.quantize_pt2e")
Dynamic = tuple[Any, ...] | None
Network = Callable[[int | None], tuple[nn.Module, tuple[torch.Tensor, ...], Dynamic]]


def _tosa(profile: str) -> dict[str, Any]:
    from executorch.backends.arm import quantizer
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import EdgeCompileConfig

    spec = TosaCompileSpec(f"TOSA-1.0+{profile}")
    options = {
        "partitioner": [TOSAPartitioner(spec)],
        "compile_config": EdgeCompileConfig(_check_ir_validity=False),
    }
    if profile == "INT":
        config = quantizer.get_symmetric_quantization_config()
        options["quantizer"] = quantizer.TOSAQuantizer(spec).set_global(config)
    return options


def _xnnpack(*, int8: bool = False) -> dict[str, Any]:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as quantizer

    options: dict[str, Any] = {"partitioner": [XnnpackPartitioner()]}
    if int8:
        config = quantizer.get_symmetric_quantization_config()
        options["quantizer"] = quantizer.XNNPACKQuantizer().set_global(config)
    return options


BACKENDS: dict[str, Callable[[], dict[str, Any]]] = {
    "TOSA float": lambda: _tosa("FP"),
    "TOSA int8": lambda: _tosa("INT"),
    "XNNPACK": _xnnpack,
    "XNNPACK int8": lambda: _xnnpack(int8=True),
    "portable kernels": dict,
}


def _images(make: Callable[[], nn.Module]) -> Network:
    def network(_: int | None) -> Any:
        model, image = vision.build(make)
        # ExecuTorch cannot lower an input that is called `input`, as a Sequential's is.
        return nn.Sequential(collections.OrderedDict(net=model)).eval(), (image.contiguous(),), None

    return network


def _text(name: str, *, dynamic: bool = False) -> Network:
    def network(layers: int | None) -> Any:
        inner = models.hub_network(name, layers=layers)
        inputs = models.hub_inputs(inner, 1, models.TOKENS)
        length = {1: torch.export.Dim("length", min=2, max=128)}
        model = models.FirstOutput(inner, list(inputs)).eval()
        return model, tuple(inputs.values()), ((length, length),) if dynamic else None

    return network


def _encoder(depth: int) -> Network:
    return lambda layers: (*models.encoder(depth * (layers or 4), 64, 1000), None)


def _heavy(_: int | None) -> Any:
    return models.linear_stack(4)[0], (torch.ones(1, 4096),), None


class Row(NamedTuple):
    model: str
    network: Network
    backend: str

    @property
    def label(self) -> str:
        return f"{self.model}, {self.backend}"


_RESNET = "ResNet-50", _images(vision.resnet50)
_MOBILENET = "MobileNetV2", _images(vision.mobilenet_v2)
ROWS = {
    "resnet-tosa": Row(*_RESNET, "TOSA float"),
    "resnet-tosa-int8": Row(*_RESNET, "TOSA int8"),
    "mobilenet-tosa": Row(*_MOBILENET, "TOSA float"),
    "mobilenet-tosa-int8": Row(*_MOBILENET, "TOSA int8"),
    "mobilenet": Row(*_MOBILENET, "XNNPACK"),
    "mobilenet-v3": Row("MobileNetV3", _images(vision.mobilenet_v3), "XNNPACK"),
    "minilm": Row("MiniLM", _text(models.MINILM), "XNNPACK"),
    "minilm-dynamic": Row("MiniLM, dynamic length", _text(models.MINILM, dynamic=True), "XNNPACK"),
    "smollm": Row("SmolLM2-135M, dynamic length", _text(models.SMOLLM, dynamic=True), "XNNPACK"),
    "mobilenet-int8": Row(*_MOBILENET, "XNNPACK int8"),
    "mobilenet-portable": Row(*_MOBILENET, "portable kernels"),
    "weights": Row("268 MB in four layers", _heavy, "XNNPACK"),
    "tiny": Row("Three layers", lambda _: (*models.tiny(), None), "XNNPACK"),
    "shallow": Row("Built-in encoder, narrow", _encoder(1), "XNNPACK"),
    "deep": Row("The same, 10x as deep", _encoder(10), "XNNPACK"),
}


def prepare(name: str, layers: int | None, is_patched: bool) -> Callable[[Path], object]:
    if is_patched:  # before the imports, as in a script
        lowerkit.patch()
    for module in IMPORTS:
        importlib.import_module(module)
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e import quantize_pt2e

    options = BACKENDS[ROWS[name].backend]()
    quantizer = options.pop("quantizer", None)
    model, inputs, dynamic = ROWS[name].network(layers)
    export = functools.partial(torch.export.export, args=inputs, dynamic_shapes=dynamic)

    def lower(folder: Path) -> None:
        program = export(model)
        if quantizer is not None:
            observed = quantize_pt2e.prepare_pt2e(program.module(check_guards=False), quantizer)
            observed(*inputs)
            program = export(quantize_pt2e.convert_pt2e(observed))
        lowered = to_edge_transform_and_lower(program, **options).to_executorch()
        with (folder / "model.pte").open("wb") as file:
            lowered.write_to_file(file)

    return lower


def main(names: Sequence[str] = (), layers: int | None = None, rounds: int = 1) -> None:
    labels = {name: ROWS[name].label for name in names or ROWS}
    first_runs.print_table("A first lowering", prepare, labels, layers, rounds)


if __name__ == "__main__":
    first_runs.run_command("python -m benchmarks.lowering", ROWS, main)
