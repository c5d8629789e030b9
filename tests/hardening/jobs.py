"""Small jobs that reach each target through its host's own entry points.

A maker takes a folder and does the set-up. What it returns can be called again and again. It
imports any host that some environments lack.
"""

import importlib
import io
import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from onnxruntime.transformers import dynamo_onnx_helper
from torch import nn

import lowerkit
from hardening.savers import editing_saver, program_saver, tracing_saver
from onnx_edit import kit
from onnx_io import kit as io_kit
from opset13 import oracle
from support import hosts, listing, maps


def saved_files(saver):
    def make(folder):
        save = saver(folder)

        def run():
            with tempfile.TemporaryDirectory(dir=folder) as output:
                save(f"{output}/m.onnx")
                return listing(Path(output))

        return run

    return make


def repeated_layers():
    """The second block is replayed. Returns the model, its inputs and its dynamic axes."""
    blocks = (layer for _ in range(2) for layer in (nn.Linear(24, 24), nn.GELU()))
    return nn.Sequential(*blocks).eval(), (torch.ones(3, 2, 24),), ({0: torch.export.Dim.DYNAMIC},)


def default_exporter(folder):
    model, inputs, axes = repeated_layers()

    def run():
        program = torch.onnx.export(model, inputs, dynamic_shapes=axes, verbose=False)
        program.save(file := io.BytesIO())
        return file.getvalue()

    return run


def decomposed_program(folder):
    model, inputs, axes = repeated_layers()

    def run():
        program = torch.export.export(model, inputs, dynamic_shapes=axes).run_decompositions()
        return str(program.graph), [str(node.meta.get("val")) for node in program.graph.nodes]

    return run


def xnnpack_lowering(folder):
    from support import lowerings

    model, inputs, _ = repeated_layers()
    model.append(nn.Linear(24, 3000))  # large enough to be lent
    return lambda: list(lowerings.whole(torch.export.export(model, inputs)))[-1].buffer


def operators(folder):
    module, x = oracle.Probed(lambda x: x.softmax(0).split(2), probed=False), torch.ones(5)
    return lambda: oracle.export_module(module, (x,))


def onnx_functions(folder):
    onnx.save(io_kit.plain(), source := folder / "plain.onnx")

    def save(path):
        model = onnx.shape_inference.infer_shapes(onnx.load(source))
        onnx.checker.check_model(model)
        onnx.save(model, path)

    return save


def edits(folder):
    original = kit.weighty_model().SerializeToString()

    def run():
        helper = dynamo_onnx_helper.DynamoOnnxHelper(onnx.ModelProto.FromString(original))
        helper.unroll_function("F")
        helper.remove_dropout_layer()
        helper.convert_constants_to_initializers()
        helper.update_edges({"a": "b2"})
        helper.clear_metadata()
        helper.convert_precision("float16")
        helper.keep_outputs(["y"])
        return helper.model.model.SerializeToString()

    return run


def tosa_constants(folder):
    from executorch.backends.arm import process_node

    from support import tosa_graphs

    program = tosa_graphs.Program()
    for weight in (torch.randn(40, 50).T, torch.randn(3), torch.randn(900).bfloat16()):
        program.add(weight)
    return lambda: program.serialized(process_node)


def tosa_lowering(folder):
    from support import tosa_graphs

    model, inputs = nn.Conv2d(8, 16, 3).eval(), (torch.randn(1, 8, 4, 4),)
    return lambda: tosa_graphs.lowered(torch.export.export(model, inputs), "TOSA-1.0+FP")[0]


def nnapi_model(folder):
    from torch.backends._nnapi import serializer as nnapi

    from nnapi import conversion

    x = conversion.sample(1, 4, 5, 5)
    layer = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 2))
    module = conversion.frozen(layer, x)

    def run():
        model, weights, *rest = nnapi.serialize_model(module, [x])
        return model.tobytes(), [weight.numpy().tobytes() for weight in weights], rest

    return run


def mapped_rows(folder):
    stock = importlib.import_module("torch._higher_order_ops.map")
    model, x = maps.Model(maps.trees, stock.map), torch.randn(20, 2)
    return lambda: [leaf.tolist() for leaf in maps.tensors(model(x))]


def conversions(folder):
    small, large = torch.randn(8, 8), torch.randint(16, (1500, 1500), dtype=torch.int8)
    return lambda: (
        lowerkit.to_numpy(small, (1, 0)).tobytes(),
        lowerkit.to_numpy(small, dtype=torch.bfloat16).tobytes(),
        lowerkit.to_numpy(large, (1, 0))[::100].tobytes(),
        lowerkit.pack(large[:50], 5),
    )


class Job(NamedTuple):
    hook: str | None  # None for what works without a patch
    maker: object
    is_slow: bool = False  # it runs the host's whole compiler
    is_for_threads: bool = True  # otherwise stock fails in two threads

    def make(self, folder):
        torch.manual_seed(0)
        return self.maker(folder)


_ALL_JOBS = {
    "traced export": Job("torchscript_export", saved_files(tracing_saver)),
    "saved program": Job("onnx_save", saved_files(program_saver)),
    "default exporter": Job("onnx_export", default_exporter, is_slow=True),
    "decomposed program": Job("replay", decomposed_program, is_slow=True, is_for_threads=False),
    "XNNPACK lowering": Job("retrace", xnnpack_lowering, is_slow=True, is_for_threads=False),
    "operators": Job("opset13_rules", operators),
    "onnx's functions": Job("model_save", saved_files(onnx_functions)),
    "edits": Job("helper_methods", edits),
    "edited file": Job(None, saved_files(editing_saver)),
    "TOSA constants": Job("arm_nodes", tosa_constants),
    "TOSA lowering": Job("arm_nodes", tosa_lowering, is_slow=True, is_for_threads=False),
    "NNAPI": Job("nnapi_serialize", nnapi_model),
    "map": Job("map_loop", mapped_rows),
    "tensors": Job(None, conversions),
}
_SERVING = {None, *(hook.name for hooks in hosts.TARGETS.values() for hook in hooks)}
JOBS = {name: job for name, job in _ALL_JOBS.items() if job.hook in _SERVING}
