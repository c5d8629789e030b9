"""Runs a piece of work once for each call in it that can fail, with that call failing."""

import collections
import ctypes
import enum
import errno
import gc
import itertools
import os
import sys

from onnx_ir.serde import SerdeError

from lowerkit import _C


class Fault(enum.IntEnum):
    """As in faults.c."""

    MEMORY = 1  # malloc and its kin
    OBJECT = 2  # Python's allocator
    THREAD = 3
    WRITE = 4
    READ = 5
    SIGNAL = 6  # a read or a write is interrupted
    SHORT = 7  # a read or a write moves only a part


_ERRNOS = {Fault.WRITE: (errno.ENOSPC,), Fault.READ: (errno.EIO,)}
_ALLOCATIONS = Fault.MEMORY, Fault.OBJECT

_library = ctypes.PyDLL(_C.__file__)
_library.faults_install()
_allocated_bytes = ctypes.CDLL(None).__sanitizer_get_current_allocated_bytes
_allocated_bytes.restype = ctypes.c_size_t


def _is_due_to(error, fault):
    while isinstance(error, SerdeError):  # onnx_ir wraps each error of its serializer
        error = error.__cause__
    if fault in _ALLOCATIONS:
        return isinstance(error, MemoryError)
    return isinstance(error, OSError) and error.errno in _ERRNOS.get(fault, ())


def _attempt(fault, turn, work, check):
    """Whether the fault "raised" or was "survived", or None if the work has no such turn."""
    gc.collect()  # empties the free lists, which would hide allocations
    _library.faults_arm(fault, turn)
    try:
        result = work()
    except Exception as error:
        if not (_library.faults_disarm() and _is_due_to(error, fault)):
            error.add_note(f"with {fault.name} failing at turn {turn}")
            raise
        result = FAILED
    came = _library.faults_disarm()
    assert check(result), f"a wrong state with {fault.name} failing at turn {turn}"
    return came and ("raised" if result is FAILED else "survived")


FAILED = object()


def _sweep(fault, work, check):
    attempts = (_attempt(fault, turn, work, check) for turn in itertools.count())
    return collections.Counter(itertools.takewhile(bool, attempts))


def _usage(watched):
    sys._clear_type_cache()
    gc.collect()
    files = len(os.listdir("/proc/self/fd"))
    return _allocated_bytes(), files, sum(map(sys.getrefcount, watched))


def sweep(fault, work, check, watched=()):
    """Counts the outcomes. `check` judges each result, or FAILED after the fault's own exception.

    A leak comes with every sweep, whereas caches fill once. So one sweep must leave the heap, to
    the byte, and the open files and the references to `watched` as it found them.
    """
    gc.freeze()  # or each collection would walk all of torch
    try:
        outcomes, usages = _sweep(fault, work, check), (ctypes.c_ssize_t * 3)()
        for _ in range(4):
            usages[:] = _usage(watched)
            _sweep(fault, work, check)
            if (after := _usage(watched))[0] <= usages[0] and after[1:] == tuple(usages[1:]):
                print(fault.name, dict(outcomes))
                return outcomes
            growth, after = str([new - old for old, new in zip(usages, after, strict=True)]), None
    finally:
        gc.unfreeze()
    raise AssertionError(f"each sweep of {fault.name} leaks [bytes, files, references]: {growth}")
