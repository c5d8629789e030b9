"""Derives an ONNX operator's signature from its schema once, not for each node."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_parameters, this_thread


class _Signatures(dict[tuple[Any, ...], Any]):
    """By the schema's name and the place where it is defined."""


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.schemas.OpSignature.from_op_schema, "op_schema", exactly=True)

    def derive(stock: Stock, cls: type, op_schema: Any) -> Any:
        scope = this_thread.scope
        if scope is None or not op_schema.line:  # a schema that Python code has made has no line
            return stock(cls, op_schema)
        known = scope.table(_Signatures)
        key = cls, op_schema.domain, op_schema.name, op_schema.since_version, op_schema.line
        if key in known:
            patch.count_step()
        else:
            known[key] = stock(cls, op_schema)
        return known[key]

    patch.wrap(host.schemas.OpSignature, "from_op_schema", derive)
