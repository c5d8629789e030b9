"""Adds nodes to a graph, for arguments that hold only nodes and plain values.

torch flattens each new node's arguments to look for symbolic sizes, and parses its name with a
regular expression. The C in `csrc/python/tracing` does both.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.graph import _illegal_char_regex, _illegal_names
from torch.fx.immutable_collections import immutable_dict, immutable_list

from lowerkit import _C

_SCALARS = int, bool, float, type(None), str
_HOST = _C.argument_host(
    {
        "node_type": Node,
        "proxy_type": Proxy,
        "plain_types": (*_SCALARS, torch.dtype, torch.device, torch.layout, torch.memory_format),
        "list_types": (list, immutable_list),
        "dict_types": (dict, immutable_dict),
    }
)
are_plain = functools.partial(_C.are_plain, _HOST)
# Gives arguments twice: with the data of a pass's values, and with their nodes. Or else None.
split_values = functools.partial(_C.split_values, _HOST)


@functools.lru_cache(4096)
def candidate_for(target: Any) -> str:
    """What the nodes of a target are named after."""
    return str(_illegal_char_regex.sub("_", Graph()._target_to_str(target)))


def is_watched(graph: Any) -> bool:
    owner = graph._owning_module
    return owner is not None and bool(getattr(owner, "_create_node_hooks", None))


def add(
    graph: Any, op: str, target: Any, args: Any, kwargs: Any, candidate: str, hint: Any = None
) -> Node:
    """`graph.create_node`, for a graph that is not watched."""
    names = graph._graph_namespace
    name = _C.take_name(_illegal_names, names._used_names, names._base_count, candidate)
    name = name or names.create_name(candidate, None)
    node = Node(graph, name, op, target, args, kwargs, hint)
    names._obj_to_name[node] = name
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node
