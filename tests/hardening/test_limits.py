"""Past each limit of docs/limits.md, the refusal is quick and needs little memory."""

import functools
import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch.onnx._internal.exporter._core import TorchTensor

import lowerkit
from lowerkit import ModelTooLargeError
from lowerkit._weights import stream
from lowerkit.higher_order_ops.map import map as map_
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit, test_unrolling
from onnx_export.test_program_save import program_of
from support.limits import memory_cap, refused, vast
from support.onnx_files import Computed
from support.programs import needs_replay


def test_the_cap_holds():
    with pytest.raises(MemoryError), memory_cap():
        bytes(10**9)


def test_a_tensors_rank_and_size():
    with refused(ValueError, "rank 65"):
        lowerkit.to_numpy(vast(*[1] * 65))
    with refused(OverflowError, "size in bytes"):
        lowerkit.to_numpy(vast(2**31, 2**31))
    with refused(ValueError, "1 to 64 bits"):
        lowerkit.pack(vast(2**40), 2**40)


def test_one_item_of_a_strided_array():
    items = np.broadcast_to(np.zeros(1, f"V{5 << 20}"), 1000)
    with refused(ValueError, "larger than the writer's buffer"):
        stream.write(io.BytesIO(), [items])


def test_a_traced_model_in_one_file():
    model = Computed(lambda model, x: model.table[x], table=vast(2**27, 8))
    with lowerkit.patched("onnx"), refused(ModelTooLargeError, "give a file path"):
        torch.onnx.export(model, (torch.tensor([0]),), io.BytesIO(), dynamo=False)


def test_a_program_in_one_file():
    program = program_of(TorchTensor(vast(2**30)))
    with lowerkit.patched("onnx"), refused(ModelTooLargeError, "give a file path"):
        program.save(io.BytesIO())


def header(number, size):
    """Of a protobuf field that has a length."""
    digits = [size >> shift & 0x7F | 0x80 for shift in range(0, 56, 7)]
    return bytes([number << 3 | 2, *digits, 0])


@pytest.mark.parametrize("depth", [34, 100_000])
def test_nested_subgraphs(depth, tmp_path):
    graph, node, attribute, subgraph = 7, 1, 5, 6
    numbers = [graph, *[node, attribute, subgraph] * depth]
    sizes = range(10 * len(numbers) - 10, -1, -10)
    (tmp_path / "m.onnx").write_bytes(b"".join(map(header, numbers, sizes)))
    with refused(ValueError, "nested more than 100"):
        DynamoOnnxHelper.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["m.json", "m.textproto", "m.onnxtxt"])
def test_nested_brackets(name, tmp_path):
    (tmp_path / name).write_text("{" * 10_000_000)
    with refused(ValueError, "nested more than 200"):
        DynamoOnnxHelper.load(tmp_path / name)


@pytest.mark.parametrize("pieces", [1, 3, 3000])
def test_a_model_without_its_weights(pieces, tmp_path):
    """The file is sparse."""
    doc_string, size = 6, (3 << 30) // pieces
    with open(tmp_path / "m.onnx", "wb") as file:
        for _ in range(pieces):
            file.write(header(doc_string, size))
            file.seek(size, io.SEEK_CUR)
        file.truncate()
    with refused(ValueError, "over 2 GiB even without its weights"):
        DynamoOnnxHelper.load(tmp_path / "m.onnx")


def test_embedded_weights(tmp_path):
    model = kit.model_of("() => (uint8[N] y) { y = Identity(w) }")
    weight = model.graph.initializer.add(name="w", data_type=2, dims=[2**31], data_location=1)
    weight.external_data.add(key="location", value="weights")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with open(tmp_path / "weights", "wb") as file:
        file.truncate(2**31)
    with refused(ModelTooLargeError, "save it with external data"):
        DynamoOnnxHelper.load(tmp_path / "m.onnx").save(tmp_path / "out.onnx", external_data=False)


@pytest.mark.parametrize(
    "message", [text for text in test_unrolling.REFUSED if "more than" in text]
)
def test_what_unrolling_adds(message):
    editor = DynamoOnnxHelper(test_unrolling.REFUSED[message]())
    with refused(ValueError, message):
        editor.unroll_function("F")


def test_a_sparse_constant_is_not_made_dense():
    model = kit.model_of("() => (float[N] y) { k = Constant<value_int = 0>()  y = Neg(k) }")
    parts = (ir.to_proto(ir.tensor(part)) for part in ([1.0], [7]))
    sparse = onnx.helper.make_sparse_tensor(*parts, [2**40])
    model.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))
    with memory_cap():
        DynamoOnnxHelper(model).convert_constants_to_initializers()
    assert kit.ops(model.graph) == ["Constant", "Neg"]


def test_shape_inference_gives_way():
    model = test_unrolling.doubling(60)
    model.graph.node.insert(0, onnx.helper.make_node("Shape", ["x"], ["s"]))
    model.graph.node[1].input[0] = "s"
    with memory_cap():
        DynamoOnnxHelper(model).remove_function("Shape", 0, 0)
    assert kit.ops(model.graph) == ["F"]


@needs_replay
@pytest.mark.parametrize("depth", [10, 100_000, "endless"])
def test_nested_arguments_of_a_traced_call(depth):
    from lowerkit._tracing import keys, nodes

    def nested(depth):
        return functools.reduce(lambda inner, _: [inner, inner], range(depth), 1)

    arguments = [] if depth == "endless" else nested(depth)
    if depth == "endless":
        arguments += [arguments] * 100
    for given, is_taken in (nested(9), True), (arguments, False):
        assert (keys.key_writer()(given, None, None)[0] is not None) == is_taken
        assert nodes.are_plain(given, {}) == is_taken


@pytest.mark.parametrize("depth", [201, 100_000])
def test_a_pytrees_depth(depth):
    tree = rows = torch.ones(2)
    for _ in range(depth):
        tree = [tree, tree]
    for body, xs in (lambda row: row, tree), (lambda row: tree, rows):
        with refused(RecursionError, "more than 200 levels"):
            map_(body, xs)
