"""The edits that the optimizer makes thousands of times, done on onnx_ir's slots.

Stock checks each argument against abstract classes, and lists the graph's outputs for each node
that it removes.
"""

from typing import Any

from onnx_ir._core import Usage

_new_tuple = tuple.__new__


def replace_input(node: Any, index: int, value: Any) -> None:
    if node.device_configurations:
        node.replace_input_with(index, value)
        return
    inputs = [*node._inputs]
    del inputs[index]._uses[node, index]
    inputs[index] = value
    node._inputs = tuple(inputs)
    value._uses[_new_tuple(Usage, (node, index))] = None


def replace_uses(old: Any, new: Any) -> None:
    """For a value that is no output of a graph."""
    for node, index in [*old._uses]:
        replace_input(node, index, new)


def is_unused(node: Any) -> bool:
    for value in node._outputs:  # noqa: SIM110 - a generator would cost more than the test
        if value._uses or value._is_graph_output:
            return False
    return True


def remove(node: Any) -> None:
    """For an unused node that is on no device."""
    inputs = node._inputs
    for index, value in enumerate(inputs):
        if value is not None:
            del value._uses[node, index]
    node._inputs = (None,) * len(inputs)
    node._graph._nodes.remove(node)
    node._graph = None


def insert_after(place: Any, nodes: list[Any]) -> None:
    """For nodes that are in no graph. It names what has no name."""
    graph = place._graph
    authority = graph._name_authority
    node_names, value_names = authority._node_names, authority._value_names
    for node in nodes:
        if node._name is None:
            node._name = authority._unique_node_name(node._op_type)
        node_names.add(node._name)
        for value in node._outputs:
            if value._name is None:
                value.name = authority._unique_value_name()
            value_names.add(value._name)
        node._graph = graph
    graph._nodes.insert_after(place, nodes)


def add_initializer(graph: Any, value: Any) -> None:
    """For a new value that has a name and a tensor."""
    initializers = graph._initializers.data
    if value._name in initializers:
        graph.register_initializer(value)  # which refuses it
    value._is_initializer, value._graph = True, graph
    initializers[value._name] = value


def drop_if_unused(initializer: Any) -> None:
    if not (initializer._uses or initializer._is_graph_output):
        del initializer._graph._initializers[initializer._name]
