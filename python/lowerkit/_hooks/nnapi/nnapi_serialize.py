"""Serves `serialize_model` with the lowering in C."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, require_fingerprint, require_parameters
from lowerkit.nnapi import serializer
from lowerkit.nnapi._convert import extensions

EXTENDED = "stock's serializer was subclassed or changed"
_FINGERPRINTS = {
    "2e1e52bb82": "torch 2.9 to 2.10",
    "6e25142502": "torch 2.11",
    "0b26cbf227": "torch 2.12 to 2.14",
    "bce4f55c5c": "torch 2.15",
}


def require_known_serializer(host: ModuleType) -> None:
    require_fingerprint(host, [], _FINGERPRINTS)


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(
        host.serialize_model, "module", "inputs", "config", "return_shapes", "use_int16_for_qint16"
    )
    require_known_serializer(host)

    def serialize(stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if not extensions.is_pristine(host._NnapiSerializer, host):
            patch.count_fallback(EXTENDED)
            return stock(module, *args, **kwargs)
        # Stock can convert an unfrozen module that has no submodules.
        if not serializer.is_frozen(module):
            patch.count_fallback("the module is not frozen")
            return stock(module, *args, **kwargs)
        serialized = serializer.serialize_model(module, *args, **kwargs)
        patch.count_call()
        return serialized

    patch.wrap(host, "serialize_model", serialize)
