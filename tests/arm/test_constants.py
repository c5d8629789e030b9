"""One constant at a time: its shape, type and bytes in the flatbuffer."""

import functools
import gc
import inspect
import types
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
import tosa_serializer
from executorch.backends.arm import process_node as stock

import lowerkit
from lowerkit.arm import _signature, process_node, serializer
from support import served_by
from support.hosts import needs
from support.tosa_graphs import SPEC, Kind, Program, new_graph, stored


def serialized(program):
    """A plain serializer, which gets the bytes at once, and ours, which splices, must agree."""
    plain = program.serialized(process_node)
    assert program.added_to(serializer.TosaSerializer(""), process_node).serialize() == plain
    return plain


def stored_as(value, **facts):
    program = Program()
    program.add(value, **facts)
    return stored(serialized(program))[0]


def fields(values, bits):
    number = sum(int(value) % (1 << bits) << bits * n for n, value in enumerate(values))
    return number.to_bytes((len(values) * bits + 7) // 8, "little")


def test_the_functions_have_stocks_parameters():
    names = [name for name in vars(stock) if name.startswith("process_")]
    names += [name for name in vars(stock) if name.startswith("_tensor_to_numpy")]
    for name in [*names, "_is_submodule_input"]:
        ours, theirs = (inspect.signature(getattr(m, name)) for m in (process_node, stock))
        assert list(ours.parameters)[: len(theirs.parameters)] == list(theirs.parameters)
        ours.bind(*theirs.parameters)
    weight = torch.randn(2, 3, 4).bfloat16()
    permuted = process_node._tensor_to_numpy_with_dim_order(weight, (2, 0, 1))
    assert permuted.dtype == ml_dtypes.bfloat16
    assert permuted.tolist() == weight.permute(2, 0, 1).tolist()
    assert process_node._tensor_to_numpy(weight).tolist() == weight.tolist()


UINT8_AND_FP8 = needs("executorch>=1.3", "earlier ones lower no uint8 and no float8")
MX_TYPES = needs("executorch>=1.4", "earlier ones lower no microscaling type")

FLOATS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
TYPES = [
    *[(name, None, 0, 60) for name in FLOATS[:3]],
    *[pytest.param(name, None, 0, 60, marks=UINT8_AND_FP8) for name in FLOATS[3:5]],
    pytest.param("float8_e8m0fnu", None, 0, 60, marks=MX_TYPES),
    ("bool", None, 0, 2),
    pytest.param("uint8", None, 0, 256, marks=UINT8_AND_FP8),
    ("int8", None, -128, 128),
    ("int16", None, -(2**15), 2**15),
    ("int32", None, -(2**31), 2**31),
    ("int32", "INT48", -(2**31), 2**31),
    ("int8", "INT4", -7, 8),
    pytest.param("uint8", "FP6E2M3", 0, 64, marks=MX_TYPES),
    pytest.param("uint8", "FP6E3M2", 0, 64, marks=MX_TYPES),
    pytest.param("uint8", "FP4E2M1", 0, 256, marks=MX_TYPES),
]


@pytest.mark.parametrize(("dtype", "tag", "low", "high"), TYPES)
def test_every_type_has_stocks_bytes(dtype, tag, low, high):
    program = Program()
    for shape in [(1,), (0, 3), (5, 3), (33, 67), (67, 5, 9)]:
        values = torch.randint(low, high, shape[::-1]).float() if dtype in FLOATS else None
        values = torch.randint(low, high, shape[::-1]) if values is None else values / 7
        program.add(values.to(getattr(torch, dtype)).permute(*range(len(shape))[::-1]), tag=tag)
    assert serialized(program) == program.serialized(stock)


def test_every_kind_has_stocks_bytes():
    program = Program()
    program.add(torch.nn.Parameter(torch.randn(400)), kind=Kind.PARAMETER)
    program.add(torch.randn(500), persistent=False)
    program.add(torch.tensor(2.5), kind=Kind.CONSTANT_TENSOR)
    program.add(torch.randn(2, 3), kind=Kind.USER_INPUT)
    expected = program.serialized(stock)
    assert serialized(program) == expected
    graph, (*constants, user_input) = tosa_serializer.TosaSerializer(""), program.graph.nodes
    for node, kind in zip(
        constants, ("parameters", "buffers", "lifted_tensor_constants"), strict=True
    ):
        getattr(process_node, f"process_inputs_to_{kind}")(node, graph, program, SPEC)
    process_node.process_inputs(user_input, graph, SPEC)
    assert graph.serialize() == expected


@pytest.mark.parametrize("count", [3, 1500])
def test_types_that_stock_refuses(count):
    wide = torch.randint(-(2**47), 2**47, (count,))
    assert stored_as(wide, tag="INT48") == ([count], "INT48", fields(wide, 48))
    assert stored_as(wide << 16) == ([count], "INT64", fields(wide << 16, 64))


@MX_TYPES
@pytest.mark.parametrize("count", [3, 1500])
def test_pairs_of_4_bit_floats(count):
    pairs = torch.randint(256, (2, count), dtype=torch.uint8)
    expected = ([2, 2 * count], "FP4E2M1", pairs.numpy().tobytes())
    assert stored_as(pairs.view(torch.float4_e2m1fn_x2)) == expected


def test_values_of_another_type_are_converted():
    values = torch.tensor([0, -1.0, 3.0, 6.0], dtype=torch.float64)
    assert stored_as(values, dtype=torch.int16)[2] == fields([0, -1, 3, 6], 16)
    assert stored_as(values, dtype=torch.float16)[2] == values.half().numpy().tobytes()


@MX_TYPES
def test_values_are_converted_to_microscaling_types():
    values = torch.tensor([0, -1.0, 3.0, 6.0], dtype=torch.float64)
    assert stored_as(values, dtype=torch.float32, tag="FP4E2M1")[2] == fields([0, 10, 5, 7], 4)
    assert stored_as(values, dtype=torch.float32, tag="FP6E2M3")[2] == fields([0, 40, 20, 28], 6)


FORMS = {
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.to_sparse_csr(),
    "negative view": lambda x: (-x)._neg_view(),
    "imaginary part": lambda x: torch.complex(x, -x).conj().imag,
    "with a gradient": lambda x: x.clone().requires_grad_() * 1,
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "array": lambda x: x.numpy(),
    "big-endian array": lambda x: x.numpy().astype(">f4"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_tensor(form):
    values = torch.randn(30, 20).relu()
    expected = ([30, 20], "FP32", values.numpy().tobytes())
    assert stored_as(FORMS[form](values), dtype=torch.float32) == expected


def test_quantized_expanded_and_remote_tensors(other_device):
    quantized = torch.quantize_per_tensor(torch.randn(2000), 0.1, 3, torch.qint8)
    assert stored_as(quantized, dtype=torch.int8)[2] == quantized.int_repr().numpy().tobytes()
    assert stored_as(torch.ones(1).expand(999))[2] == np.ones(999, np.float32).tobytes()
    assert stored_as(torch.ones(999).to(other_device))[2] == np.ones(999, np.float32).tobytes()


@pytest.mark.parametrize(
    ("values", "facts", "message"),
    [
        (np.int8([0, -8]), {"dtype": torch.int8, "tag": "INT4"}, r"-8 at index \(1,\).*-7 to 7"),
        (np.int32([[1], [300]]), {"dtype": torch.int8}, r"300 at index \(1, 0\).*-128 to 127"),
        (np.int64([2**47]), {"dtype": torch.int64, "tag": "INT48"}, f"{2**47} .* to {2**47 - 1}"),
        (np.uint16([40000]), {"dtype": torch.int16}, "40000 .*-32768 to 32767"),
        (np.uint64([2**63]), {"dtype": torch.int64}, f"{2**63} "),
        (np.int8([2]), {"dtype": torch.bool}, "2 .*BOOL holds integers from 0 to 1"),
        (np.float32([1.5]), {"dtype": torch.int32}, r"1\.5 .*INT32 holds integers"),
        (np.float32([np.nan]), {"dtype": torch.int32}, "nan "),
        pytest.param(
            np.float32([500]),
            {"dtype": torch.float8_e4m3fn},
            r"500\.0 .*-448\.0 to 448\.0",
            marks=UINT8_AND_FP8,
        ),
        pytest.param(
            np.float32([7]),
            {"dtype": torch.float32, "tag": "FP4E2M1"},
            r"7\.0 .*-6\.0 to 6\.0",
            marks=MX_TYPES,
        ),
        pytest.param(
            np.uint8([64]),
            {"dtype": torch.uint8, "tag": "FP6E3M2"},
            "64 .*codes from 0 to 63",
            marks=MX_TYPES,
        ),
        (np.complex64([1]), {"dtype": torch.float32}, "dtype complex64"),
        (torch.ones(5, 1), {"shape": (2, 3)}, r"5 values .* needs 6 in the shape \[2, 3\]"),
        (torch.ones(5, device="meta"), {}, "meta tensor"),
    ],
)
def test_what_a_type_cannot_hold_is_named(values, facts, message):
    with pytest.raises(ValueError, match=f"constant 'w0'.*{message}"):
        stored_as(values, **facts)


def test_bad_placeholders_raise_stocks_types():
    def process(change, **facts):
        program = Program()
        change(program.add(torch.ones(2), **facts), program)
        program.serialized(process_node)

    with pytest.raises(ValueError, match="'w0' must not have default values"):
        process(lambda node, _: setattr(node, "args", (1,)))
    with pytest.raises(ValueError, match="'w0' does not match"):
        process(lambda node, _: setattr(node, "target", "other"))
    with pytest.raises(ValueError, match=r"buffer 'w0'.*float64"):
        process(lambda *_: None, dtype=torch.float64)
    with pytest.raises(TypeError, match="buffer 'w0' is a list"):
        process(lambda _, program: program.state_dict.update({"m.w0": [1, 2]}))
    with pytest.raises(RuntimeError, match="'w0' is of unknown type"):
        process(lambda _, program: program.graph_signature.input_specs.clear())


def swap_two_values(weight):
    weight.data[0, :2] = weight[0, :2].flip(0)


CHANGES = {
    "in place": lambda weight: weight.zero_(),
    "through data": lambda weight: weight.data[-1, -1].add_(1),
    "through NumPy": lambda weight: weight.numpy().fill(3),
    "through the storage": lambda weight: weight.untyped_storage().fill_(0),
    "two signs": lambda weight: weight.data[3, 1:18:16].neg_(),
    "two places": swap_two_values,
}
VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[::2, 1::2]]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_constant_that_changes_before_serialize_is_noticed(change, is_inference):
    for view in VIEWS:
        program = Program()
        with torch.inference_mode(is_inference):
            program.add(weight := view(torch.randn(61, 43)))
            graph = program.added_to(serializer.TosaSerializer(""), process_node)
            assert graph.serialize() == program.serialized(stock)
            CHANGES[change](weight)
        for finish in graph.serialize, graph.fill_constants:
            with pytest.raises(RuntimeError, match=r"'w0' was changed before serialize\(\)"):
                finish()


def test_a_change_to_any_byte_of_a_packed_constant_is_noticed():
    program, weight = Program(), torch.zeros(2111, dtype=torch.int8)
    program.add(weight, tag="INT4")
    graph = program.added_to(serializer.TosaSerializer(""), process_node)
    for index in [*range(130), *range(2000, 2111)]:
        weight.data[index] = 1
        with pytest.raises(RuntimeError, match="was changed"):
            graph.serialize()
        weight.data[index] = 0
    assert graph.serialize() == program.serialized(stock)


def test_a_constant_that_gets_other_memory_keeps_its_first_values():
    program, weight = Program(), torch.ones(999)
    program.add(weight)
    expected = program.serialized(stock)
    graph = program.added_to(serializer.TosaSerializer(""), process_node)
    weight.data = torch.zeros(999)
    assert graph.serialize() == expected


# The method through which this release adds a placeholder's constant.
ADD = "addUnpooledConst" if hasattr(new_graph(), "addUnpooledConst") else "addConst"


def noting(add, seen):
    @functools.wraps(add)
    def method(*args, **kwargs):
        shape, dtype, values = args[-3:]
        seen.append((list(shape), dtype, values.dtype, values.strides, values.tobytes(), kwargs))
        return add(*args, **kwargs)

    return method


def subclassed(seen):
    base = type(new_graph())
    return type("Watching", (base,), {ADD: noting(getattr(base, ADD), seen)})("")


def with_its_own_method(seen):
    graph = new_graph()
    if hasattr(graph, "__dict__"):  # stock's objects take no attributes
        graph.addConst = graph.addUnpooledConst = noting(getattr(graph, ADD), seen)
        return graph
    return subclassed(seen)


def imitated(seen):
    graph = new_graph()
    methods = {ADD: noting(getattr(graph, ADD), seen), "serialize": graph.serialize}
    return types.SimpleNamespace(**methods)


@pytest.mark.parametrize("make", [subclassed, with_its_own_method, imitated])
def test_a_users_add_const_gets_what_stock_gives_it(make):
    program, expected, seen = Program(), [], []
    program.add(torch.randn(40, 30).T)
    program.add(torch.randn(2).bfloat16(), kind=Kind.CONSTANT_TENSOR)
    program.add(torch.arange(999, dtype=torch.int32), tag="INT48")
    blob = program.added_to(make(expected), stock).serialize()
    with served_by("arm_nodes"):
        assert program.added_to(make(seen), stock).serialize() == blob
    assert seen == expected
    assert len(seen) == 3


def test_a_subclass_never_sees_a_stub():
    program = Program()
    program.add(weight := torch.randn(999))
    with served_by("arm_nodes"):
        graph = program.added_to(type("Reading", (type(new_graph()),), {})(""), stock)
    assert bytes(graph.currRegion.currBasicBlock.tensors["w0"].data) == weight.numpy().tobytes()


def test_a_failed_lowering_keeps_no_weights():
    program = Program()
    program.add(torch.ones(999))
    program.add(torch.full((9,), 9, dtype=torch.int8), tag="INT4")
    weights = [weakref.ref(weight.untyped_storage()) for weight in program.state_dict.values()]
    with lowerkit.patched("arm"):
        with pytest.raises(ValueError, match="'w1'"):
            program.serialized(stock)
        del program
        gc.collect()
        assert [weight() for weight in weights] == [None, None]


class CountedList(list):
    walks = 0

    def __iter__(self):
        self.walks += 1
        return super().__iter__()


def test_the_signature_is_walked_once_and_again_after_an_edit():
    program = Program()
    specs = program.graph_signature.input_specs = CountedList()
    for _ in range(50):
        program.add(torch.ones(1))
    program.serialized(process_node)
    assert specs.walks == 1
    specs.reverse()
    assert _signature.input_spec(program, "w3").target == "m.w3"
    assert specs.walks == 2


def test_executorch_1_2_permutes_shapes_and_data(monkeypatch):
    monkeypatch.setattr(process_node, "_APPLIES_DIM_ORDER", True)
    monkeypatch.setattr(process_node.TosaArg, "dim_order", (0, 2, 3, 1), raising=False)
    program, weight = Program(), torch.randn(9, 8, 3, 2)
    for kind in (Kind.BUFFER, Kind.USER_INPUT):
        program.add(weight, kind=kind).meta["tosa_dim_order"] = (0, 2, 3, 1)
    data = weight.permute(0, 2, 3, 1).numpy().tobytes()
    assert stored(serialized(program)) == [([9, 3, 2, 8], "FP32", x) for x in (data, b"")]
