"""g.op and the registry's look-up, each against stock's."""

import itertools

import numpy as np
import pytest
import torch
from torch.onnx._internal.torchscript_exporter import jit_utils, registration
from torch.onnx._internal.torchscript_exporter import symbolic_opset13 as stock

import lowerkit
from lowerkit import _C
from lowerkit.onnx import symbolic_opset13
from lowerkit.onnx._opset13 import interpreter
from support import served_by
from support.hosts import has


def new_context(on_block=True):
    graph = torch.Graph()
    x = graph.addInput("x").setType(torch.TensorType.create_from_tensor(torch.ones(2, 4)))
    block = graph.block() if on_block else graph
    return jit_utils.GraphContext(graph, block, 13, None, {}, {}, set()), x


def outcome(call, on_block):
    g, x = new_context(on_block)
    try:
        result = call(g, x)
    except Exception as error:
        is_bare = type(error) is AssertionError and has("torch<2.11")  # stock's has no message
        return type(error), "" if is_bare else str(error).splitlines()[0]
    return type(result), str(result), str(g.graph), [node.kind() for node in g.new_nodes]


CALLS = {
    "inferred type": lambda g, x: g.op("Transpose", x, perm_i=(1, 0)),
    "several outputs": lambda g, x: g.op("Split", x, axis_i=1, outputs=2),
    "no outputs": lambda g, x: g.op("Relu", x, outputs=0),
    "tensor input": lambda g, x: g.op("Add", x, torch.tensor(2.0)),
    "number input": lambda g, x: g.op("Add", x, 2.0),
    "another domain": lambda g, x: g.op("mine::Thing", x),
    "aten": lambda g, x: g.at("relu", x, inplace=True, aten=True),
    "sorted": lambda g, x: g.op("mine::T", z_i=1, a_b_f=0.5, m_s="é", absent_i=None),
    "lists": lambda g, x: g.op("mine::T", a_i=[], b_f=(1.0, 2.0), c_s=["x"], d_i=range(3)),
    "odd lists": lambda g, x: g.op("mine::T", a_i=torch.Size([1]), b_i=np.arange(2), c_s=b"raw"),
    "tensors": lambda g, x: g.op("mine::T", a_t=torch.ones(2), b_t=[torch.ones(1)]),
    "flags": lambda g, x: g.op("mine::T", a_i=True, b_i=torch.onnx.TensorProtoDataType.BOOL),
    "type": lambda g, x: g.op("mine::T", type_ty=x.type()),
    "graph": lambda g, x: g.op("mine::T", body_g=torch.Graph()),
    "wrong value": lambda g, x: g.op("Softmax", x, axis_i="one"),
    "no setter": lambda g, x: g.op("mine::T", a_ty=[x.type()]),
    "blocks": lambda g, x: jit_utils.add_op_with_blocks(g, "If", x, n_blocks=2)[1][1].op("Relu", x),
    **{
        f"key {key}": lambda g, x, key=key: g.op("Relu", x, **{key: 1})
        for key in ("axis", "_i", "axis_", "axis_q", "axis_is", "axis_tyy", "")
    },
}


@pytest.mark.parametrize("on_block", [True, False], ids=["block", "graph"])
@pytest.mark.parametrize("name", CALLS)
def test_op_does_what_stocks_does(name, on_block):
    with served_by("opset13_nodes"):
        ours = outcome(CALLS[name], on_block)
    assert ours == outcome(CALLS[name], on_block)


def test_a_direct_caller_may_give_python_values():
    def calls(module):
        return lambda g, x: module.unbind(g, module.frobenius_norm(g, x, [1], True), 0, 2)

    assert outcome(calls(symbolic_opset13), True) == outcome(calls(stock), True)
    assert outcome(calls(symbolic_opset13), True)[0] is list


def test_an_input_of_none_is_refused():
    g, x = new_context()
    with (
        served_by("opset13_nodes"),
        pytest.raises(TypeError, match="an input of onnx::Add is None"),
    ):
        g.op("Add", x, None)


def test_the_look_up_agrees_with_stocks():
    groups = list(registration.registry._registry.values())
    for versions in itertools.combinations((13, 1, 9, 7, 20, 8, 10), 3):
        groups.append(registration._SymbolicFunctionGroup("mine::thing"))
        for version in versions:
            groups[-1].add_custom(version, version)
    groups.append(registration._SymbolicFunctionGroup("mine::nothing"))
    stock_get = registration._SymbolicFunctionGroup.get
    with lowerkit.patched("opset13"):
        assert registration._SymbolicFunctionGroup.get is not stock_get
        for group, opset in itertools.product(groups, range(23)):
            assert group.get(opset) is stock_get(group, opset)


def test_bad_direct_calls_raise():
    g, x = new_context()
    with pytest.raises(ValueError, match="no rules for aten::nothing"):
        interpreter.lower("aten::nothing", g)
    with pytest.raises(TypeError, match="takes 3 arguments, not 1"):
        interpreter.lower("aten::softmax", g, x)
    with pytest.raises(torch.onnx.errors.OnnxExporterError, match="torch's dtype number 99"):
        interpreter.lower("aten::softmax", g, x, 0, 99)
    with pytest.raises(TypeError, match="must come from opset_host"):
        _C.opset_lower((), g, "aten::softmax", (x, 0, None))
    with pytest.raises(TypeError, match="name must be a str"):
        _C.opset_add_node(interpreter.HOST, g, 3, (), 1, {})
    with pytest.raises(TypeError, match="integer is required"):
        _C.opset_find({"13": None}, 13, 9)


@pytest.mark.parametrize(
    "junk", [None, 3, "text", [None], object()], ids=lambda junk: type(junk).__name__
)
def test_junk_for_a_host_or_an_argument_raises(junk):
    g, _ = new_context()
    parts = interpreter.HOST_PARTS
    junk_host = _C.opset_host(
        {n: type(junk) if isinstance(parts[n], type) else junk for n in parts}
    )
    for name, parameters, _ in _C.opset_tables()[0]:
        for host, context in ((junk_host, g), (interpreter.HOST, junk)):
            with pytest.raises((TypeError, AttributeError, ValueError, RuntimeError, KeyError)):
                _C.opset_lower(host, context, name, (junk,) * len(parameters))
