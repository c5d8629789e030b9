"""A failure at any allocation, read or write gives its exception or the right result, leaks
nothing, and leaves old files whole. These need the build of `make test-sanitized`."""

import collections
import types

import ml_dtypes
import numpy as np
import onnx_ir
import onnx_ir as ir
import pytest
import torch
import tosa_serializer
from onnxscript import opset18
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.onnx._internal.exporter import _building
from torch.onnx._internal.torchscript_exporter import jit_utils

import lowerkit
from hardening.faults import FAILED, Fault, sweep
from hardening.savers import SAVERS
from lowerkit import _C
from lowerkit._hooks.contract import export_scope
from lowerkit._tracing import nodes as fx_nodes
from lowerkit._tracing.keys import key_writer
from lowerkit._weights import stream
from lowerkit._weights.lent_bytes import LentBytes
from lowerkit.arm import serializer
from lowerkit.higher_order_ops import map as maps
from lowerkit.nnapi._convert.records import Records
from lowerkit.onnx._dynamo.ir_objects import HOST as IR_HOST
from lowerkit.onnx._fixes import calls
from lowerkit.onnx._opset13 import interpreter
from nnapi import conversion
from onnx_edit import kit
from onnx_export.random_graphs import random_model
from support import listing
from support.maps import Pair, tensors

MEMORY, OBJECT, THREAD, WRITE, READ, SIGNAL, SHORT = Fault
# The work must get past these.
HARMLESS = THREAD, SIGNAL, SHORT


def assert_withstands(faults, work, summary=lambda result: result, watched=()):
    """Each of the faults must come at least once."""
    expected = summary(work())
    for fault in faults:
        outcomes = sweep(fault, work, lambda r: r is FAILED or summary(r) == expected, watched)
        assert outcomes["survived" if fault in HARMLESS else "raised"], fault.name


def square(side, dtype="f4"):
    return (np.arange(side * side) % 251).astype(dtype).reshape(side, side)


@pytest.mark.parametrize("dtype", [None, ml_dtypes.bfloat16])
def test_a_permutation_on_several_threads(dtype):
    source = square(1536)  # enough for threads, and at a stride that needs a stage
    lowerkit.set_num_threads(3)
    needs_stage = dtype is not None or _C.CPU_TIER != "portable"
    assert_withstands(
        [OBJECT, THREAD, *[MEMORY] * needs_stage],
        lambda: lowerkit.to_numpy(source, (1, 0), dtype=dtype),
        bytes_of,
        [source, source.dtype],
    )


def bytes_of(array):
    return array.tobytes()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_small_torch_tensor(order):
    source = torch.randn(100, 100)
    watched = source, source.untyped_storage(), np.dtype("f4")
    assert_withstands([OBJECT], lambda: lowerkit.to_numpy(source, order), bytes_of, watched)


def test_packing():
    source = square(100, "u1") % 16
    assert_withstands([MEMORY, OBJECT], lambda: lowerkit.pack(source, 4, (1, 0)), watched=[source])


def test_a_tensors_reach():
    assert_withstands([OBJECT], lambda: _C.reach((300, 2), (2, 1), 5))


def test_a_checksum():
    source = square(99, "u1")
    assert_withstands([OBJECT], lambda: _C.checksum(source, 0), watched=[source])


@pytest.fixture
def segments(tmp_path):
    """Of each kind, and large enough for the writer to share them among its threads."""
    (tmp_path / "source").write_bytes(content := square(450).tobytes())
    with open(tmp_path / "source", "rb") as file:
        packed = stream.Packed(square(99, "u1").T, 8, 0, 255)
        whole_file = stream.FileRange(file.fileno(), 3, len(content) - 3)
        yield [b"head", square(750).T, packed, whole_file, square(300), memoryview(b"tail")]


@pytest.mark.parametrize("threads", [1, 3])
def test_segments_to_a_file(segments, threads, tmp_path):
    def write():
        with open(tmp_path / "out", "wb") as file:
            return stream.write(file.fileno(), segments, lambda written: None)

    lowerkit.set_num_threads(threads)
    faults = [fault for fault in Fault if fault != THREAD or threads > 1]
    assert_withstands(faults, write, lambda size: (size, (tmp_path / "out").read_bytes()), segments)


def test_segments_to_memory(segments):
    segments[1:4] = square(99).T, segments[2], segments[3]._replace(size=5000)

    def write():
        pieces = []
        _C.write(pieces.append, segments, None, 1)
        return b"".join(pieces), stream.join(segments)

    assert_withstands([MEMORY, OBJECT, READ, SIGNAL, SHORT], write, watched=segments)


@pytest.mark.parametrize("has_old_files", [True, False])
@pytest.mark.parametrize("saver", SAVERS)
def test_old_files_stay_whole(saver, has_old_files, tmp_path):
    (folder := tmp_path / "out").mkdir()
    with lowerkit.patched("onnx"):
        save = saver(tmp_path)
        save(folder / "m.onnx")
        new = listing(folder)
        old = {name: f"the old {name}".encode() for name in new if has_old_files}

        def check(result):
            found = listing(folder)
            for name in found:
                (folder / name).unlink()
            for name, content in old.items():
                (folder / name).write_bytes(content)
            return found == (old if result is FAILED else new)

        check(None)
        for fault in (MEMORY, OBJECT, WRITE) if has_old_files else (WRITE,):
            outcomes = sweep(fault, lambda: save(folder / "m.onnx"), check)
            assert outcomes["raised"], fault.name


def test_scanning_a_model(tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx")
    with open(path, "rb") as file:
        arguments = file.fileno(), path.stat().st_size, bytes(16), 1024
        assert_withstands([MEMORY, OBJECT, READ, SIGNAL, SHORT], lambda: _C.onnx_scan(*arguments))


@pytest.mark.parametrize("cap", [2**31 - 1, 10])
def test_a_tosa_flatbuffer(cap):
    graph, weight = serializer.TosaSerializer("", fb_size_cap=cap), square(40, "i1")
    for name in "abc":
        payload = stream.Payload(name, weight.size, lambda: [weight.T])
        serializer.add_constant(graph, weight.shape, tosa_serializer.DType.INT8, payload)
    assert_withstands([MEMORY, OBJECT], graph.serialize, watched=[weight])
    assert graph._deferred, "the splice fell back"


class Variety(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.linear = nn.Conv2d(4, 4, 3), nn.Linear(6, 80)

    def forward(self, x):
        left, right = self.convolve(x).relu().chunk(2, 1)
        y = nn.functional.interpolate(torch.cat([right * 2, left + 1], 1), scale_factor=2.0)
        return self.linear(y).softmax(-1), nn.functional.max_pool2d(y, 2).flatten(1)


@pytest.mark.parametrize("case", ["fixed", "flexible", "refused"])
def test_an_nnapi_model(case):
    x = conversion.sample(1, 4, 5, 5, nhwc=case == "fixed")
    function = (lambda x: x.erf().cumsum(0)) if case == "refused" else Variety()
    module, records = conversion.frozen(function, x), Records(use_int16=False)
    result = records.walk(
        module, module.graph, [x if case == "fixed" else conversion.flexible(x, 0)]
    )
    tables = tuple(records.values), tuple(records.inputs), tuple(records.nodes)
    assert bool(_C.nnapi_lower(*tables, result, 1)[0]) == (case == "refused")
    constants = [v for v in tables[0] if type(v) is tuple and v and type(v[0]) is np.ndarray]
    parts = [part for record in constants for part in (record, record[0], record[-1])]

    def summary(answer):
        problems, lowered = answer
        blob, weights, *rest = lowered or (None, ())
        arrays = [lowerkit.to_numpy(w[0] if type(w) is tuple else w) for w in weights]
        return problems, blob, rest, list(map(bytes_of, arrays))

    assert_withstands([MEMORY, OBJECT], lambda: _C.nnapi_lower(*tables, result, 1), summary, parts)


def constant(g, value):
    return g.op("Constant", value_t=torch.tensor(value))


# Between them they use each kind of step.
LOWERINGS = {
    "aten::softmax": lambda g, x: (x, constant(g, 1), constant(g, 7)),
    "aten::unbind": lambda g, x: (x, 0, 2),
    "aten::tile": lambda g, x: (x, constant(g, [2])),
    "aten::where": lambda g, x: (x, x, x, None),
}


@pytest.mark.parametrize("operator", LOWERINGS)
def test_a_lowering(operator):
    matrix = torch.TensorType.get().with_dtype(torch.float32).with_sizes([None, 4])

    def lower():
        # Shape inference keeps notes in a global, until it is run on a whole graph.
        torch._C._jit_pass_onnx_graph_shape_type_inference(graph := torch.Graph(), {}, 13)
        x = graph.addInput("x").setType(matrix)
        g = jit_utils.GraphContext(graph, graph.block(), 13, None, {}, {}, set())
        _C.opset_lower(interpreter.HOST, g, operator, LOWERINGS[operator](g, x), [])
        return str(graph)

    assert_withstands([OBJECT], lower, watched=[*interpreter.HOST_PARTS.values()])


def test_a_fix():
    class Floor(torch.nn.Module):
        def forward(self, x):
            return x // x

    program = torch.export.export(Floor(), (torch.ones(2),))
    [node] = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.floor_divide.default
    )
    number = [name for name, _, _ in _C.fix_list()].index("floor_division")

    def lower():
        x = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape([2]))
        call = calls.Call(node, None, 18, [x, x], {}, _building.OpRecorder(opset18, {}))
        assert _C.fix_apply(number, call, call._arguments()) is not None
        return [each.op_type for each in call.recorder.nodes]

    assert_withstands([OBJECT], lower)
    assert_withstands([OBJECT], _C.fix_list)


@pytest.mark.parametrize("rows", [3, 20])
def test_a_map(rows):
    xs = {
        "a": torch.randn(rows, 2),
        "b": Pair(torch.ones(rows), collections.deque([torch.ones(rows)])),
    }

    def body(row, scale):
        return {"same": row["b"], "new": [row["a"] * scale, 1000, None]}

    def summary(tree):
        return [leaf.tolist() for leaf in tensors(tree)]

    scale = torch.tensor(2.0)
    assert_withstands(
        [OBJECT], lambda: maps.map(body, xs, scale), summary, [body, scale, xs, *tensors(xs)]
    )


def test_stacking_and_flattening():
    trees = [{"a": torch.ones(2), "b": (1000, None)}] * 2
    assert_withstands([OBJECT], lambda: maps._stack_pytree(trees), repr, tensors(trees)[:1])
    assert_withstands([OBJECT], lambda: _C.map_flatten(maps.HOST, trees), repr, [*trees])


def test_encoding_onnx_nodes():
    nodes = tuple(random_model(0).graph)
    weight = onnx_ir.Value(name="w", const_value=onnx_ir.tensor([1.0, 2.0]))
    watched = [weight, *nodes, *(value for node in nodes for value in node.outputs)]

    def encode():
        keys = [_C.ir_node_key(IR_HOST, 20, node, {}) for node in nodes[:4]]
        initializer = _C.ir_initializer(IR_HOST, weight, weight.const_value.numpy(), False)
        return keys, initializer, _C.ir_graph_nodes(IR_HOST, nodes, 0)

    assert_withstands([MEMORY], encode, watched=watched)


def test_the_key_of_a_call():
    """It outgrows the words and the operands that the writer holds in line.

    A tensor that fails to give its shape has no key, which sends the call to stock.
    """
    with torch._subclasses.FakeTensorMode():
        many = [torch.empty(1), 2**70, "name", *[1000] * 300]
    key_of = key_writer()
    key = key_of(many, None, None)[0]
    assert key
    assert_withstands(
        [OBJECT], lambda: key_of(many, None, None)[0], lambda found: found or key, many
    )


def test_adding_a_node():
    node = torch.fx.Graph().placeholder("x")
    value = types.SimpleNamespace(data=[1000], proxy=torch.fx.Proxy(node))
    arguments = (value, [value, (2000,)]), {"other": value}

    def split():
        return fx_nodes.split_values(types.SimpleNamespace, "proxy", arguments)

    def take():
        tables = {"input": 0}, set(), {}
        return [_C.take_name(*tables, name) for name in ("add", "add", "add_700", "input")], tables

    assert_withstands([OBJECT], split, watched=[node, value, value.data, value.proxy])
    assert_withstands([OBJECT], take)


def test_lending_a_buffer():
    data = LentBytes(np.arange(4, dtype=np.uint8))
    assert_withstands([OBJECT], lambda: bytes(memoryview(data)), watched=[data, data.memory])


def test_taking_names():
    def take():
        names = torch.fx.graph._Namespace()
        return _C.take_names(names, names._used_names, names._base_count, ("mul",) * 3)

    assert_withstands([OBJECT], take)


def test_arithmetic_on_sizes():
    import torch.export._trace

    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv())
    rows, columns = (s.node for s in mode.from_tensor(torch.ones(2, 3), static_shapes=False).shape)
    with lowerkit.patched("export"), export_scope():
        assert_withstands(
            [OBJECT], lambda: rows.mul(columns), lambda size: size._expr, [rows, columns]
        )


def test_making_a_host():
    parts = interpreter.HOST_PARTS
    assert_withstands([OBJECT], lambda: _C.opset_host(parts), type, [*parts.values()])
