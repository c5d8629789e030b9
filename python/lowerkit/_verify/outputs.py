"""Gets the bytes of an export into a folder, whether the call writes them or returns them."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple


class Call(NamedTuple):
    """A call that ends in a model's bytes. Each function gets an empty folder."""

    destination: str  # as a message names it, or "" if the model is returned
    run: Callable[[Path], Any]  # makes the user's call
    files: Callable[[Any, Path], Path]  # from that call's result and folder: where its files are
    repeat: Callable[[Path], object]  # makes the call again, with its files in the folder
    file_name: str = ""  # of the model among those files, if it has a destination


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
    if isinstance(file, io.BytesIO):  # stock treats these specially, so it must get the real one
        start = file.tell()
        result = export(file)
        with file.getbuffer() as written:
            copy.write_bytes(written[start : file.tell()])
        return result
    with copy.open("wb") as opened:
        return export(_Copier(opened, getattr(file, "name", None), file if is_real else None))


def returned(export: Callable[[bool], Any], save: Callable[[Any, Path], object]) -> Call:
    """Describes a call that returns its model.

    `export(is_real)` is the user's call or a repeat of it, and `save` writes out its result.
    """

    def files(result: Any, folder: Path) -> Path:
        save(result, folder)
        return folder

    return Call("", lambda _: export(True), files, lambda folder: save(export(False), folder))


def written(destination: Any, name: str, export: Callable[[Any, bool], Any]) -> Call | None:
    """Describes a call, `export(destination, is_real)`, that writes its model.

    The bytes for a file-like object are also copied to a file called `name`.
    """
    if isinstance(destination, str | bytes | os.PathLike):
        path = Path(os.fsdecode(destination)).absolute()
        # Stock treats the three kinds of path differently.
        kind = next((plain for plain in (str, bytes) if isinstance(destination, plain)), Path)
        return Call(
            repr(os.fsdecode(destination)),
            lambda _: export(destination, True),
            lambda _, __: path.parent,
            lambda folder: export(kind(folder / path.name), False),
            path.name,
        )
    if not hasattr(destination, "write"):  # stock says what is wrong with it
        return None

    def into(folder: Path, is_real: bool) -> Any:
        return _export_and_copy(
            lambda file: export(file, is_real), destination, folder / name, is_real=is_real
        )

    return Call(
        f"a {type(destination).__name__}",
        lambda folder: into(folder, True),
        lambda _, folder: folder,
        lambda folder: into(folder, False),
        name,
    )
