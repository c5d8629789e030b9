"""The choices that hold for the whole process."""

import operator
import os
import sys

__all__ = ["get_num_threads", "set_num_threads", "set_progress"]

_threads: int | None = None
_progress: bool | None = None


def set_num_threads(n: int | None) -> None:
    """Limit the threads that one call of lowerkit uses. Results do not depend on the number.

    Args:
        n: The most threads, 1 or more. None brings back the default of `get_num_threads`.

    Example:
        >>> lowerkit.set_num_threads(1)
    """
    global _threads
    count = None if n is None else operator.index(n)
    if count is not None and count < 1:
        raise ValueError(f"the number of threads must be 1 or more, not {count}")
    _threads = count and min(count, sys.maxsize)


def get_num_threads() -> int:
    """The most threads that one call of lowerkit uses.

    Returns:
        The number that was set; or else torch's, if torch is loaded; or else the usable cores.

    Example:
        >>> lowerkit.set_num_threads(4)
        >>> lowerkit.get_num_threads()
        4
    """
    if _threads is not None:
        return _threads
    torch_count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if torch_count is not None:
        return int(torch_count())
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def set_progress(enabled: bool | None) -> None:
    """Allow or forbid the progress that a long export or write shows on a terminal.

    Args:
        enabled: False forbids it. None leaves the choice to the variable LOWERKIT_PROGRESS.

    Example:
        >>> lowerkit.set_progress(False)
    """
    global _progress
    _progress = enabled


def progress_is_allowed() -> bool:
    """What `set_progress` chose, or else whether LOWERKIT_PROGRESS leaves progress on."""
    if _progress is not None:
        return _progress
    return os.environ.get("LOWERKIT_PROGRESS", "").lower() not in ("0", "false", "no", "off")
