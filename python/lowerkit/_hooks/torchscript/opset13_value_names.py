"""Names a graph's values without a C++ exception for each node."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, require_fingerprint
from lowerkit._hooks.torchscript import exporter_module
from lowerkit.onnx._torchscript import graph_walks

_FINGERPRINTS = {"3f132fde8a": "torch 2.9 to 2.16"}


def install(_: ModuleType, patch: Patch) -> None:
    utils = exporter_module("utils")
    require_fingerprint(utils, ["_apply_friendly_debug_names"], _FINGERPRINTS)

    def name_values(graph: Any, params: dict[str, Any]) -> None:
        patch.count_step()
        graph_walks.name_values(graph, params)

    patch.replace(utils, "_apply_friendly_debug_names", name_values)
