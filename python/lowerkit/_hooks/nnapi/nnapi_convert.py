"""Serves `convert_model_to_nnapi` with the lowering in C."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, attribute, require_mentions, require_parameters
from lowerkit._hooks.nnapi.nnapi_serialize import EXTENDED, require_known_serializer
from lowerkit.nnapi import serializer
from lowerkit.nnapi._convert import extensions

_SERIALIZER = "torch.backends._nnapi.serializer"


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.convert_model_to_nnapi, "model", "inputs")
    require_parameters(host.process_for_nnapi, "model", "inputs", "serializer", "return_shapes")
    require_parameters(host._NnapiSerializer, "config", "use_int16_for_qint16")
    require_parameters(host._NnapiSerializer.serialize_model, "self", "model", "inputs")
    require_mentions(host.process_for_nnapi, ["_NnapiSerializer", "serialize_model", "freeze"])
    require_known_serializer(sys.modules[_SERIALIZER])

    stock_class = host._NnapiSerializer

    class Serializer(stock_class):  # type: ignore[misc, valid-type]
        """Derived from stock's, so that a user's subclass of it works as it did."""

        def __init__(self, config: object, use_int16_for_qint16: bool = False) -> None:
            super().__init__(config, use_int16_for_qint16)
            self._lowerkit_config = config

        def serialize_model(self, *args: Any, **kwargs: Any) -> Any:
            if not (
                type(self) is Serializer
                and not extensions.overrides_in([*vars(self), *vars(Serializer)])
                and extensions.is_pristine(stock_class, sys.modules[_SERIALIZER])
            ):
                patch.count_fallback(EXTENDED)
                return super().serialize_model(*args, **kwargs)
            ours = serializer._NnapiSerializer(self._lowerkit_config, self.use_int16_for_qint16)
            serialized = ours.serialize_model(*args, **kwargs)
            patch.count_call()
            return serialized

    def convert(stock: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
        # Given a bare tensor, stock makes a module with one parameter for each of its rows.
        return stock(model, [inputs] if isinstance(inputs, torch.Tensor) else inputs, *args, **kw)

    patch.put(attribute(host, "_NnapiSerializer"), Serializer)
    patch.wrap(host, "convert_model_to_nnapi", convert)
