"""Writes a model, and streams each weight from where it lies to where it belongs."""

import contextlib
import filecmp
import functools
import glob
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto

from lowerkit._weights import files, stream
from lowerkit.errors import ModelTooLargeError
from lowerkit.onnx._editor.storage import loading, text, weights
from lowerkit.onnx._editor.storage.weights import Origin, Stored
from lowerkit.onnx._file import elements, protos, skeleton

# What each file is to hold. None stands for a data file that is already as it should be.
Contents = dict[str, Sequence[stream.Part] | None]

# Shape inference reads a list of any length for these, and cannot do so from a data file. The list
# may come through calls, or through nodes that a runtime removes, so it is known by its type.
_READ_LONG_LISTS = ("Split", "SplitToSequence", "OneHot")


class _Bulk(NamedTuple):
    """A tensor whose data does not go through protobuf."""

    tensor: TensorProto  # in the copy that is being written
    stored: Stored | None
    raw: stream.Payload
    is_movable: bool

    @property
    def location(self) -> str | None:
        return self.stored.weight.location if self.stored else None


def _in_memory(tensor: TensorProto) -> stream.Payload | None:
    size = elements.raw_size(tensor.data_type, tensor.dims[:]) or 0
    if size < weights.SMALLEST_WEIGHT:
        return None
    if tensor.HasField("raw_data"):
        size = len(tensor.raw_data)
    return stream.Payload(tensor.name, size, lambda: [weights.raw_bytes(tensor)])


def _may_be_sizes(tensor: TensorProto) -> bool:
    is_integer = tensor.data_type in (TensorProto.INT32, TensorProto.INT64)
    return is_integer and len(tensor.dims) == 1 and tensor.dims[0] <= skeleton.MOST_SIZES


def _initializers_in_functions(model: ModelProto) -> list[TensorProto]:
    """onnx.load leaves these unread, and a runtime then looks for them in the working folder."""
    nodes = (node for function in model.functions for node in protos.nodes_under(function))
    return [t for n in nodes for graph in protos.graphs_in(n.attribute) for t in graph.initializer]


class _Draft:
    """A copy of the model, in which tickets give way to their final form."""

    def __init__(self, model: ModelProto) -> None:
        self.model = ModelProto()
        self.model.CopyFrom(model)
        self.bulk: list[_Bulk] = []
        self._stubs = skeleton.Stubs()
        reads_lists = functools.cache(
            lambda: any(protos.is_standard(n, *_READ_LONG_LISTS) for n in protos.all_nodes(model))
        )
        unread = {id(tensor): tensor for tensor in _initializers_in_functions(model)}
        pairs = zip(protos.all_tensors(model), protos.all_tensors(self.model), strict=True)
        for (original, is_movable), (tensor, _) in pairs:
            stored = weights.on_disk(original)
            if not stored and tensor.data_location == TensorProto.EXTERNAL:
                weights.mark_embedded(tensor, None)
            if raw := stored.as_raw(tensor.name) if stored else _in_memory(original):
                stays = id(original) in unread or (_may_be_sizes(tensor) and reads_lists())
                self.bulk.append(_Bulk(tensor, stored, raw, is_movable and not stays))

    def embed(self, bulk: _Bulk) -> None:
        tensor, stored, payload, _ = bulk
        field = weights.RAW_DATA
        if stored:
            weights.mark_embedded(tensor, stored)
            if not stored.perm:
                field = stored.weight.field
                payload = stored.weight.file.part(stored.weight.offset, stored.weight.size)
        elif not tensor.HasField("raw_data"):
            return
        tensor.raw_data = self._stubs.add(payload, field=field)

    def move_out(self, chosen: Sequence[_Bulk], location: str) -> list[stream.Part]:
        """The content of the data file. Tensors that shared their data still do."""
        payloads = {bulk.stored or id(bulk): bulk.raw for bulk in chosen}
        places = dict(zip(payloads, skeleton.place_aligned(payloads.values()), strict=True))
        for bulk in chosen:
            for field in ("raw_data", "external_data", *elements.TYPED_FIELDS):
                bulk.tensor.ClearField(field)
            offset, payload = places[bulk.stored or id(bulk)]
            for key, value in ("location", location), ("offset", offset), ("length", payload.size):
                bulk.tensor.external_data.add(key=key, value=str(value))
            bulk.tensor.data_location = TensorProto.EXTERNAL
        return skeleton.padded(places.values())

    def parts(self, file_format: str) -> list[stream.Part]:
        parts = self._stubs.embed(self.model.SerializeToString())
        skeleton.size_in_one_file(parts, "save it with external data")
        if file_format == text.BINARY:
            return parts
        return [text.render(ModelProto.FromString(stream.join(parts)), file_format)]


def _folder(path: str) -> str:
    return os.path.realpath(os.path.dirname(path))


def _is_in_place(origin: Origin, path: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(origin.file.path)


def _has_another_user(data_path: str, path: str) -> bool:
    """Whether another model in the folder has weights in this file, as a copy or a backup has."""
    names = glob.glob("*.onnx", root_dir=_folder(path)) if os.path.isfile(data_path) else []
    others = (os.path.join(os.path.dirname(path), name) for name in names)
    return any(
        os.path.realpath(other) != os.path.realpath(path) and loading.needs(other, data_path)
        for other in others
    )


def _free_data_name(path: str) -> str:
    name, number = skeleton.data_file_name(path), 0
    while _has_another_user(os.path.join(os.path.dirname(path), name), path):
        number += 1
        name = skeleton.data_file_name(f"{path}.{number}")
    return name


def _carry_data_files(origin: Origin, path: str) -> Contents | None:
    """What to write so that the data files keep their names, or None if they cannot.

    They cannot beside the source: two models would share a file that either may later replace.
    """
    if any(file.is_replaced for file in origin.data_files.values()):
        return None
    if origin.data_files and _folder(path) == _folder(origin.file.path):
        kept: Contents = dict.fromkeys(file.path for file in origin.data_files.values())
        return kept if _is_in_place(origin, path) else None
    contents: Contents = {}
    for location, file in origin.data_files.items():
        target = os.path.join(os.path.dirname(path), os.path.normpath(location))
        plain = os.path.normpath(os.path.join(_folder(path), location))
        is_through_link = _folder(target) != os.path.dirname(plain)
        if is_through_link or plain == os.path.realpath(path):
            return None
        is_own = location == skeleton.data_file_name(path) and not _has_another_user(target, path)
        if is_own or not os.path.lexists(target):
            contents[target] = [file.part(0, file.size)]
        elif os.path.islink(target) or not filecmp.cmp(file.path, target, shallow=False):
            return None
        else:
            contents[target] = None
    return contents


def _keep_data_files(draft: _Draft, origin: Origin, path: str) -> Contents | None:
    """An edit that leaves the external weights alone leaves their files alone too."""
    outside = [bulk for bulk in draft.bulk if bulk.location]
    wanted = {Stored(weight, ()) for weight in origin.weights if weight.location}
    if {bulk.stored for bulk in outside} != wanted:
        return None
    if len(origin.data_files) == 1 and not _is_in_place(origin, path):
        return None  # a single file is named after its model
    if (contents := _carry_data_files(origin, path)) is not None:
        for bulk in outside:
            weights.location_entry(bulk.tensor).value = bulk.location
    return contents


def _lay_out(model: ModelProto, origin: Origin | None, path: str, outside: bool | None) -> Contents:
    draft = _Draft(model)
    # In a model with data files, a weight that was added or read into memory joins them.
    joins = bool(origin and origin.data_files)
    leaves = [
        outside is not False
        and bool(bulk.location or (bulk.is_movable and (outside or (joins and not bulk.stored))))
        for bulk in draft.bulk
    ]
    contents = None
    if origin and outside is None and leaves == [bool(bulk.location) for bulk in draft.bulk]:
        contents = _keep_data_files(draft, origin, path)
    if contents is None:
        contents = {}
        if chosen := [bulk for bulk, leaving in zip(draft.bulk, leaves, strict=True) if leaving]:
            name = _free_data_name(path)
            contents[os.path.join(os.path.dirname(path), name)] = draft.move_out(chosen, name)
    for bulk, leaving in zip(draft.bulk, leaves, strict=True):
        if not leaving:
            draft.embed(bulk)
    return contents | {path: draft.parts(text.format_of(path))}


def _copy_unedited(model: ModelProto, origin: Origin, path: str) -> Contents | None:
    """Protobuf has many spellings of one message, and only a copy keeps the source's."""
    if text.format_of(path) != origin.format or origin.file.size > skeleton.LARGEST_MODEL:
        return None
    try:
        if loading.digest_of(model.SerializeToString()) != origin.digest:
            return None
    except (EncodeError, ValueError):  # it has grown past 2 GiB
        return None
    contents = _carry_data_files(origin, path)
    return None if contents is None else contents | {path: [origin.file.part(0, origin.file.size)]}


def _plan(model: ModelProto, origin: Origin | None, path: str, outside: bool | None) -> Contents:
    keeps_layout = outside is None or not (outside or (origin and origin.data_files))
    if origin and keeps_layout and (contents := _copy_unedited(model, origin, path)):
        return contents
    if outside is None:
        with contextlib.suppress(ModelTooLargeError):
            return _lay_out(model, origin, path, None)
    return _lay_out(model, origin, path, outside is not False)


def _check_place_for_data(path: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path!r} is not a regular file, so it can have no data file")
    if _folder(os.path.realpath(path)) != _folder(path):
        raise ValueError(
            f"{path!r} is a link out of its folder, which would part the model from its data "
            "file; give the path that it leads to"
        )


def _check_targets(contents: Collection[str], origin: Origin | None, path: str) -> None:
    """No write may leave the source, or a file that a link leads to, in a broken state."""
    data_targets = [target for target in contents if target != path]
    for target in data_targets:
        if os.path.islink(target):
            raise ValueError(f"the data file {target!r} is a link, which onnx would not load")
    if origin is None:
        return
    needed = {os.path.realpath(file.path) for file in origin.data_files.values()}
    if not _is_in_place(origin, path):
        needed.add(os.path.realpath(origin.file.path))
        suspects = list(contents)
    elif data_targets and _folder(path) != _folder(origin.file.path):
        raise ValueError(f"{path!r} leads to the source, whose data must stay in its own folder")
    else:
        suspects = []
    for target in suspects:
        if os.path.realpath(target) in needed:
            raise ValueError(f"cannot write {target!r}: the model {origin.file.path!r} needs it")


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _make_folders(folder: str, top: str, stack: contextlib.ExitStack) -> None:
    """Those below `top`. They go again if the write fails."""
    if folder != top and not os.path.isdir(folder):
        _make_folders(os.path.dirname(folder), top, stack)
        os.mkdir(folder)
        stack.callback(_remove_if_empty, folder)


def save(model: ModelProto, origin: Origin | None, path: str, external_data: bool | None) -> int:
    """Returns the bytes that the model and its data files take."""
    sources = origin.files() if origin else []
    for source in sources:
        source.check()
    plan = _plan(model, origin, path, None if external_data is None else bool(external_data))
    contents = {target: parts for target, parts in plan.items() if parts is not None}
    _check_targets(contents, origin, path)
    # The source may be rewritten through a link, as long as its data files stay as they are.
    if len(contents if origin and _is_in_place(origin, path) else plan) > 1:
        _check_place_for_data(path)
    # Nothing may fail once the new files are in place.
    size = sum(stream.size_of(contents[t]) if t in contents else os.path.getsize(t) for t in plan)
    targets = {os.path.realpath(target) for target in contents}
    with contextlib.ExitStack() as stack:
        for source in sources:
            if not source.is_replaced and os.path.realpath(source.path) in targets:
                stack.enter_context(source.being_replaced())
        for target in contents.keys() - {path}:
            _make_folders(os.path.dirname(target), os.path.dirname(path), stack)
        files.write_files(contents)
    return size
