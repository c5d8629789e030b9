"""Stops a writer before each call that can change a file."""

import contextlib
import sys

_MODULES = ("posix", "io", "_io", "fcntl", "lowerkit._C")
# Any call into those modules is a step, unless it is known to leave the files alone.
_HARMLESS = {
    *("stat", "lstat", "fstat", "statvfs", "readlink", "listdir", "scandir", "getcwd", "fspath"),
    *("listxattr", "getxattr", "_path_normpath", "_path_splitroot_ex", "getpid", "uname", "dup"),
    *("urandom", "sched_getaffinity", "cpu_count", "close", "lseek", "fileno", "read", "seek"),
    *("tell", "segment_size", "join", "onnx_scan", "onnx_splice", "__exit__"),
}


def _is_step(function):
    is_ours = getattr(function, "__module__", None) in _MODULES
    is_file_method = type(getattr(function, "__self__", None)).__name__ == "FileIO"
    return (is_ours or is_file_method) and function.__name__ not in _HARMLESS


@contextlib.contextmanager
def at_each_step(action):
    def watch(frame, event, function):
        if event == "c_call" and _is_step(function):
            action()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
