"""Tells what kind of export a caller has given."""

import contextlib
import io
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from lowerkit import _extras
from lowerkit._check.outcomes import UncheckableError
from lowerkit._check.subjects import Subject, in_process
from lowerkit._check.subjects.pte import PteSubject
from lowerkit._verify import exports

_PTE_MARK = re.compile(rb"..\0\0ET\d\d", re.DOTALL)
_ZIP_MARK = b"PK\x03\x04"


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _onnx(path: str, folder: Path, stack: contextlib.ExitStack) -> Subject:
    try:
        _extras.require("check", "onnx")
    except ModuleNotFoundError as error:
        raise UncheckableError(str(error)) from None
    from lowerkit._check.subjects.onnx import OnnxSubject

    return OnnxSubject(path, folder, stack)


def _from_file(path: str, method: str | None, folder: Path, stack: contextlib.ExitStack) -> Subject:
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise UncheckableError(f"{path!r} is not a regular file, and cannot be read back")
    with open(path, "rb") as file:
        head = file.read(8)
    if _PTE_MARK.match(head):
        return PteSubject(path, method, None, stack)
    if head.startswith(_ZIP_MARK):
        if path.endswith(".pt2"):
            return in_process.ProgramSubject(torch.export.load(path))
        with contextlib.suppress(RuntimeError, TypeError):  # ONNX's loader says what else it is
            return in_process.NnapiSubject(torch.jit.load(path))
    return _onnx(path, folder, stack)


def subject_of(exported: Any, method: str | None, stack: contextlib.ExitStack) -> Subject:
    """A program is saved to a temporary folder, which lasts as long as the stack."""
    if isinstance(exported, torch.export.ExportedProgram):
        return in_process.ProgramSubject(exported)
    if isinstance(exported, torch.jit.ScriptModule | tuple):
        return in_process.NnapiSubject(exported)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lowerkit-")))
    path = folder / "model.onnx"
    if _is_a(exported, "executorch.exir", "ExecutorchProgramManager"):
        with (path := path.with_suffix(".pte")).open("wb") as file:
            exported.write_to_file(file)
        exported.write_tensor_data_to_file(str(folder))
        return PteSubject(str(path), method, exported, stack)
    if _is_a(exported, "torch.onnx", "ONNXProgram"):
        with exports.as_a_step_of("ONNX"):
            exported.save(path, external_data=True)
    elif _is_a(exported, "onnx", "ModelProto"):
        from lowerkit.onnx._editor.storage import saving, weights

        saving.save(exported, weights.origin_of(exported), str(path), None)
    elif isinstance(exported, bytes | bytearray | memoryview | io.BytesIO):
        path.write_bytes(exported.getvalue() if isinstance(exported, io.BytesIO) else exported)
    elif isinstance(exported, str | os.PathLike):
        path = Path(os.fsdecode(exported))
    else:
        is_edge = _is_a(exported, "executorch.exir", "EdgeProgramManager")
        advice = "call to_executorch() first" if is_edge else "give its path or its program"
        raise TypeError(f"cannot check a {type(exported).__name__} as an export; {advice}")
    return _from_file(str(path), method, folder, stack)
