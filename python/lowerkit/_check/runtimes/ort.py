"""Opens and runs onnxruntime's sessions, with ml_dtypes' types as well as NumPy's."""

import ctypes
import re
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime

_BFLOAT16 = 16  # ONNX's number for it
_ONLY_FATAL = 4


def open_session(model: str | bytes) -> Any:
    """The graph runs as it is written, and so with no second copy of a weight."""
    onnxruntime.set_default_logger_severity(_ONLY_FATAL)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    # Idle threads must leave the cores to eager PyTorch.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _wrapped(array: Any) -> Any:
    if array.dtype != ml_dtypes.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)


def _unwrapped(value: Any) -> Any:
    if value.element_type() != _BFLOAT16:
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(raw, ml_dtypes.bfloat16).reshape(value.shape())


def run(session: Any, feed: Mapping[str, Any]) -> list[Any]:
    if any("bfloat16" in each.type for each in (*session.get_inputs(), *session.get_outputs())):
        values = {name: _wrapped(array) for name, array in feed.items()}
        return list(map(_unwrapped, session.run_with_ort_values(None, values)))
    return list(session.run(None, feed))


def message_of(error: Exception) -> str:
    """Without its code, and without the places in onnxruntime's own source."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
    )
    text = re.sub(r"\S*/onnxruntime\S*:\d+ .*?\) (const )?(\[with .*?\] )?", "", text)
    return " ".join(text.split())[:400]
