"""The checker of `lowerkit run --check`. It loads neither torch nor NumPy before the script."""

import collections
import contextlib
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from lowerkit._verify.exports import Export
from lowerkit._wording import as_line, counted, printable, say

# The sizes to try for an axis that NNAPI's example marks as flexible, with a 0.
_FLEXIBLE_SIZES = 8, 32, 224
_EXPORTING_LIBRARIES = "torchao.", "torch.ao.", "executorch.backends."


class _Origin(NamedTuple):
    model: Any
    args: Any
    kwargs: dict[str, Any]


# By the name of a method. An export with only one has None.
_Origins = dict[str | None, _Origin]


class EagerChecker:
    """A program is checked against the module that it came from, through any number of steps."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origins] = {}
        self.verdicts: collections.Counter[str] = collections.Counter()

    def _origins_of(self, model: Any, args: Any = (), kwargs: Any = None) -> _Origins:
        import torch

        from lowerkit._check import nesting

        if id(model) in self._origins:
            return self._origins[id(model)]
        if isinstance(model, dict):
            return {key: x for key in model for x in self._origins_of(model[key]).values()}
        if isinstance(model, torch.export.ExportedProgram):
            args, kwargs = model.example_inputs or (args, kwargs)
            model = model.module()
        # Tracing may write to the inputs.
        args, kwargs = nesting.mapped((args, kwargs or {}), lambda _, leaf: nesting.copied(leaf))
        return {None: _Origin(model, args, kwargs)} if callable(model) else {}

    def _remember(self, result: Any, origins: _Origins) -> None:
        with contextlib.suppress(TypeError):  # it is None or a tuple, from which no export starts
            weakref.finalize(result, self._origins.pop, id(result), None).atexit = False
            self._origins[id(result)] = origins

    def _report(self, export: Export, method: str | None, origin: _Origin) -> Any:
        from lowerkit._check import against_eager
        from lowerkit._check.nesting import Inputs

        subject = export.result
        if export.call.destination:
            subject = export.files / export.call.file_name
        for args in (
            _without_flexible_sizes(origin.args) if export.format == "NNAPI" else [origin.args]
        ):
            inputs = Inputs(origin.model, args, origin.kwargs)
            report = against_eager.check_inputs(origin.model, subject, inputs, method=method)
            if report.verdict != "not checked":
                break
        return report

    def _announce(self, label: str, verdict: str, reason: str) -> None:
        self.verdicts[verdict] += 1
        say(as_line(printable(f"{label}: {'WRONG' if verdict == 'wrong' else verdict}: {reason}")))

    @contextlib.contextmanager
    def check(self, export: Export) -> Iterator[None]:
        if export.format == "TOSA":  # a part of a .pte, which is checked whole
            yield
            return
        origins: _Origins = {}
        failure = "the model that it came from is not known"
        try:
            origins = self._origins_of(export.model, export.args, export.kwargs)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        yield
        self._remember(export.result, origins)
        # An Edge program cannot run until it is a .pte.
        if export.format == "Edge program" or (export.format == "program" and _is_a_librarys()):
            return
        if not origins:
            self._announce(export.label, "not checked", failure)
        for method, origin in origins.items():
            label = export.label + (f", method {method!r}" if len(origins) > 1 else "")
            try:
                report = self._report(export, method, origin)
            except Exception as error:  # the export itself has succeeded
                self._announce(label, "not checked", f"{type(error).__name__}: {error}")
                continue
            self._announce(label, report.verdict, report.reason)
            for line in report._lines()[1:] if report.verdict == "wrong" else ():
                say(f"  {line}".rstrip())

    def summary(self) -> str:
        right, wrong, unchecked = (self.verdicts[x] for x in ("right", "wrong", "not checked"))
        line = f"checked {counted(right + wrong, 'export')}: {right} right"
        line += f", {wrong} WRONG" if wrong else ""
        return as_line(line + (f"; {unchecked} not checked" if unchecked else ""))


def _is_a_librarys() -> bool:
    """Quantizers export the patterns that they look for."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(str(name).startswith(_EXPORTING_LIBRARIES) for name in names)


def _without_flexible_sizes(args: Any) -> Iterator[list[Any]]:
    import torch

    tensors = [args] if isinstance(args, torch.Tensor) else list(args)
    if all(tensor.numel() for tensor in tensors):
        yield tensors
        return
    for size in _FLEXIBLE_SIZES:
        generator, filled = torch.Generator().manual_seed(0), []
        for x in tensors:
            values = torch.randn([each or size for each in x.shape], generator=generator)
            if x.is_quantized:
                values = torch.quantize_per_tensor(values, x.q_scale(), x.q_zero_point(), x.dtype)
            filled.append(x if x.numel() else values if x.is_quantized else values.to(x.dtype))
        yield filled
