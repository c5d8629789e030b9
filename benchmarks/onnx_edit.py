"""DynamoOnnxHelper's edits beside stock and other tools: in memory, and from file to file."""

import gc
import io
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxoptimizer
import onnxruntime
import onnxslim.third_party.onnx_graphsurgeon as surgeon
from onnx import ModelProto, numpy_helper
from onnx_ir.passes import common
from onnxruntime.transformers.dynamo_onnx_helper import DynamoOnnxHelper as StockHelper
from onnxslim.core.optimization.dead_node_elimination import dead_node_elimination
from onnxslim.third_party.onnx_graphsurgeon.logger.logger import G_LOGGER

import lowerkit
from benchmarks import harness
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper

Edit = Callable[[ModelProto], object]

CONVERT, FOLD = "convert_constants_to_initializers", "fold_transpose_initializers"
OTHERS = ("stock", "onnx_ir", "onnxoptimizer", "onnxslim")
NODES = 9000
SECONDS_PER_CELL = 1.0

BLOCK = """
    k{0} = Constant<value = float {{2}}>()  s{0} = Mul(h{0}, k{0})  t{0} = Transpose(w{0})
    m{0} = MatMul(s{0}, t{0})  d{0} = Dropout(m{0})  b{0} = Constant<value = float {{1}}>()
    a{0} = Add(d{0}, b{0})  c{0} = Constant<value = float {{0}}>()  h{1} = Max(a{0}, c{0})
"""


def chain(nodes: int, in_function: bool = False) -> ModelProto:
    """Blocks of nine nodes and a head. A third are Constants, as in TorchScript's exports."""
    blocks = nodes // 9
    body = "".join(BLOCK.format(index, index + 1) for index in range(blocks))
    body += f"y = lib.Linear_lm_head(w0, w0, h{blocks})"
    weights = [f"w{index}" for index in range(blocks)]
    imports, arguments = 'opset_import: ["": 18, "lib": 1]', ", ".join(["h0", *weights])
    functions = ["Linear_lm_head (a, b, c) => (d) { d = Concat<axis = 1>(c, c) }"]
    if in_function:
        functions.append(f"Body ({arguments}) => (y) {{ {body} }}")
        body = f"y = lib.Body({arguments})"
    graph = f"<ir_version: 10, {imports}> main (float[4,4] h0) => (float[4,8] y) {{ {body} }}"
    model = onnx.parser.parse_model(f'\n<domain: "lib", {imports}> '.join([graph, *functions]))
    eye = np.eye(4, dtype=np.float32)
    model.graph.initializer.extend(numpy_helper.from_array(eye, name) for name in weights)
    for node in model.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="model.py:1 in forward")
    return model


def through_ir(edit: Callable[[Any], object]) -> Edit:
    def run(model: ModelProto) -> ModelProto:
        edit(converted := onnx_ir.from_proto(model))
        return onnx_ir.to_proto(converted)

    return run


def through_slim(edit: Callable[[Any], object]) -> Edit:
    def run(model: ModelProto) -> ModelProto:
        onnxruntime.set_default_logger_severity(3)
        G_LOGGER.severity = G_LOGGER.ERROR
        edit(graph := surgeon.import_onnx(model))
        return surgeon.export_onnx(graph.cleanup())

    return run


def optimizer(name: str) -> Edit:
    return lambda model: onnxoptimizer.optimize(model, [name])


def helpers(method: str, *arguments: Any) -> dict[str, Edit]:
    kinds = {"lowerkit": DynamoOnnxHelper, "stock": StockHelper}
    return {n: lambda m, k=kind: getattr(k(m), method)(*arguments) for n, kind in kinds.items()}


def add_many(kind: type, count: int) -> Edit:
    def run(model: ModelProto) -> None:
        editor, values = kind(model), np.ones(4, np.float32)
        for index in range(count):
            editor.add_initializer(f"new{index}", onnx.TensorProto.FLOAT, [4], values)

    return run


def rivals(nodes: int) -> dict[str, dict[str, Edit]]:
    """Each tool takes a ModelProto and ends with one."""
    lift = common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
    return {
        CONVERT: helpers(CONVERT)
        | {
            "onnx_ir": through_ir(lift),
            "onnxoptimizer": optimizer("extract_constant_to_initializer"),
            "onnxslim": through_slim(
                lambda graph: graph.fold_constants(should_exclude_node=lambda node: True)
            ),
        },
        "remove_dropout_layer": helpers("remove_dropout_layer")
        | {
            "onnxoptimizer": optimizer("eliminate_nop_dropout"),
            "onnxslim": through_slim(dead_node_elimination),
        },
        FOLD: {
            "lowerkit": DynamoOnnxHelper.fold_transpose_initializers,
            "stock": through_ir(StockHelper.fold_transpose_initializers),
            "onnxslim": through_slim(lambda graph: graph.fold_constants()),
        },
        "unroll_function": helpers("unroll_function", "Body")
        | {"onnx_ir": through_ir(common.InlinePass(lambda function: function.name == "Body"))},
        "clear_metadata": helpers("clear_metadata")
        | {"onnx_ir": through_ir(common.ClearMetadataAndDocStringPass())},
        "update_edges": helpers("update_edges", {f"m{n}": f"p{n}" for n in range(nodes // 9)}),
        "remove_function": helpers("remove_function", "Add", 0, 0),
        "remove_lm_head_layer": helpers("remove_lm_head_layer"),
        "add_initializer": {
            "lowerkit": add_many(DynamoOnnxHelper, nodes // 9),
            "stock": add_many(StockHelper, nodes // 9),
        },
    }


def milliseconds(edits: dict[str, Edit], model: ModelProto) -> dict[str, float]:
    """Median CPU times, in turns and on fresh copies. A slow tool gets fewer rounds."""
    serialized, times = model.SerializeToString(), {name: [] for name in edits}
    for _ in range(7):
        for name, edit in edits.items():
            if sum(times[name]) < SECONDS_PER_CELL:
                copy = ModelProto.FromString(serialized)
                gc.collect()
                start = time.process_time()
                edit(copy)
                times[name].append(time.process_time() - start)
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}


def exported(name: str, target: Any) -> None:
    import torch

    from benchmarks import models

    model, inputs = models.encoder(120, 16, 100) if name == "deep" else models.load(name)
    with lowerkit.patched("onnx"), warnings.catch_warnings(action="ignore"):
        # Without folding, each Linear keeps its Transpose.
        torch.onnx.export(model, inputs, target, dynamo=False, do_constant_folding=False)


def in_memory_rows() -> Iterator[list[str]]:
    exported("deep", buffer := io.BytesIO())
    real = ModelProto.FromString(buffer.getvalue())
    cases = [(f"{CONVERT}, an export of {len(real.graph.node):,} nodes", CONVERT, real)]
    cases += ((name, name, chain(NODES, name == "unroll_function")) for name in [*rivals(0)][1:])
    for label, name, model in cases:
        times = milliseconds(rivals(NODES)[name], model)
        ours = times["lowerkit"]
        cells = [f"{times[n]:,.0f} ({times[n] / ours:.2f}x)" if n in times else "" for n in OTHERS]
        yield [label, f"{ours:.0f}", *cells]


def growth_rows() -> Iterator[list[str]]:
    sizes = NODES, 10 * NODES
    graphs = {(size, inside): chain(size, inside) for size in sizes for inside in (False, True)}
    for name in rivals(0):
        small, large = (
            milliseconds({"": rivals(n)[name]["lowerkit"]}, graphs[n, name == "unroll_function"])[
                ""
            ]
            for n in sizes
        )
        yield [name, f"{small:.0f}", f"{large:.0f}", f"{large / small:.1f}x"]


def prepare(tool: str, source: str, method: str) -> Callable[[Path], object]:
    def ours(target: Path) -> None:
        editor = DynamoOnnxHelper.load(source)
        getattr(editor, method)(*[editor] * (method == FOLD))
        editor.save(target)

    def stock_fold(target: Path) -> None:
        StockHelper.fold_transpose_initializers(model := onnx_ir.load(source))
        onnx_ir.save(model, target)

    def other(target: Path) -> None:
        model = onnx.load(source)
        onnx.save(edit(model) or model, target)

    edit = rivals(0)[method].get(tool)
    special = {"copy": lambda target: shutil.copyfile(source, target), "lowerkit": ours}
    run = special.get(tool, stock_fold if (tool, method) == ("stock", FOLD) else other)
    return lambda folder: run(folder / "model.onnx")


def file_rows(source: Path, method: str) -> Iterator[list[str]]:
    """The tools that hold the weights run one after the other, to fit in memory."""

    def measured(tools: list[str], rounds: int) -> dict[str, list[harness.Result]]:
        entries = {tool: harness.Rival(prepare, (tool, str(source), method)) for tool in tools}
        return harness.run_in_turns(entries, rounds)

    results = measured(["copy", "lowerkit"], 15)
    for tool in [tool for tool in OTHERS if tool in rivals(0)[method]]:
        results |= measured([tool], 3 if tool == "stock" else 1)
    ours = harness.median_seconds(results["lowerkit"])
    for tool, runs in results.items():
        seconds = harness.median_seconds(runs)
        yield [method, tool, f"{seconds:.2f}", f"{seconds / ours:.2f}x", harness.highest_peak(runs)]


def in_memory() -> None:
    header = ["Edit", "lowerkit", *OTHERS]
    harness.print_table(f"Edits of {NODES:,} nodes in memory, ms", header, in_memory_rows())


def growth() -> None:
    header = ["Edit", f"{NODES:,} nodes", f"{10 * NODES:,} nodes", "Growth"]
    harness.print_table("Ten times the nodes, ms", header, growth_rows())


def file_to_file() -> None:
    from benchmarks import models

    with tempfile.TemporaryDirectory() as folder:
        exported(models.BERT, str(source := Path(folder) / "bert.onnx"))
        harness.print_table(
            f"BERT-base from file to file, {source.stat().st_size / 1e6:.0f} MB",
            ["Edit", "Tool", "Seconds", "Of lowerkit's time", "Extra peak MB"],
            (row for method in (CONVERT, FOLD) for row in file_rows(source, method)),
        )


def main() -> None:
    in_memory()
    growth()
    file_to_file()
