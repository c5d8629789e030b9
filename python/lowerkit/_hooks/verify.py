"""`lowerkit run --verify`: wraps each entry point that ends in a model's bytes.

These wrappers are no target. They lie on top of the targets' own, and stay when those are undone.
"""

import functools
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from lowerkit._hooks.seams import Patch, Stock, Tally
from lowerkit._patching.import_watch import ImportWatcher
from lowerkit._verify import against_stock
from lowerkit._wording import as_line, say

_MODEL = "model.onnx"
# These would leave a second set of reports among the user's.
_REPORTS = ("report", "profile", "dump_exported_program", "verify")


class _Copier:
    """Stands for a file-like destination, and keeps a copy. With no `target` it only copies."""

    def __init__(self, copy: BinaryIO, name: object, target: Any) -> None:
        self._copy, self._target = copy, target
        if name is not None:  # its extension chooses the format
            self.name = name

    def write(self, data: bytes) -> int:
        from lowerkit._weights import stream  # it loads NumPy, which must wait for the script

        if self._target is not None:
            stream.write(self._target, [data])
        return self._copy.write(data)

    def flush(self) -> None:
        if hasattr(self._target, "flush"):
            self._target.flush()


def _export_and_copy(export: Callable[[Any], Any], file: Any, copy: Path, *, is_real: bool) -> Any:
    if isinstance(file, io.BytesIO):  # stock makes a case of these
        start = file.tell()
        result = export(file)
        with file.getbuffer() as written:
            copy.write_bytes(written[start : file.tell()])
        return result
    with copy.open("wb") as opened:
        return export(_Copier(opened, getattr(file, "name", None), file if is_real else None))


def _verify_result(
    label: str, export: Callable[[bool], Any], save: Callable[[Any, Path], object]
) -> Any:
    """`export(is_real)` is the user's call, or stock's repeat of it."""

    def gather(result: Any, folder: Path) -> Path:
        save(result, folder)
        return folder

    return against_stock.verify(
        label, lambda folder: save(export(False), folder), lambda _: export(True), gather
    )


def _verify_written(label: str, destination: Any, export: Callable[[Any, bool], Any]) -> Any:
    """As `_verify_result`, for `export(destination, is_real)`."""
    if isinstance(destination, str | bytes | os.PathLike):
        path = Path(os.fsdecode(destination)).absolute()
        # Stock treats the three differently.
        kind = next((plain for plain in (str, bytes) if isinstance(destination, plain)), Path)
        return against_stock.verify(
            f"{label} to {os.fsdecode(destination)!r}",
            lambda folder: export(kind(folder / path.name), False),
            lambda _: export(destination, True),
            lambda _, __: path.parent,
        )
    if not hasattr(destination, "write"):  # stock says what is wrong with it
        return export(destination, True)

    def into(folder: Path, is_real: bool) -> Any:
        return _export_and_copy(
            lambda file: export(file, is_real), destination, folder / _MODEL, is_real=is_real
        )

    return against_stock.verify(
        f"{label} to a {type(destination).__name__}",
        lambda folder: into(folder, False),
        lambda folder: into(folder, True),
        lambda _, folder: folder,
    )


def _export_onnx(stock: Stock, model: Any, args: Any = (), f: Any = None, *a: Any, **k: Any) -> Any:
    def export(destination: Any, is_real: bool) -> Any:
        options = k if is_real else {name: k[name] for name in k if name not in _REPORTS}
        return stock(model, args, destination, *a, **options)

    if f is not None:
        return _verify_written("ONNX export", f, export)
    return _verify_result(
        "ONNX export",
        lambda is_real: export(None, is_real),
        lambda program, folder: program.save(folder / _MODEL),
    )


def _save_onnx(stock: Stock, self: Any, destination: Any, **options: Any) -> Any:
    from lowerkit.onnx._dynamo import program

    if program.holds_stubs(self.model):
        say(as_line("cannot verify a save, since the script turned on the onnx target itself"))
        return stock(self, destination, **options)
    return _verify_written("ONNX save", destination, lambda to, _: stock(self, to, **options))


def _lower_to_tosa(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    return _verify_result(
        "TOSA export",
        lambda _: stock(*args, **kwargs),
        lambda result, folder: (folder / "model.tosa").write_bytes(result.processed_bytes),
    )


def _save_nnapi(blob: Any, weights: Any, facts: object, folder: Path) -> None:
    from lowerkit._weights import files, torch_memory

    (folder / "model").write_bytes(blob)
    (folder / "interface").write_text(repr(facts))
    files.write_files({str(folder / "weights"): list(map(torch_memory.as_array, weights))})


def _serialize_nnapi(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    return _verify_result(
        "NNAPI export",
        lambda _: stock(*args, **kwargs),
        lambda result, to: _save_nnapi(result[0], result[1], (*result[2:4], result[5]), to),
    )


def _convert_to_nnapi(
    stock: Stock, model: Any, inputs: Any, serializer: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if serializer is not None:  # the script has chosen, and stock's repeat would use the same one
        return stock(model, inputs, serializer, *args, **kwargs)
    return _verify_result(
        "NNAPI export",
        lambda _: stock(model, inputs, serializer, *args, **kwargs),
        lambda result, to: _save_nnapi(result[1].numpy(), result[2], result[3:], to),
    )


# Once a module is imported: each function to wrap, from that module on, and its wrapper.
_ENTRY_POINTS: dict[str, dict[str, Callable[..., Any]]] = {
    "torch.onnx": {
        "export": _export_onnx,
        "utils.export": _export_onnx,
        "ONNXProgram.save": _save_onnx,
    },
    "executorch.backends.arm.tosa.backend": {"TOSABackend._preprocess": _lower_to_tosa},
    "torch.backends._nnapi.serializer": {"serialize_model": _serialize_nnapi},
    "torch.backends._nnapi.prepare": {"process_for_nnapi": _convert_to_nnapi},
}


def _outermost(serve: Callable[..., Any], stock: Stock, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs) if against_stock.is_inside() else serve(stock, *args, **kwargs)


def _wrap_entry_points(host: ModuleType) -> None:
    patch = Patch(Tally())
    for path, serve in _ENTRY_POINTS[host.__name__].items():
        *owners, name = path.split(".")
        try:
            owner = functools.reduce(getattr, owners, host)
            patch.wrap(owner, name, functools.partial(_outermost, serve))
        except AttributeError as error:
            say(as_line(f"cannot verify {host.__name__}.{path}: {error}"))
    patch.apply()


def install() -> None:
    """Call it after `patch()`, so that each host gets these wrappers last."""
    ImportWatcher(_wrap_entry_points).watch(frozenset(_ENTRY_POINTS))
    for name in _ENTRY_POINTS.keys() & sys.modules.keys():
        _wrap_entry_points(sys.modules[name])
