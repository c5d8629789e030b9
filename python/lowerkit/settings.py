"""The choices that hold for the whole process."""

import operator
import os
import sys

_threads: int | None = None
_progress: bool | None = None


def set_num_threads(n: int | None) -> None:
    """Use at most `n` threads in one call. None brings back the default."""
    global _threads
    count = None if n is None else operator.index(n)
    if count is not None and count < 1:
        raise ValueError(f"the number of threads must be 1 or more, not {count}")
    _threads = count and min(count, sys.maxsize)


def get_num_threads() -> int:
    """The count that was set; or else torch's, if torch is loaded; or else the usable cores."""
    if _threads is not None:
        return _threads
    torch_count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if torch_count is not None:
        return int(torch_count())
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def set_progress(enabled: bool | None) -> None:
    """Allow or forbid progress bars. None leaves the choice to LOWERKIT_PROGRESS."""
    global _progress
    _progress = enabled


def progress_is_allowed() -> bool:
    if _progress is not None:
        return _progress
    return os.environ.get("LOWERKIT_PROGRESS", "").lower() not in ("0", "false", "no", "off")
