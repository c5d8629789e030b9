"""The hidden folder in which a writer prepares its files, beside their target.

The folder is also the writer's claim to the target. A writer makes its own, and then looks at the
others: it steps back if a live one has the same target, and it removes those of dead writers. A
writer shows that it lives by a lock on a file in its folder. Where there are no locks, its
process number and the age of its files must tell.

Looking at the others means listing the target's folder, which may be large. So whoever has the
turn also keeps a flag up: a symbolic link, named after the target, to its lock. A writer that
finds no flag has no rival, and lists a large folder only now and then, to clean up.
"""

import contextlib
import errno
import itertools
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from lowerkit._weights import paths

PREFIX = ".lowerkit-"
FOLDER_NAME = re.compile(
    re.escape(PREFIX) + r"(?P<key>[0-9a-f]{8})-(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-\w{8}"
)
# The subfolder for files that the target may come to depend on.
LENT = "data"
# Says whether a file beside the target depends on the workspace at this path.
IsNeeded = Callable[[str], bool]

_SINGLE_FILE = re.compile(re.escape(PREFIX) + r"[0-9a-f]{16}\.tmp")  # see `files.write_new`
_FLAG = re.compile(re.escape(PREFIX) + r"(?P<key>[0-9a-f]{8})")
# How many of a folder's names a turn lists, on average.
_NAMES_PER_TURN = 256
_LOCK_FILE = "lock"
# The lock file's size tells the writer's state. Unlike content, a size needs no room on the disk.
_STARTING, _LOCKED, _WITHOUT_LOCK = 0, 1, 2
# A writer that holds no lock counts as dead when it has changed no file for this many seconds.
_START_SECONDS, _IDLE_SECONDS = 10, 600
_LONGEST_PAUSE_SECONDS = 0.1
# What a host writes to a scratch folder is a model without its weights.
_SCRATCH_FOLDER_BYTES = 64 << 20
_NO_FOLDER_HERE = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG),
    *(errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP),
)


def _lock(descriptor: int, *, as_owner: bool) -> None:
    """Locks the file. An owner waits for the lock, and others get a BlockingIOError."""
    if sys.platform == "win32":
        import msvcrt

        try:
            msvcrt.locking(descriptor, msvcrt.LK_LOCK if as_owner else msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX if as_owner else fcntl.LOCK_SH | fcntl.LOCK_NB)


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _machine() -> str:
    """A name for this machine, shared only by processes that see the same process ids."""
    if sys.platform == "win32":
        return _digest(os.environ.get("COMPUTERNAME", ""))
    else:  # noqa: RET505
        return _digest(f"{os.uname().nodename} {paths.identity('/proc/self/ns/pid')}")


def _has_ended(name: re.Match[str]) -> bool:
    if name["machine"] != _machine():
        return False
    if int(name["process"]) == os.getpid():
        return all(space.name != name[0] for space in _open.copy())
    if sys.platform != "win32":  # where any signal would end the process
        try:
            os.kill(int(name["process"]), 0)
        except OSError as error:
            return error.errno == errno.ESRCH
    return False


def _is_alive(folder: str, name: re.Match[str], now: float) -> bool:
    state, changed = _WITHOUT_LOCK, 0.0
    try:
        changed = os.lstat(folder).st_mtime
        lock = paths.stat_of(os.path.join(folder, _LOCK_FILE))
        state = lock.st_size if lock else _STARTING
        if state == _LOCKED:
            with open(os.path.join(folder, _LOCK_FILE), "rb", buffering=0) as file:
                _lock(file.fileno(), as_owner=False)
            return False
    except BlockingIOError:
        return True
    except (ImportError, OSError):
        pass
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        changed = max([changed, *(entry.stat().st_mtime for entry in entries)])
    patience = _START_SECONDS if state == _STARTING else _IDLE_SECONDS
    return now - changed < patience and not _has_ended(name)


def make_folder(path: str, *, is_private: bool = False) -> None:
    """Makes a folder that we can use whatever the umask. Unless private, others may enter it."""
    os.mkdir(path, 0o700 if is_private else 0o777)
    mode, wanted = stat.S_IMODE(os.stat(path).st_mode), 0o700 if is_private else 0o711
    if mode | wanted != mode:
        with contextlib.suppress(OSError):
            os.chmod(path, mode | wanted)


def remove(folder: str) -> None:
    for _ in range(2):  # a network file system may hold on to a file that was just closed
        if os.path.lexists(folder):
            with contextlib.suppress(OSError):
                shutil.rmtree(folder, ignore_errors=True)


def _owner_of(flag: str) -> str | None:
    """The lock of the workspace that raised it. None if it is down, and empty if it is no link."""
    try:
        return os.readlink(flag)
    except OSError as error:
        return None if error.errno == errno.ENOENT else ""


# For each large folder, the turns that this process may still take there without a sweep.
_free_turns: dict[str, int] = {}


class Workspace:
    """One writer's hidden folder and its lock. `path` is None where no folder can be made."""

    def __init__(self, parent: str, key: str, is_needed: IsNeeded | None) -> None:
        self.name = f"{PREFIX}{key}-{_machine()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.path: str | None = None
        self.holder = threading.get_ident(), paths.identity(parent), key
        self._parent, self._key, self._is_needed = parent, key, is_needed
        self._numbers = itertools.count()
        self._lock_file: IO[bytes] | None = None
        self._spared: list[str] = []
        self._flag, self._has_adopted_flag = os.path.join(parent, PREFIX + key), False
        self._as_owner = os.path.join(self.name, _LOCK_FILE)

    def new_name(self) -> str:
        assert self.path is not None
        return os.path.join(self.path, str(next(self._numbers)))

    def lent_path(self, name: str) -> str:
        """The place for a file of this relative name, on which the target may come to depend."""
        assert self.path is not None
        path = self.path
        for part in (LENT, *name.split(os.sep)):
            if not os.path.isdir(path):
                make_folder(path)
            path = os.path.join(path, part)
        return path

    def start(self, *, is_private: bool = False) -> None:
        self.path = os.path.join(self._parent, self.name)
        make_folder(self.path, is_private=is_private)
        file = open(os.path.join(self.path, _LOCK_FILE), "xb", buffering=0)  # noqa: SIM115
        state = _LOCKED if self.hold(file) else _WITHOUT_LOCK
        with contextlib.suppress(OSError):
            file.truncate(state)

    def hold(self, file: IO[bytes]) -> bool:
        """Locks the file until the workspace is closed. False where there are no locks."""
        self._lock_file = file
        try:
            _lock(file.fileno(), as_owner=True)
        except (ImportError, OSError):
            return False
        return True

    def _clear(self, folder: str) -> None:
        has_lent = os.path.isdir(os.path.join(folder, LENT))
        if has_lent and (self._is_needed is None or self._is_needed(folder)):
            self._spared.append(folder)
        else:
            remove(folder)

    def _survey(self) -> tuple[set[str], set[str]]:
        """Removes dead writers' files. Returns the keys of the live ones, and of the flags."""
        assert self.path is not None
        now = os.stat(self.path).st_mtime  # a file server has its own clock
        names, live, flagged = [], set(), set()
        with contextlib.suppress(PermissionError):
            names = os.listdir(self._parent)
        if len(names) >= _NAMES_PER_TURN:
            _free_turns[self._parent] = len(names) // _NAMES_PER_TURN
        for name in [name for name in names if name.startswith(PREFIX)]:
            path = os.path.join(self._parent, name)
            if _SINGLE_FILE.fullmatch(name):
                with contextlib.suppress(OSError):
                    if now - os.lstat(path).st_ctime > _IDLE_SECONDS:
                        os.unlink(path)
            elif flag := _FLAG.fullmatch(name):
                flagged.add(flag["key"])
            elif name != self.name and (parts := FOLDER_NAME.fullmatch(name)):
                if _is_alive(path, parts, now):
                    live.add(parts["key"])
                else:
                    self._clear(path)
        return live, flagged

    def _is_alone(self) -> bool:
        """Sweeps the folder, and says whether no live writer has the same target."""
        live, flagged = self._survey()
        for key in flagged - live - {self._key}:  # only whoever has the turn may lower a flag
            with contextlib.suppress(OSError), _opened(Workspace(self._parent, key, None)) as space:
                space.start()
                space._adopt_flag(lambda: space._key not in space._survey()[0])
        return self._key not in live

    def _adopt_flag(self, is_alone: Callable[[], bool]) -> bool:
        """A flag is a dead writer's if it stays the same while no live one is found."""
        owner = _owner_of(self._flag)
        self._has_adopted_flag = is_alone() and owner is not None and owner == _owner_of(self._flag)
        return self._has_adopted_flag

    def sweep_if_due(self) -> bool:
        """False if it has found a live writer with the same target."""
        if not (free := _free_turns.pop(self._parent, 0)):
            return self._is_alone()
        if free > 1:
            _free_turns[self._parent] = free - 1
        return True

    def take_turn(self) -> bool:
        """False if another writer may have it."""
        if sys.platform != "win32":  # where only some users may make links
            try:
                os.symlink(self._as_owner, self._flag)
            except FileExistsError:
                return self._adopt_flag(self._is_alone)
            except OSError:  # not every file system has links
                pass
            else:
                return self.sweep_if_due()
        return self._is_alone()

    def let_go(self) -> None:
        if self._lock_file is not None:
            with contextlib.suppress(OSError):
                self._lock_file.close()

    def close(self) -> None:
        spared, self._spared = self._spared, []
        if self._has_adopted_flag or _owner_of(self._flag) == self._as_owner:
            self._has_adopted_flag = False
            with contextlib.suppress(OSError):
                os.unlink(self._flag)
        self.let_go()
        for folder in (*spared, *([self.path] if self.path else [])):
            self._clear(folder)


_open: set[Workspace] = set()


def _forget_in_child() -> None:
    """Closes a forked child's copies of the locks, which would make a dead parent look alive."""
    while _open:
        _open.pop().let_go()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def _opened(space: Workspace) -> Iterator[Workspace]:
    try:
        _open.add(space)
        yield space
    finally:
        if space in _open:  # and not in a child that was forked meanwhile
            try:
                space.close()
            finally:
                _open.discard(space)


def _claim(space: Workspace, target: str) -> bool:
    if not os.path.basename(target) or (os.path.exists(target) and not os.path.isfile(target)):
        return True  # a pipe, a device or a folder is not replaced
    try:
        space.start()
    except OSError as error:
        if error.errno not in _NO_FOLDER_HERE:
            raise
        space.close()
        space.path = None
        # No writer can replace the file here, so its own lock will do. On Windows that lock would
        # stop our own writes.
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                space.hold(open(os.open(target, os.O_WRONLY), "wb", buffering=0))  # noqa: SIM115
        return True
    return space.take_turn()


@contextlib.contextmanager
def turn(target: str, is_needed: IsNeeded | None = None) -> Iterator[Workspace]:
    """Waits until no other thread or process writes the target, whose links must be resolved."""
    parent, key = paths.folder_of(target), _digest(os.path.basename(target).casefold())
    holder = threading.get_ident(), paths.identity(parent), key
    if held := [space for space in _open.copy() if space.holder == holder]:
        yield held[0]
        return
    while True:
        with _opened(Workspace(parent, key, is_needed)) as space:
            if _claim(space, target):
                yield space
                return
        # A random pause parts two writers that have stepped back for each other.
        time.sleep(_LONGEST_PAUSE_SECONDS * os.urandom(1)[0] / 255)


def _temporary_folders(size: int) -> list[str]:
    """The system's folder, if there is one with this much room."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(folder := tempfile.gettempdir()).free >= size:
            return [folder]
    return []


def scratch_file(size: int) -> IO[bytes]:
    """A file with no name: in the temporary folder, beside this thread's target, or in memory."""
    own = [s.path for s in _open.copy() if s.path and s.holder[0] == threading.get_ident()]
    for folder in (*_temporary_folders(size), *own):
        with contextlib.suppress(OSError):
            return tempfile.TemporaryFile(buffering=0, prefix=PREFIX, dir=folder)
    if sys.platform == "linux":
        return open(os.memfd_create("lowerkit"), "r+b", buffering=0)
    else:  # noqa: RET505
        return tempfile.TemporaryFile(buffering=0)


@contextlib.contextmanager
def scratch_folder(fallback: Workspace, size: int) -> Iterator[str]:
    """An empty folder: in the temporary one if that has `size` to spare, or in the workspace."""
    with contextlib.ExitStack() as stack:
        home = fallback
        for parent in _temporary_folders(_SCRATCH_FOLDER_BYTES + size if fallback.path else 0):
            space = stack.enter_context(_opened(Workspace(parent, os.urandom(4).hex(), None)))
            with contextlib.suppress(OSError):
                space.start(is_private=True)
                space.sweep_if_due()
                home = space
        if home.path is None:
            raise PermissionError(
                errno.EACCES, "neither the model's folder nor a temporary one can be written"
            )
        make_folder(folder := home.new_name(), is_private=True)
        yield folder
