"""A `.pte` in ExecuTorch's runtime."""

import contextlib
import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from executorch.extension.pybindings import portable_lib

from lowerkit._check import eager
from lowerkit._check.outcomes import SubjectError, UncheckableError
from lowerkit._check.runtimes.process import clear_log, last_words

# Importing these registers more kernels with the runtime.
_KERNELS = ("executorch.kernels.quantized",)
# The runtime's errors for a missing kernel, backend or data file, and for lack of memory.
_UNCHECKABLE = re.compile(
    r"0x0*(11|14|2[0145]|3[0-2])\b|Unhandled dtype|not registered|data_?map", re.I
)
# By c10's numbers.
_DTYPES = dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split()))  # noqa: SIM905
_DTYPES |= {9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16", 27: "uint16"}


def _form(meta: Any, index: int) -> tuple[str, list[int]]:
    try:
        tensor = meta.input_tensor_meta(index)
    except (RuntimeError, IndexError):  # it is a number, say
        return "", []
    return _DTYPES.get(tensor.dtype(), "unknown"), list(tensor.sizes())


class Session:
    def __init__(self, path: str, method: str | None) -> None:
        for name in _KERNELS:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        self._path = path
        module = self._load(None)
        names = module.method_names()
        self._method = method or ("forward" if "forward" in names else names[0])
        self._meta = module.method_meta(self._method)
        self._tosa: Any = None

    def _load(self, data: str | None) -> Any:
        clear_log()
        try:
            return portable_lib._load_for_executorch(self._path, data)
        except RuntimeError as error:
            raise UncheckableError(f"ExecuTorch cannot load it: {error}. {last_words()}") from None

    def describe(self) -> tuple[str, str, list[tuple[str, list[int]]]]:
        """The runtime's name, the method's, and the dtype and bounds of each input."""
        from lowerkit._check.runtimes import tosa

        self._tosa = tosa.Method.if_delegated(self._path, self._method)
        forms = [_form(self._meta, at) for at in range(self._meta.num_inputs())]
        runtime = "the TOSA reference model" if self._tosa else "ExecuTorch's runtime"
        return runtime, self._method, forms

    def run(self, values: Sequence[Any]) -> list[Any]:
        if self._tosa:
            return [value for _, value in eager.results_in(self._tosa.run(values))]
        # The file does not say which data file is its own, so each beside it is tried.
        failure = ""
        for data in None, *map(str, sorted(Path(self._path).parent.glob("*.ptd"))):
            try:  # loaded anew, since a method keeps its buffers from one run to the next
                outputs = self._load(data).run_method(self._method, list(values))
            except RuntimeError as error:
                failure = f"ExecuTorch fails: {error}. {last_words()}"
                if not _UNCHECKABLE.search(failure):
                    raise SubjectError(failure) from None
            else:
                return [value for _, value in eager.results_in(outputs)]
        raise UncheckableError(failure)
