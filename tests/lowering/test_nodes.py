"""The C that names nodes and walks their arguments, beside torch's Python."""

import functools
import random
import types

import pytest
import torch
from torch.fx import Graph, Proxy
from torch.fx.graph import _illegal_names, _Namespace
from torch.fx.immutable_collections import immutable_dict, immutable_list

from lowerkit import _C
from lowerkit._tracing import nodes


def test_names_are_those_of_torch_s_namespace():
    parts = ["add", "input", "_", "x", "1", "07", "_2", "_12345678901", ".", "é", "", "for"]
    draw, taken = random.Random(0), 0
    for _ in range(200):
        ours, stock = _Namespace(), _Namespace()
        for _ in range(20):
            wanted = "".join(draw.choices(parts, k=draw.randint(1, 2)))
            name = _C.take_name(_illegal_names, ours._used_names, ours._base_count, wanted)
            taken += name is not None
            assert (name or ours.create_name(wanted, None)) == stock.create_name(wanted, None)
        assert vars(ours) == vars(stock)
    assert taken > 1500


def test_arguments_are_split_into_data_and_nodes():
    node = Graph().placeholder("x")
    value = types.SimpleNamespace(data=7, proxy=Proxy(node))
    split = functools.partial(nodes.split_values, types.SimpleNamespace, "proxy")
    given = (value, immutable_list([1.5, (value, None)]), immutable_dict(dtype=torch.int8))
    data, inputs = split(given)
    assert data == (7, [1.5, (7, None)], {"dtype": torch.int8})
    assert inputs == (node, [1.5, (node, None)], {"dtype": torch.int8})
    assert nodes.are_plain(inputs, {})
    deep = functools.reduce(lambda inner, _: [inner], range(100_000), 1)
    for unusual in torch.ones(1), slice(1), torch.Size([1]), deep:
        assert split((value, [unusual])) is None
        assert not nodes.are_plain((node,), {"a": unusual})


@pytest.mark.parametrize("function", [_C.take_name, _C.are_plain, _C.split_values])
@pytest.mark.parametrize("count", range(6))
def test_wrong_arguments_are_refused(function, count):
    with pytest.raises((TypeError, ValueError)):
        function(*[1] * count)
