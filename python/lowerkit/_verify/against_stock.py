"""Has stock repeat an export, and reports whether the bytes, or the exported programs, agree.

Stock runs first, in a forked child. So it meets the same model, random state and caches as lowerkit
does, and whatever it does to them is gone with the child.
"""

import collections
import contextlib
import json
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NoReturn

from lowerkit._verify import facts
from lowerkit._verify.exports import PROGRAM_FILE, Export
from lowerkit._wording import as_line, counted, say

Verdict = Literal["same", "different", "unverified"]

_BLOCK = 1 << 20
_PHRASES: dict[Verdict, str] = {
    "same": "same bytes as stock",
    "different": "the bytes DIFFER from stock's",
    "unverified": "not compared",
}
_PROGRAM_PHRASES: dict[Verdict, str] = _PHRASES | {
    "same": "the program agrees with stock's",
    "different": "the program DIFFERS from stock's",
}


def _be_stock(export: Callable[[Path], object], folder: Path, failure: Path) -> NoReturn:
    code = 1
    try:
        silence = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(silence, descriptor)
        sys.stdout = sys.stderr = open(silence, "w", errors="ignore")  # noqa: SIM115
        # OpenMP's threads are not in the child, and it would wait for them for ever.
        sys.modules["torch"].set_num_threads(1)
        export(folder)
        code = 0
    except BaseException as error:
        while error.__cause__ is not None:
            error = error.__cause__
        first_line = next(iter(str(error).strip().splitlines()), "")[:200]
        failure.write_text(f"{type(error).__name__}: {first_line}", errors="replace")
    finally:
        os._exit(code)


def _run_stock(export: Callable[[Path], object], folder: Path) -> str | None:
    """Returns why stock gave no result, if it gave none."""
    if sys.platform == "win32":
        return "this system has no fork"
    failure, draws = folder.with_name("failure"), random.getstate()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
    except OSError as error:
        return f"cannot start a process for stock: {error.strerror}"
    if child == 0:
        random.setstate(draws)  # Python seeds it afresh in a child
        _be_stock(export, folder, failure)
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except ChildProcessError:  # the program has the system reap its children
        code = 0
    except BaseException:
        with contextlib.suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        raise
    if failure.exists():
        return f"stock fails with {failure.read_text()}"
    if code < 0:
        return f"stock was ended by signal {-code}"
    return f"stock exits with status {code}" if code else None


def _first_difference(stock: Path, ours: Path) -> int | None:
    with stock.open("rb") as first, ours.open("rb") as second:
        offset = 0
        while (left := first.read(_BLOCK)) == (right := second.read(_BLOCK)):
            if not left:
                return None
            offset += len(left)
    pairs = enumerate(zip(left, right, strict=False))
    return offset + next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))


def _compare_files(stock_folder: Path, our_folder: Path) -> tuple[Verdict, str]:
    files = sorted(stock_folder.iterdir())
    differences, missing = [], 0
    for stock in files:
        ours = our_folder / stock.name
        if not ours.exists():
            missing += 1
        elif not ours.is_file():
            return "unverified", "the destination cannot be read back"
        elif (offset := _first_difference(stock, ours)) is not None:
            sizes = f"{ours.stat().st_size:,} bytes, and stock's has {stock.stat().st_size:,}"
            differences.append(f"{stock.name!r} from byte {offset:,}; it has {sizes}")
    if missing:
        differences.append(f"stock writes {counted(missing, 'more file')}")
    if differences:
        return "different", "; ".join(differences)
    if not files:
        return "unverified", "stock wrote nothing"
    return "same", counted(sum(file.stat().st_size for file in files), "byte")


def _compare_programs(stock_folder: Path, our_folder: Path) -> tuple[Verdict, str]:
    ours, stock = (json.loads((f / PROGRAM_FILE).read_text()) for f in (our_folder, stock_folder))
    if found := list(facts.compare(ours, stock)):
        return "different", f"{counted(len(found), 'difference')}, first {found[0]}"
    methods = stock.get("methods", {"": stock}).values()
    return "same", counted(sum(len(method["nodes"]) for method in methods), "node")


class StockChecker:
    """The checker of `--verify`. `become_stock` turns every target off, and runs in the child.

    `fixes` counts those that have changed a model so far, by name.
    """

    def __init__(
        self, become_stock: Callable[[], object], fixes: Callable[[], collections.Counter[str]]
    ) -> None:
        self._become_stock, self._fixes = become_stock, fixes
        self._verdicts: collections.Counter[Verdict] = collections.Counter()

    @contextlib.contextmanager
    def check(self, export: Export) -> Iterator[None]:
        def repeat(folder: Path) -> None:
            self._become_stock()
            export.call.repeat(folder)

        stock_folder = export.new_folder()
        failure, earlier_fixes = _run_stock(repeat, stock_folder), self._fixes()
        yield
        verdict: Verdict = "unverified"
        compare, phrases = _compare_files, _PHRASES
        if export.format.endswith("program"):
            compare, phrases = _compare_programs, _PROGRAM_PHRASES
        try:
            if not (detail := failure):
                verdict, detail = compare(stock_folder, export.files)
        except Exception as error:  # the export itself has succeeded
            detail = f"{type(error).__name__}: {error}"
        self._verdicts[verdict] += 1
        fixes = ", ".join(self._fixes() - earlier_fixes) if verdict != "same" else ""
        cause = fixes and f"; lowerkit has mended {fixes}"
        say(as_line(f"{export.label}: {phrases[verdict]} ({detail}){cause}"))

    def summary(self) -> str:
        same, different, unverified = (self._verdicts[verdict] for verdict in _PHRASES)
        line = (
            f"compared {counted(same + different, 'export')}: {same} with the same bytes as stock"
        )
        line += f", {different} different" if different else ""
        return as_line(line + (f"; {unverified} not compared" if unverified else ""))
