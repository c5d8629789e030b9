"""Writes a `.pte` or `.ptd` in full before it replaces the old file."""

import logging
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._weights import files, stream

_log = logging.getLogger()


def _from_file(item: Any) -> stream.Payload:
    """From executorch 1.6, a backend may keep its data in a file."""

    def fetch() -> Iterator[stream.Segment]:
        with open(item._path, "rb") as file:
            yield from iter(lambda: file.read(1 << 23), b"")

    return stream.Payload(item._path, len(item), fetch)


def _parts(cord: Any) -> list[stream.Part]:
    return [memoryview(x) if isinstance(x, bytes) else _from_file(x) for x in cord._buffers]


def install(host: ModuleType, patch: Patch) -> None:
    manager = host.ExecutorchProgramManager
    writers = "save", "write_to_file", "write_tensor_data_to_file"
    require_fingerprint(
        host,
        [*(f"{manager.__name__}.{x}" for x in writers), "Cord"],
        {"1f68175ad7": "executorch 1.4", "8f506d687d": "executorch 1.5 and 1.6"},
    )

    def save(stock: Stock, self: Any, path: Any) -> Any:
        if type(self) is not manager or type(path) is not str or not path.endswith(".pte"):
            return stock(self, path)
        try:
            files.write_files({path: _parts(self._pte_data)})
        except Exception as error:  # stock logs it too, and does not raise
            _log.error("Error while saving to %s: %s", path, error)
        else:
            _log.info("Saved exported program to %s", path)
            patch.count_call()
        return None

    def save_data(stock: Stock, self: Any, outdir: Any) -> Any:
        if not self._tensor_data or not isinstance(outdir, str | os.PathLike):
            return stock(self, outdir)
        cords = {tag.removesuffix(".ptd") + ".ptd": x for tag, x in self._tensor_data.items()}
        for name in cords:
            _log.info("Writing data file to %s", name)
        files.write_files({os.path.join(outdir, name): _parts(x) for name, x in cords.items()})
        patch.count_call()
        return None

    patch.wrap(manager, "save", save)
    patch.wrap(manager, "write_tensor_data_to_file", save_data)
