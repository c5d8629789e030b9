"""Fills a TOSA graph in linear time, copies each constant once, and checks that it fits."""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    UnknownHostError,
    attribute,
    require_fingerprint,
    require_little_endian,
    require_no_other_functions,
    require_parameters,
)
from lowerkit._hooks.contract.chain import Rank
from lowerkit.arm import serializer

_CONSTANT = ("node", "tosa_graph", "edge_program", "tosa_spec")
# The functions that we stand in for, with the parameters that each has at most.
_FUNCTIONS = {
    "process_call_function": ("node", "tosa_graph", "node_visitors", "tosa_spec"),
    "process_inputs": ("node", "tosa_graph", "tosa_spec"),
    "process_inputs_to_parameters": _CONSTANT,
    "process_inputs_to_buffers": _CONSTANT,
    "process_inputs_to_mutable_buffers": _CONSTANT,
    "process_inputs_to_lifted_tensor_constants": _CONSTANT,
    "process_placeholder": (*_CONSTANT[:3], "containing_graph_module", "tosa_spec"),
    "process_output": ("node", "tosa_graph", "tosa_spec", "edge_program"),
}
# Their helpers in any tested release. Ours do the work of each.
_HELPERS = (
    "_add_const",
    "_buffer_mutation_targets",
    "_get_const_shape",
    "_is_packed_fp4_const",
    "_is_submodule_input",
    "_prepare_const_values_for_tosa_dtype",
    "_tensor_to_numpy",
    "_tensor_to_numpy_with_dim_order",
    "_variable_tensor_name",
    "is_mutable_buffer",
)
_POOL = "executorch.backends.arm.tosa.constant_pool"
_FINGERPRINTS = {
    "8aebd27fec": "executorch 1.2",
    "d2fb046e02": "executorch 1.3",
    "1239d36f3b": "executorch 1.4 to 1.5",
    "48539f5eaf": "executorch 1.6",
}


def _checked_functions(host: ModuleType) -> list[str]:
    require_no_other_functions(host, [*_FUNCTIONS, *_HELPERS])
    expected = dict(_FUNCTIONS)
    if not hasattr(host, "process_inputs_to_mutable_buffers"):  # before executorch 1.6
        del expected["process_inputs_to_mutable_buffers"]
        expected["process_output"] = expected["process_output"][:-1]
    for name, parameters in expected.items():
        require_parameters(getattr(host, name), *parameters, exactly=True)
    require_fingerprint(host, [*_FUNCTIONS, *_HELPERS], _FINGERPRINTS)
    return list(expected)


def _defer_constants(host: ModuleType, patch: Patch) -> None:
    class TosaSerializer(serializer.TosaSerializer):
        def fall_back(self, reason: str) -> None:
            patch.count_fallback(reason)
            super().fall_back(reason)

    patch.put(attribute(host.ts, "TosaSerializer"), TosaSerializer)
    # From executorch 1.6 the backend uses a subclass. Imported now, it has stock's class as a base.
    if importlib.util.find_spec(_POOL):
        module = importlib.import_module(_POOL)
        pool = module.TosaSerializerWithConstantPool
        ours = type(pool.__name__, (pool, TosaSerializer), {})
        patch.put(attribute(module, pool.__name__), ours, everywhere=True)


def install(host: ModuleType, patch: Patch) -> None:
    require_little_endian()
    if not serializer.takes_bytes():
        raise UnknownHostError(
            "this TosaSerializer does not store a tensor's bytes as they are given"
        )

    names, our_code = _checked_functions(host), patch.wrapper(print, print).__code__

    def serve(name: str, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        # Ours call each other directly, and would pass over one that a program has put in since.
        if any(getattr(getattr(host, each), "__code__", None) is not our_code for each in names):
            patch.count_fallback("the program has replaced a function of process_node")
            return stock(*args, **kwargs)
        # Imported late: that module's own import of the host may be what installs this hook.
        ours = importlib.import_module("lowerkit.arm.process_node")
        result = getattr(ours, name)(*args, **kwargs)
        patch.count_call()
        return result

    for name in names:
        patch.wrap(host, name, functools.partial(serve, name), rank=Rank.REPLACES, everywhere=True)
    _defer_constants(host, patch)
