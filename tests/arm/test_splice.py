"""Stubs grow into the flatbuffer that the serializer would have built around the real data."""

import random
import re
import struct

import numpy as np
import pytest
import torch
import tosa_serializer as ts
from executorch.backends.arm import process_node as stock
from tosa.TosaGraph import TosaGraph

import lowerkit
from lowerkit import _C
from lowerkit._weights import stream
from lowerkit.arm import serializer
from support import served_by
from support.hosts import needs
from support.tosa_graphs import Program, stored

# By a word of the parameter's annotation. The first that matches counts.
ARGUMENTS = {
    "list": [1, 2, 3],
    "Sequence": [1, 2, 3],
    "str": "text",
    "bool": True,
    "DType": ts.DType.FP16,
    "Nan": ts.NanPropagationMode.IGNORE,
    "Resize": ts.ResizeMode.BILINEAR,
    "Rounding": ts.RoundingMode.DOUBLE_ROUND,
    "BlockSize": ts.BlockSize.BLOCK_SIZE_32,
    "Op": ts.Op.ABS,
    "int": 3,
    "SupportsInt": 3,
}
KINDS = sorted(name for name in vars(ts.TosaSerializerAttribute) if name.endswith("Attribute"))
NEWER_SERIALIZER = needs("tosa-tools>=2026.5", "earlier ones lack the method")


def attribute(kind):
    made = ts.TosaSerializerAttribute()
    setter = getattr(made, kind)
    declaration = re.search(r"\(self: [\w.]+(.*)\) ->", setter.__doc__)[1]
    annotations = re.findall(r", \w+: ([^=,]+)", declaration)
    setter(*(next(v for word, v in ARGUMENTS.items() if word in text) for text in annotations))
    return made


def add_ours(graph, name, data):
    payload = stream.Payload(name, data.size, lambda: [data])
    serializer.add_constant(graph, [data.size], ts.DType.INT8, payload)


def add_stock(graph, name, data):
    graph.addConst([data.size], ts.DType.INT8, data, name=name)


def build(graph, add, seed, kinds=KINDS):
    """Regions with every kind of table, between constants of every length modulo 64."""
    rng = np.random.default_rng(seed)
    for region in range(3):
        if region:
            graph.startRegion(f"region {region}")
            graph.currRegion.addBasicBlock(f"block {region}")
        for index, kind in enumerate(kinds[region::3]):
            name = f"{kind}{'x' * int(rng.integers(8))}"
            add(graph, name, rng.integers(-128, 128, rng.integers(900, 1400), np.int8))
            graph.addConst([2], ts.DType.SHAPE, [index, 2], name=f"{name} shape")
            result = graph.currRegion.currBasicBlock.addTensor(f"{name} out", [1], ts.DType.FP32)
            location = ts.TosaOpLocation("here") if index % 2 else None
            graph.addOperator(ts.Op.ABS, [name], [result.name], attribute(kind), location)
            graph.addOutputTensor(result)
    return graph


def spliced(graph):
    blob = graph.serialize()
    assert graph._deferred, "the splice fell back"
    return blob


@pytest.mark.parametrize("cap", [2**31 - 1, 50_000, 10])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=NEWER_SERIALIZER), 2])
def test_every_table_in_several_regions(seed, cap):
    graphs = [cls("", fb_size_cap=cap) for cls in (ts.TosaSerializer, serializer.TosaSerializer)]
    for graph in graphs if seed == 1 else ():
        graph.setExperimentalDevVersion()
    expected = build(graphs[0], add_stock, seed).serialize()
    assert spliced(build(graphs[1], add_ours, seed)) == spliced(graphs[1]) == expected
    is_outside = TosaGraph.GetRootAs(expected, 0).Regions(0).Blocks(0).Tensors(0).Offset() > 1
    assert is_outside == (cap < 2**31 - 1)


def test_the_data_moves_outside_as_soon_as_the_cap_is_passed():
    program = Program()
    program.add(torch.randn(1000))
    program.add(torch.randn(777))
    version = {"targetMinor": 0, "targetDraft": False}
    inside = program.serialized(stock, **version)
    outside = program.serialized(stock, fb_size_cap=5000, **version)
    with served_by("arm_nodes"):
        assert program.serialized(stock, fb_size_cap=len(inside), **version) == inside
        assert program.serialized(stock, fb_size_cap=len(inside) - 1, **version) == outside


def test_a_repeated_name_keeps_the_first_data():
    graphs = {add_ours: serializer.TosaSerializer(""), add_stock: ts.TosaSerializer("")}
    for add, graph in graphs.items():
        for value in (1, 2):
            add(graph, "twice", np.full(2000, value, np.int8))
    assert stored(spliced(graphs[add_ours])) == stored(graphs[add_stock].serialize())


def test_data_that_the_caller_sets_on_a_stub_is_kept():
    graph = serializer.TosaSerializer("")
    for name in "ab":
        add_ours(graph, name, np.ones(2000, np.int8))
    graph.currRegion.currBasicBlock.tensors["a"].data = np.full(2000, 2, np.int8)
    assert [data for *_, data in stored(graph.serialize())] == [b"\2" * 2000, b"\1" * 2000]


def test_offsets_past_2_gib_are_right():
    graph, size = serializer.TosaSerializer(""), 3 << 29
    for name in "abc":
        serializer.add_constant(graph, [1], ts.DType.INT8, stream.Payload(name, size, list))
    head = bytes(graph._spliced()[0])
    tensors = map(TosaGraph.GetRootAs(head, 0).Regions(0).Blocks(0).Tensors, range(3))
    places = [(tensor.Offset(), tensor.Size()) for tensor in tensors]
    assert places == [(len(head) + index * size, size) for index in range(3)]


@NEWER_SERIALIZER
def test_saving_to_a_file_writes_the_real_data(tmp_path):
    graph = build(serializer.TosaSerializer(""), add_ours, 0, KINDS[:3])
    expected = graph.serialize()
    graph.saveFileTosaFlatbuffer(str(tmp_path / "graph.tosa"))
    assert (tmp_path / "graph.tosa").read_bytes() == expected


def skeleton_and_sizes(cap=2**31 - 1):
    graph = build(serializer.TosaSerializer("", fb_size_cap=cap), add_ours, 0, KINDS[:6])
    sizes = tuple(deferred.data.size for deferred in graph._deferred)
    return bytearray(ts.TosaSerializer.serialize(graph)), graph._marker, sizes


def with_new_attribute_kind(skeleton):
    table = TosaGraph.GetRootAs(skeleton, 0).Regions(0).Blocks(0).Operators(0)._tab
    skeleton[table.Pos + table.Offset(6)] = 199
    return "attribute kind 199 is unknown"


def with_new_field(skeleton):
    table = TosaGraph.GetRootAs(skeleton, 0).Regions(0)._tab
    vtable = table.Pos - struct.unpack_from("<i", skeleton, table.Pos)[0]
    # The region's vtable grows over the table's first bytes, which are not zero.
    skeleton[vtable] += 2
    return "a table has an unknown field"


@pytest.mark.parametrize("change", [with_new_attribute_kind, with_new_field])
def test_a_newer_schema_is_left_to_stock(change, monkeypatch):
    splice, reasons = _C.tosa_splice, []

    def splice_changed(skeleton, *rest):
        reasons.append(change(skeleton := bytearray(skeleton)))
        return splice(bytes(skeleton), *rest)

    program = Program()
    program.add(weight := torch.randn(1000))
    monkeypatch.setattr(_C, "tosa_splice", splice_changed)
    with served_by("arm_nodes", fallbacks=1):
        blob = program.serialized(stock)
    assert reasons[0] in lowerkit.status()["arm"].fallback_reasons
    assert blob == program.serialized(stock)
    assert stored(blob)[0][2] == weight.numpy().tobytes()


@pytest.mark.parametrize("cap", [2**31 - 1, 10])
def test_a_damaged_skeleton_is_refused_or_read_within_bounds(cap):
    skeleton, marker, sizes = skeleton_and_sizes(cap)
    rng, refusals = random.Random(0), 0
    for _ in range(3000):
        damaged = skeleton[: rng.choice([len(skeleton), rng.randrange(len(skeleton))])]
        for _ in range(3 * bool(damaged)):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 127, 128, 255])
        try:
            moved, places = _C.tosa_splice(bytes(damaged), marker, sizes)
        except (ValueError, OverflowError):
            refusals += 1
        else:
            assert all(0 < start < end <= len(moved) for start, end, _ in places)
    assert 1500 < refusals < 3000


def test_sizes_that_do_not_suit_the_stubs_are_refused():
    skeleton, marker, sizes = skeleton_and_sizes()
    for wrong, error, message in [
        (sizes[:-1], ValueError, "does not suit"),
        ((sizes[0] + 1, *sizes[1:]), ValueError, "does not suit"),
        ((*sizes, 64), ValueError, "has no stub"),
        ((sizes[0] + 2**31, *sizes[1:]), OverflowError, "2 GiB"),
        (tuple(size + 2**62 for size in sizes), OverflowError, "overflows"),
        ((-1,), OverflowError, "negative"),
    ]:
        with pytest.raises(error, match=message):
            _C.tosa_splice(bytes(skeleton), marker, wrong)
