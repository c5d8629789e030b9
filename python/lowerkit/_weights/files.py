"""Writes files so that they appear whole or not at all."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence

from lowerkit import _C
from lowerkit._weights import stream
from lowerkit._weights.progress import progress_bar

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)


def _name_beside(path: str) -> str:
    # Not derived from the target's name, which may already be as long as a name can be.
    return os.path.join(os.path.dirname(path), f".lowerkit-{os.urandom(8).hex()}.tmp")


def _remove(path: str | None) -> None:
    if path is not None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def is_same_file(first: str, second: str) -> bool:
    facts = _stat(first), _stat(second)
    return facts[0] is not None and facts[1] is not None and os.path.samestat(facts[0], facts[1])


@contextlib.contextmanager
def _blame(path: str) -> Iterator[None]:
    """Makes an OSError name the user's path, not a temporary one or none."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and (
            error.filename is None or ".lowerkit-" in str(error.filename)
        ):
            raise type(error)(error.errno, error.strerror, path) from None
        raise


class _NewFile:
    """The next content of one path, on its way there."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._real_path = os.path.realpath(path)
        self._old = _stat(path)
        self._staged: str | None = None
        self._backup: str | None = None
        self._opened_in_place = False
        self._renamed = False

    def _can_stage(self) -> bool:
        if self._old is None:
            return bool(os.path.basename(self.path))
        # An empty file has nothing to lose, and may be a NamedTemporaryFile that its owner will
        # read through a handle that is already open.
        return (
            stat.S_ISREG(self._old.st_mode)
            and self._old.st_size > 0
            and is_same_file(self.path, self._real_path)
        )

    def _open(self) -> int:
        if not self._can_stage():
            descriptor = os.open(self.path, _WRITE | os.O_CREAT | os.O_TRUNC, 0o666)
            self._opened_in_place = True
            return descriptor
        if self._old is None:
            self._staged = _name_beside(self._real_path)
            return os.open(self._staged, _WRITE | os.O_CREAT | os.O_EXCL, 0o666)
        # A rename would get around the permissions of a read-only file.
        os.close(os.open(self.path, _WRITE))
        self._staged = _name_beside(self._real_path)
        try:
            descriptor = os.open(self._staged, _WRITE | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            import tempfile

            descriptor, self._staged = tempfile.mkstemp(prefix=".lowerkit-")
        return descriptor

    def _copy_permissions(self) -> None:
        if self._old is None or self._staged is None:
            return
        # Some file systems have no owners or modes, and only root may give a file away.
        if hasattr(os, "chown"):
            for owner in (-1, self._old.st_uid):
                with contextlib.suppress(OSError):
                    os.chown(self._staged, owner, self._old.st_gid)
        with contextlib.suppress(OSError):
            os.chmod(self._staged, stat.S_IMODE(self._old.st_mode))

    def write(self, parts: Sequence[stream.Part]) -> None:
        size = stream.size_of(parts)
        descriptor = self._open()
        try:
            # Before it renames a file over an old one, ext4 sends it to the disk, so that a power
            # cut leaves one of the two. It skips that for a file whose blocks were reserved.
            if self._old is None:
                _C.reserve(descriptor, size)
            with progress_bar(os.path.basename(self.path), size) as progress:
                stream.write(descriptor, parts, progress)
        finally:
            os.close(descriptor)
        self._copy_permissions()

    def keep_backup(self) -> None:
        if self._old is not None and self._staged is not None:
            self._backup = _name_beside(self._real_path)
            with contextlib.suppress(OSError):  # not every file system has hard links
                os.link(self._real_path, self._backup)

    def commit(self) -> None:
        if self._staged is None:
            return
        self._renamed = True
        try:
            os.replace(self._staged, self._real_path)
        except OSError as error:
            self._renamed = False
            # The file is writable, but it is a mount point or its folder is not writable.
            refusals = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)
            if self._old is None or error.errno not in refusals:
                raise
            shutil.copyfile(self._staged, self._real_path)

    def is_committed(self) -> bool:
        return self._renamed and self._staged is not None and not os.path.exists(self._staged)

    def roll_back(self) -> None:
        with contextlib.suppress(OSError):
            if self._opened_in_place:
                os.truncate(self.path, 0)
            elif self.is_committed() and self._old is None:
                os.unlink(self._real_path)
            elif self.is_committed() and self._backup is not None:
                os.replace(self._backup, self._real_path)

    def clean_up(self) -> None:
        _remove(self._staged)
        _remove(self._backup)


def write_files(contents: Mapping[str, Sequence[stream.Part]]) -> None:
    """Write every file in full, and only then put them in place, in the order given."""
    files = [_NewFile(path) for path in contents]
    process = os.getpid()  # a child forked meanwhile must leave the files to us
    try:
        for file in files:
            with _blame(file.path):
                file.write(contents[file.path])
        for file in files[:-1]:
            file.keep_backup()
        for file in files:
            with _blame(file.path):
                file.commit()
    except BaseException:
        # Ctrl-C can land just after the last rename, when all is already in place.
        if os.getpid() == process and not files[-1].is_committed():
            for file in files:
                file.roll_back()
        raise
    finally:
        if os.getpid() == process:
            for file in files:
                file.clean_up()
