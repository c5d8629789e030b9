"""Replaces a file and the files that it depends on, so that a kill leaves the old set or the new.

The main file changes by one rename. The others cannot change in the same instant, so meanwhile a
stand-in takes the main file's place, which reads copies of the new ones in the workspace. They are
copies because a rename would take them from the stand-in, and onnx refuses a second hard link.
"""

import contextlib
import errno
import filecmp
import functools
import os
import re
import signal
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, TypeAlias

from lowerkit import _C
from lowerkit._weights import paths, permissions, stream, workspace
from lowerkit._weights.paths import is_same_file
from lowerkit._weights.progress import progress_bar
from lowerkit._weights.workspace import Workspace

__all__ = ["Replacement", "is_overwritten", "is_same_file", "turn", "write_files", "write_new"]

Parts: TypeAlias = Sequence[stream.Part]
# Finished content: a file in the workspace, or a scratch file where there is no workspace.
_Staged: TypeAlias = str | IO[bytes]

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
# The file may be writable all the same: it is a mount point, its folder is closed or sticky, or
# its file system has no renames.
_NO_RENAME = (
    *(errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.ENOSYS, errno.EOPNOTSUPP),
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def _blame(path: str, *aliases: str) -> Iterator[None]:
    """Makes an OSError name the user's path, not a temporary one, an alias or none."""
    try:
        yield
    except OSError as error:
        name = error.filename
        if error.errno is not None and (name in (None, *aliases) or workspace.PREFIX in str(name)):
            raise type(error)(error.errno, error.strerror, path) from None
        raise


def _is_open_here(facts: os.stat_result) -> bool:
    for folder in ("/proc/self/fd", "/dev/fd"):
        if os.path.isdir(folder):
            for number in os.listdir(folder):
                with contextlib.suppress(OSError):
                    if os.path.samestat(os.fstat(int(number)), facts):
                        return True
            break
    return False


def is_overwritten(path: str) -> bool:
    """Whether the file itself must get the new content, since someone may read it by a handle.

    An empty file may be another process's NamedTemporaryFile.
    """
    if not os.path.isfile(path):
        return False
    facts = os.stat(path)
    is_descriptor = any(re.search(r"(^|/)fd/\d+$", link) for link in paths.hops(path)[:-1])
    return is_descriptor or facts.st_size == 0 or _is_open_here(facts)


@contextlib.contextmanager
def _termination_put_off() -> Iterator[None]:
    """Holds back the signals that would end the process with no exception."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    held = [n for n in numbers if is_main and signal.getsignal(n) is signal.SIG_DFL]
    received: list[int] = []
    try:
        for number in held:
            signal.signal(number, lambda number, _: received.append(number))
        yield
    finally:
        for number in held:
            signal.signal(number, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)


@contextlib.contextmanager
def _reading(staged: _Staged) -> Iterator[stream.FileRange]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(staged, "rb", 0)) if isinstance(staged, str) else staged
        yield stream.FileRange(file.fileno(), 0, os.fstat(file.fileno()).st_size)


def _write_at(descriptor: int, offset: int, part: stream.Part) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    stream.write(descriptor, [part])


def _fill(descriptor: int, new: stream.FileRange, old_size: int) -> None:
    """Overwrites an open file with new content.

    The file grows first, so a full disk shows before any old byte is lost. Its first byte is 0
    until all others are right, so that a mix of two models cannot be loaded.
    """

    def copy(start: int, end: int) -> None:
        if start < end:
            _write_at(descriptor, start, new._replace(offset=start, size=end - start))

    copy(max(old_size, 1), new.size)
    _write_at(descriptor, 0, b"\0")
    copy(1, min(old_size, new.size))
    os.ftruncate(descriptor, new.size)
    copy(0, min(1, new.size))
    os.close(os.dup(descriptor))  # a network file system reports a failed write only now


def _clone(source: str, target: str, mode: int) -> None:
    opener = functools.partial(os.open, mode=mode)
    with _reading(source) as whole, open(target, "xb", buffering=0, opener=opener) as file:
        done = 0
        # This shares the blocks where the file system can. The plain copy reports any error.
        if copy_range := getattr(os, "copy_file_range", None):
            with contextlib.suppress(OSError):
                while count := copy_range(whole.descriptor, file.fileno(), 1 << 28):
                    done += count
        stream.write(file.fileno(), [whole._replace(offset=done, size=whole.size - done)])


class _Target:
    """One path, which is given new content."""

    def __init__(self, job: "Replacement", path: str, real: str, *, keeps_file: bool) -> None:
        self.path, self.real = path, real
        self._job, self._space, self._keeps_file = job, job.space, keeps_file
        self._moved: str | None = None
        self._copied: _Staged | None = None
        with self.blamed():
            is_replaced_link = os.path.islink(real) and not keeps_file and os.path.isfile(real)
            self.old = None if is_replaced_link else paths.stat_of(real)
        self.first_mode = 0o600 if self.old else 0o666  # until it has the old file's permissions

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        return _blame(self.path, self.real)

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe or a device. A folder counts too, so that opening it fails."""
        return not stat.S_ISREG(self.old.st_mode) if self.old else not os.path.basename(self.real)

    def _write(self, descriptor: int, parts: Parts) -> None:
        with progress_bar(os.path.basename(self.path), stream.size_of(parts)) as progress:
            stream.write(descriptor, parts, progress)

    def _write_file(self, name: str, flags: int, parts: Parts) -> None:
        descriptor = os.open(name, _WRITE | flags, self.first_mode)
        try:
            # Before it renames a file over an old one, ext4 sends it to the disk, so that a power
            # cut leaves one of the two. It skips that for a file whose blocks were reserved.
            if self.old is None:
                _C.reserve(descriptor, stream.size_of(parts))
            self._write(descriptor, parts)
        finally:
            os.close(descriptor)

    def stage(self, parts: Parts) -> _Staged:
        if self._space.path is None:
            file = self._job.stack.enter_context(workspace.scratch_file(stream.size_of(parts)))
            self._write(file.fileno(), parts)
            return file
        self._write_file(name := self._space.new_name(), os.O_CREAT | os.O_EXCL, parts)
        self.give_permissions(name)
        return name

    def give_permissions(self, name: str) -> None:
        if self.old:
            permissions.copy(self.real, self.old, name)

    def prepare(self, parts: Parts) -> _Staged | None:
        """Writes the new content where it does no harm yet. None if that is already its place."""
        if self.is_stream:
            self._write_file(self.real, os.O_CREAT | os.O_TRUNC, parts)
            return None
        if self.old:  # a rename would get around the permissions of a read-only file
            os.close(os.open(self.real, _WRITE))
        elif self._space.path is None:
            open(self.real, "xb").close()
            self._job.undo.append(lambda: os.unlink(self.real))
        if self._keeps_file and self.old and not self.old.st_size and (name := self._second_name()):
            # An empty file is filled under its second name, while another keeps its place.
            self._job.undo += lambda: os.replace(name, self.real), lambda: os.truncate(name, 0)
            if self.move(self.stage([])):
                self._write_file(name, 0, parts)
                self._keeps_file = False
                return name
        return self.stage(parts)

    def _second_name(self) -> str | None:
        if self._space.path is not None:
            with contextlib.suppress(OSError):  # not every file system has hard links
                os.link(self.real, name := self._space.new_name())
                return name
        return None

    def move(self, staged: _Staged) -> bool:
        """Renames the content into place, if that is allowed."""
        if not isinstance(staged, str):
            return False
        self._moved = staged
        return _rename(staged, self.real)

    def _overwrite(self, name: str, staged: _Staged, new: stream.FileRange) -> None:
        """Copies the content into the file itself, and the old content back if that fails."""
        with contextlib.ExitStack() as stack:
            descriptor = os.open(name, _WRITE | os.O_CREAT, 0o666)
            stack.callback(_close, descriptor)
            old_size = os.fstat(descriptor).st_size
            backup = stack.enter_context(workspace.scratch_file(old_size))
            with contextlib.suppress(PermissionError), _reading(name) as old:
                stream.write(backup.fileno(), [old])
            before = self._copied
            try:
                _fill(descriptor, new, old_size)
                self._copied = staged
            except BaseException:
                self._copied = before
                if self._job.is_ours():
                    with contextlib.suppress(OSError), _reading(backup) as old:
                        os.ftruncate(descriptor, old_size)
                        _write_at(descriptor, 0, old)
                raise

    def put(self, staged: _Staged) -> None:
        if not self._keeps_file and self.move(staged):
            return
        if not os.path.lexists(self.real):
            self._job.undo.append(lambda: _remove(self.real))
        with _reading(staged) as new:
            # The finished copy keeps the file's place while the file is filled.
            if self._keeps_file and (name := self._second_name()) and self.move(staged):
                try:
                    self._overwrite(name, staged, new)
                finally:
                    if self._job.is_ours():
                        self.move(name)
            else:
                with _termination_put_off():
                    self._overwrite(self.real, staged, new)

    def holds(self, staged: _Staged) -> bool:
        """Whether this content is in place, even if Ctrl-C came just after its rename."""
        is_moved = isinstance(staged, str) and self._moved == staged and not os.path.lexists(staged)
        return is_moved or self._copied == staged

    def put_for_now(self, staged: _Staged) -> None:
        """Like `put`, but a failure of the job brings the old file back.

        The backup is a second hard link, which onnx allows for the main file only.
        """
        if not self._keeps_file and (backup := self._second_name()):
            self._job.undo.append(lambda: os.replace(backup, self.real))
            if self.move(staged):
                return
            self._job.undo.pop()
        self._put_over_copy(staged)

    def _put_over_copy(self, staged: _Staged) -> None:
        with _reading(self.real) as old:
            backup = self.stage([old])
        try:
            self.put(staged)
        finally:
            if self.holds(staged):
                self._job.undo.append(lambda: self.put(backup))

    def put_aside_and_replace(self, staged: _Staged) -> None:
        """Replaces a file that nothing reads now. A failure of the job brings it back."""
        if not os.path.lexists(self.real):
            self._job.undo.append(lambda: _remove(self.real))
            self.put(staged)
            return
        if self._space.path is not None:
            aside = self._space.new_name()
            self._job.undo.append(lambda: _move_back(aside, self.real))
            if _rename(self.real, aside):
                open(self.real, "xb").close()  # see `_write_file` on renaming over a file
                self.put(staged)
                return
        self._put_over_copy(staged)


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _move_back(aside: str, path: str) -> None:
    if os.path.lexists(aside):
        os.replace(aside, path)


def _rename(source: str, target: str) -> bool:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


class Replacement:
    """One change of a main file and its companions, in the workspace of the main file's turn."""

    def __init__(self, space: Workspace, path: str, *, keeps_file: bool) -> None:
        self.space = space
        self.stack = contextlib.ExitStack()
        self.undo: list[Callable[[], object]] = []
        self._process = os.getpid()
        real = paths.resolved(paths.anchored(path))
        self._main = _Target(self, path, real, keeps_file=keeps_file)
        self._companions: dict[str, tuple[_Target, Parts]] = {}

    def is_ours(self) -> bool:
        """Whether this process began the job. A forked child leaves the files alone."""
        return os.getpid() == self._process

    def add(self, name: str, path: str, parts: Parts) -> None:
        """Adds a companion, which the main file calls `name`. A link at `path` is replaced."""
        self._companions[name] = _Target(self, path, paths.anchored(path), keeps_file=False), parts

    def _lend(self, name: str, target: _Target, staged: str) -> None:
        lent = self.space.lent_path(name)
        try:
            _clone(staged, lent, target.first_mode)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            # After a kill in the next few renames, onnx would refuse this until the next save.
            _remove(lent)
            try:
                os.link(staged, lent)
            except OSError:
                raise error from None
        target.give_permissions(lent)

    def _put_stand_in(self, stand_in: Callable[[str], Parts], staged: dict[str, _Staged]) -> None:
        main = self._main
        if self.space.path is None:  # zeros at least keep the old file from reading the new ones
            self.stack.enter_context(_termination_put_off())
            parts: Parts = [bytes(os.path.getsize(main.real))]
        else:
            parts = stand_in(f"{self.space.name}/{workspace.LENT}/")
        interim = main.stage(parts)
        for name, content in staged.items():
            if isinstance(content, str):
                with (target := self._companions[name][0]).blamed():
                    self._lend(name, target, content)
        main.put_for_now(interim)

    def _swap_only_companion(self, final: _Staged, staged: dict[str, _Staged]) -> bool:
        """Finishes with one rename if only a single companion changes, and says whether it did.

        That is the case with new weights for an old graph.
        """
        if len(staged) != 1 or not isinstance(final, str):
            return False
        [(name, content)] = staged.items()
        if not _has_same_bytes(final, self._main.real):
            return False
        with (target := self._companions[name][0]).blamed():
            if not target.move(content):
                return False
        with contextlib.suppress(OSError):
            self._main.put(final)
        return True

    def run(self, parts: Parts, stand_in: Callable[[str], Parts] | None = None) -> None:
        """Write every file in full, and only then put them in place.

        `stand_in(prefix)` is the main file with that prefix before the name of each companion. It
        is needed if the old main file may read a companion.
        """
        main, final = self._main, None
        with self.stack, main.blamed():
            # The job and its targets refer to each other, which must not keep the weights alive.
            self.stack.callback(self._companions.clear)
            try:
                staged = {}
                for name, (target, content) in self._companions.items():
                    with target.blamed():
                        if (prepared := target.prepare(content)) is not None:
                            staged[name] = prepared
                final = main.prepare(parts)
                if stand_in and staged and final is not None:
                    if self._swap_only_companion(final, staged):
                        return
                    self._put_stand_in(stand_in, staged)
                for name, prepared in staged.items():
                    with (target := self._companions[name][0]).blamed():
                        target.put_aside_and_replace(prepared)
                if final is not None:
                    main.put(final)
            except BaseException as error:
                if not self.is_ours():
                    raise
                if final is None or not main.holds(final):
                    # Each step leaves a whole set, so it is safe to stop at one that fails.
                    with contextlib.suppress(OSError):
                        while self.undo:
                            self.undo.pop()()
                    raise
                if not isinstance(error, OSError):
                    raise
        if self.space.path is not None:
            workspace.remove(os.path.join(self.space.path, workspace.LENT))


def _has_same_bytes(first: str, second: str) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except PermissionError:
        return False


@contextlib.contextmanager
def turn(path: str, is_needed: workspace.IsNeeded | None = None) -> Iterator[Workspace]:
    """Waits for the other writers to this path, and keeps them waiting until the block ends."""
    with contextlib.ExitStack() as stack:
        with _blame(path):
            real = paths.resolved(paths.anchored(path))
            space = stack.enter_context(workspace.turn(real, is_needed))
        yield space


def write_files(contents: Mapping[str, Parts]) -> None:
    """Write files that do not name each other. After an error, all are as they were."""
    *others, path = contents
    with turn(path) as space:
        job = Replacement(space, path, keeps_file=is_overwritten(path))
        for other in others:
            job.add(other, paths.resolved(other), contents[other])
        job.run(contents[path])


def write_new(path: str, parts: Parts) -> bool:
    """Writes a file where there is none, without a turn, which takes longer than a small write.

    False if that has failed, and then nothing is left.
    """
    hidden = os.path.join(os.path.dirname(path), f"{workspace.PREFIX}{os.urandom(8).hex()}.tmp")
    try:
        with open(hidden, "xb", buffering=0) as file:
            stream.write(file.fileno(), parts)
        os.replace(hidden, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(hidden)
        if not isinstance(error, OSError):
            raise
        return False
    return True
