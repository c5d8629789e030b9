"""Decides where a model and its data files lie, for everything that reads or writes one.

- A link to a model is followed, unless that would part the model from its data, or change a file
  of a download cache.
- A data file is written as a plain file in the model's folder, since onnx loads no other. A link
  in its place is replaced, or refused if it leads out of the folder.
- A data file is read through links that stay in the model's folder or in its download cache.

It imports onnx only when it has to look into another model.
"""

import contextlib
import errno
import filecmp
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from lowerkit._weights import files, paths, workspace
from lowerkit._weights.files import Parts
from lowerkit.onnx._file import written

# Hugging Face's cache names each file after a hash of its content.
_BLOB = re.compile(r"/blobs/([0-9a-f]{2}/)?([0-9a-f]{40}|[0-9a-f]{64})\Z")
_LENT = re.compile(rf"{workspace.FOLDER_NAME.pattern}/{workspace.LENT}/")


def data_file_name(model_path: str) -> str:
    """NAME.onnx.data, less any '..', since onnx refuses to load a location that holds one."""
    return re.sub(r"\.(?=\.)", "_", f"{os.path.basename(model_path)}.data")


def lasting_name(location: str) -> str:
    """The name that a data file was to get, if a writer was killed before it got there."""
    lent = _LENT.match(location.replace(os.sep, "/"))
    return location[lent.end() :] if lent else location


def is_left_over(data_path: str) -> bool:
    """Whether a killed writer left this data file, which goes when no model names it."""
    return bool(_LENT.search(Path(data_path).as_posix()))


def _is_blob(path: str) -> bool:
    spellings = *map(os.path.abspath, paths.hops(path)), os.path.realpath(path)
    return any(_BLOB.search(Path(spelling).as_posix()) for spelling in spellings)


def _blob_stores(model_path: str) -> Iterator[str]:
    """For CACHE/REPOSITORY/snapshots/..., the repository's own store and the shared one."""
    for hop in paths.hops(model_path):
        for folder in Path(os.path.realpath(paths.folder_of(hop))).parents:
            if folder.name == "snapshots":
                yield from (str(home / "blobs") for home in folder.parents[:2])


def find_data_file(model_path: str, location: str) -> str:
    """The path of a data file that a model may be trusted with."""
    if not isinstance(location, str) or not location or "\0" in location:
        raise ValueError(f"the data location {location!r} is not a file name")
    path = os.path.join(os.path.dirname(model_path), location)
    if not os.path.isabs(location) and os.pardir not in os.path.normpath(location).split(os.sep):
        if paths.stat_of(path) is None:
            if "\\" in location and os.sep != "\\":
                raise ValueError(
                    f"the data location {location!r} has a backslash, which only Windows reads "
                    "as the end of a folder's name; save the model with '/' there"
                )
            raise FileNotFoundError(errno.ENOENT, "the model's data file is missing", path)
        homes = map(paths.folder_of, (model_path, paths.resolved(model_path)))
        if any(paths.leads_into(path, home) for home in homes) or (
            _is_blob(path) and any(paths.leads_into(path, s) for s in _blob_stores(model_path))
        ):
            return path
    raise ValueError(f"the data location {location!r} is outside the model's folder")


def _locations_in(path: str) -> set[str]:
    from lowerkit.onnx._file import references

    return references.locations_in(path)


def _neighbours(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except PermissionError:
        return []


def _is_needed(workspace_path: str) -> bool:
    folder, name = os.path.split(workspace_path)
    try:
        found = itertools.chain.from_iterable(map(_locations_in, _neighbours(folder)))
        return any(location.startswith(name) for location in found)
    except (ImportError, OSError):
        return True


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


class Destination:
    """A model's path, during one writer's turn at it. `open_destination` makes it."""

    def __init__(self, path: str, space: workspace.Workspace) -> None:
        self.path = path
        self.can_rename = space.path is not None
        self.is_overwritten = files.is_overwritten(path) or not self.can_rename
        self._space = space
        self._spared: set[object] = set()

    def data_path(self, name: str) -> str:
        return os.path.join(os.path.dirname(self.path), os.path.normpath(name))

    def scratch_folder(self, size: int = 0) -> contextlib.AbstractContextManager[str]:
        return workspace.scratch_folder(self._space, size)

    def hidden_folder(self) -> str:
        """A new folder, from which a file can be renamed into place. Needs `can_rename`."""
        workspace.make_folder(folder := self._space.new_name())
        return folder

    def spare(self, model_path: str, data_paths: Iterable[str]) -> None:
        """Keeps every write away from the files of this other model."""
        for path in (model_path, *data_paths):
            if paths.is_same_name(path, self.path):
                raise ValueError(f"cannot write {self.path!r}: the model {model_path!r} needs it")
            self._spared.add(paths.identity(path))

    @functools.cached_property
    def _old_locations(self) -> set[str]:
        return _locations_in(self.path)

    @functools.cached_property
    def _needed_by_others(self) -> set[object]:
        """The data files of the other models in the folder, such as a backup made with `cp`."""
        return {
            paths.identity(self.data_path(location))
            for other in _neighbours(paths.folder_of(self.path))
            for location in _locations_in(other)
            if not paths.is_same_name(other, self.path)
        }

    def _is_taken(self, name: str) -> bool:
        found = paths.identity(self.data_path(name))
        return found is not None and (found in self._spared or found in self._needed_by_others)

    def _subfolders(self, name: str) -> list[str]:
        return [self.data_path(str(folder)) for folder in Path(name).parents[-2::-1]]

    def _is_plain_place(self, name: str) -> bool:
        path = self.data_path(name)
        return (
            not any(
                os.path.islink(folder) or os.path.isfile(folder)
                for folder in self._subfolders(name)
            )
            and not os.path.islink(path)
            and os.path.normpath(name).casefold()
            not in (os.path.basename(hop).casefold() for hop in paths.hops(self.path))
        )

    def is_named_after(self, name: str) -> bool:
        """As model.onnx.data and model.onnx_data_1 are after model.onnx."""
        return bool(re.match(rf"{re.escape(os.path.basename(self.path))}.*data", name))

    def may_write(self, name: str) -> bool:
        """Whether a data file can have this name: it is free, or only the old model's."""
        if not self._is_plain_place(name):
            return False
        if not os.path.lexists(path := self.data_path(name)):
            return True
        is_own = self.is_named_after(name) or any(
            lasting_name(old) == os.path.normpath(name) for old in self._old_locations
        )
        return is_own and os.path.isfile(path) and not self._is_taken(name)

    def has_copy(self, name: str, original: str) -> bool:
        """Whether another file with the original's bytes lies under this name."""
        path = self.data_path(name)
        return (
            self._is_plain_place(name)
            and os.path.isfile(path)
            and not paths.is_same_file(original, path)
            and filecmp.cmp(original, path, shallow=False)
        )

    def free_data_name(self) -> str:
        """NAME.onnx.data, or else the first of NAME.onnx.1.data and so on that no model needs."""
        numbered = (f"{self.path}.{number}" for number in itertools.count(1))
        names = map(data_file_name, itertools.chain([self.path], numbered))
        return next(name for name in names if not self._is_taken(name))

    def check_place_for_data(self, names: Iterable[str] = ()) -> None:
        path = self.path
        if paths.is_same_file(path, os.devnull):
            return
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path!r} is not a regular file, so it can have no data file")
        real = paths.resolved(path)
        if os.path.islink(real) or (real != path and not paths.is_same_folder(real, path)):
            raise ValueError(
                f"{path!r} is a link out of its folder, which would part the model from its data "
                "file; give the path that it leads to"
            )
        for data in map(self.data_path, names):
            if os.path.islink(data) and not paths.leads_into(data, paths.folder_of(path)):
                raise ValueError(
                    f"the data file {data!r} is a link out of its folder, which onnx would not load"
                )
            if os.path.isdir(data):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), data)
            if os.path.exists(data) and not os.path.isfile(data):
                raise ValueError(f"the data file {data!r} is not a regular file")
            if os.path.normpath(data) == os.path.normpath(real):
                raise ValueError(f"{path!r} is a link to its own data file")

    def _old_model_may_read(self, names: Iterable[str]) -> bool:
        if not os.path.isfile(self.path) or not os.path.getsize(self.path):
            return False
        return any(os.path.lexists(self.data_path(n)) or n in self._old_locations for n in names)

    def write(
        self,
        model: Parts,
        data: Mapping[str, Parts] | None = None,
        relocated: Callable[[str], Parts] | None = None,
    ) -> None:
        """Write the model, and the data files under their normalised names.

        `relocated(prefix)` gives the model with that prefix before each of those names.
        """
        data = data or {}
        if data:
            self.check_place_for_data(data)
        job = files.Replacement(self._space, self.path, keeps_file=self.is_overwritten)
        is_discarded = bool(data) and paths.is_same_file(self.path, os.devnull)
        with contextlib.ExitStack() as stack:
            for name, parts in data.items():
                for folder in [] if is_discarded else self._subfolders(name):
                    if not os.path.isdir(folder):
                        os.mkdir(folder)
                        stack.callback(_remove_if_empty, folder)
                job.add(name, os.devnull if is_discarded else self.data_path(name), parts)
            job.run(model, relocated if self._old_model_may_read(data) else None)
        for listener in written.listeners:
            listener(self.path)


@contextlib.contextmanager
def open_destination(path: str) -> Iterator[Destination]:
    """Waits for any other writer to this path. The same thread may open it again."""
    if _is_blob(path):
        raise ValueError(
            f"{path!r} is in Hugging Face's cache, where a file is named after its content and "
            "may be shared; write to a path outside the cache"
        )
    with files.turn(path, _is_needed) as space:
        yield Destination(path, space)
