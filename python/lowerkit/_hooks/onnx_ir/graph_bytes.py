"""Serializes a graph's nodes, values and tiny initializers in C."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._hooks.onnx_ir import require_known_objects, wrap_in_export

_REPLACED = """
    serialize_graph_into serialize_node_into _serialize_node_multi_device_into serialize_value_into
    serialize_attribute_into _fill_in_value_for_attribute serialize_tensor_into serialize_type_into
    serialize_shape_into serialize_dimension_into _serialize_string_string_maps
    _should_create_value_info_for_value _maybe_add_quantization_annotation
"""


def install(host: ModuleType, patch: Patch) -> None:
    require_known_objects()
    require_fingerprint(host.serde, _REPLACED.split(), {"2574f15492": "onnx-ir 1.2"})
    from lowerkit.onnx._dynamo import serializing

    def write_graph(stock: Stock, graph_proto: Any, from_: Any, **options: Any) -> None:
        if type(from_) is host.Graph:
            patch.count_step()
            from_ = serializing.with_plain_parts_written(graph_proto, from_)
        stock(graph_proto, from_, **options)

    def write_value(stock: Stock, value_info_proto: Any, from_: Any, **options: Any) -> None:
        is_plain = not options and not value_info_proto.ListFields()
        if not (is_plain and serializing.write_value(value_info_proto, from_)):
            stock(value_info_proto, from_, **options)

    wrap_in_export(patch, host.serde, "serialize_graph_into", write_graph)
    wrap_in_export(patch, host.serde, "serialize_value_into", write_value)
