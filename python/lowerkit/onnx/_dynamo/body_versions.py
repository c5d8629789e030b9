"""Gets the bodies of an If, a Loop or a Scan converted to the opset that the export asks for.

The default exporter lowers to one opset and then converts to another. It marks these nodes as
converted already, so the converter never enters them, and a DFT or a GridSample stays invalid.
"""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir


def convert_bodies_of(nodes: Iterable[Any]) -> None:
    for node in nodes:
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            node.version = None  # that of the model
