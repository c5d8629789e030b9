"""The line of `lowerkit run` about bfloat16 exports that onnxruntime's CPU cannot run."""

import os
import shlex
from collections.abc import Callable

from lowerkit._wording import as_line, printable
from lowerkit.onnx._file import written


def _cannot_run(path: str) -> bool:
    from lowerkit.onnx._editor.storage import loading
    from lowerkit.onnx._file import bfloat16

    try:
        return bfloat16.is_beyond_cpu_kernels(loading.load_structure(path))
    except (OSError, ValueError):  # the script has removed or replaced it
        return False


def start_watching() -> Callable[[], str]:
    """Notes the models that are written. Returns what makes the line, which is mostly empty."""
    paths: dict[str, str] = {}
    written.listeners.append(lambda path: paths.setdefault(os.path.abspath(path), path))

    def line() -> str:
        if (path := next(filter(_cannot_run, paths), None)) is None:
            return ""
        from lowerkit.onnx._file import bfloat16

        return as_line(printable(bfloat16.advice(shlex.quote(paths[path]))))

    return line
