"""An ONNX model in onnxruntime."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lowerkit._check.locating import Run
from lowerkit._check.outcomes import SubjectError, UncheckableError
from lowerkit._check.runtimes import ort

_LACKS_A_KERNEL = re.compile(
    r"NOT_IMPLEMENTED|not (yet )?(implemented|supported)|unsupported|only supports?|bad_alloc"
    r"|failed to allocate|No corresponding Numpy type",
    re.IGNORECASE,
)


def _why_not_loaded(path: str, error: Exception) -> Exception:
    """The model is to blame only if ONNX's own checker refuses it too."""
    import onnx

    from lowerkit.onnx._editor.storage import loading
    from lowerkit.onnx._file import bfloat16

    message, (model, _) = ort.message_of(error), loading.load(path)
    if bfloat16.is_beyond_cpu_kernels(model):
        return UncheckableError(bfloat16.advice(shlex.quote(path)))
    if not _LACKS_A_KERNEL.search(str(error)) and model.ir_version <= onnx.IR_VERSION:
        try:
            onnx.checker.check_model(path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return SubjectError(f"it is not valid ONNX, and onnxruntime refuses it: {message}")
    return UncheckableError(f"onnxruntime cannot load it: {message}")


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{name}[{key}]", item)
    elif value is not None:
        yield name, np.asarray(value)


class Session:
    def __init__(self, path: str) -> None:
        self._path, self._session, self._refusal = path, None, None
        try:
            self._session = ort.open_session(path)
        except Exception as error:
            self._refusal = _why_not_loaded(path, error)

    def run(self, feed: Mapping[str, Any]) -> list[tuple[str, Any]]:
        if self._refusal:
            raise self._refusal
        self._session = session = self._session or ort.open_session(self._path)
        try:
            values = ort.run(session, feed)
        except Exception as error:
            lacks = isinstance(error, MemoryError) or _LACKS_A_KERNEL.search(str(error))
            kind = UncheckableError if lacks else SubjectError
            raise kind(f"onnxruntime fails: {ort.message_of(error)}") from None
        outputs = zip(session.get_outputs(), values, strict=True)
        return [pair for output, value in outputs for pair in _flat(output.name, value)]

    def record(self, feed: Mapping[str, Any]) -> Run:
        from lowerkit._check.runtimes import onnx_steps

        self._session = None  # its memory is free for the pieces
        return onnx_steps.record(self._path, feed)
