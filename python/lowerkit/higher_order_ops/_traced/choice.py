"""Chooses who records a `map` in a graph: we do, unless this Dynamo is not built as we expect."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from lowerkit.higher_order_ops._operator import unpatched_map

Recorder = Callable[[Callable[..., Any], Any, tuple[Any, ...]], Any]


def _record_as_stock(f: Callable[..., Any], xs: Any, args: tuple[Any, ...]) -> Any:
    return unpatched_map(f, xs, *args)


def _choose() -> tuple[Recorder, Recorder]:
    try:
        from lowerkit.higher_order_ops._traced import graph_repair, recording

        graph_repair.check_dynamo()
    except (ImportError, AttributeError, TypeError) as error:
        warnings.warn(
            f"lowerkit leaves the tracing of map to stock on torch {torch.__version__}: {error}. "
            "Stock's limits apply, and it gives a random body wrong gradients.",
            RuntimeWarning,
            stacklevel=2,
        )
        return _record_as_stock, _record_as_stock
    return recording.record, recording.compile_and_record


# For a call that Dynamo is reading, and for one under any other tracer.
record, compile_and_record = _choose()
