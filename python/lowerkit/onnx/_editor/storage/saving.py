"""Writes a model, and streams each weight from where it lies to where it belongs."""

import codecs
import collections
import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto

from lowerkit._weights import paths, stream
from lowerkit._weights.files import Parts
from lowerkit.errors import ModelTooLargeError
from lowerkit.onnx._editor.storage import data_files, loading, text, weights
from lowerkit.onnx._editor.storage.data_files import Bulk
from lowerkit.onnx._editor.storage.weights import Origin, Stored
from lowerkit.onnx._file import elements, formats, protos, references, skeleton
from lowerkit.onnx._file.destination import (
    Destination,
    is_left_over,
    lasting_name,
    open_destination,
)

# What each data file is to hold, by its name. None stands for one that is already as it should be.
Data = dict[str, Parts | None]

# Shape inference reads a list of any length for these, and cannot do so from a data file. The list
# may come through calls, or through nodes that a runtime removes, so it is known by its type.
_READ_LONG_LISTS = ("Split", "SplitToSequence", "OneHot")


class _Plan(NamedTuple):
    model: Parts
    data: Data
    draft: Callable[[], "_Draft"]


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
    """The initializers of the subgraphs in functions, which must stay out of data files.

    onnx.load would leave them unread, and a runtime would look for them in the working folder.
    """
    nodes = (node for function in model.functions for node in protos.nodes_under(function))
    return [t for n in nodes for graph in protos.graphs_in(n.attribute) for t in graph.initializer]


class _Draft:
    """The copy of the model that is written. Each ticket becomes a stub or a real location."""

    def __init__(self, model: ModelProto) -> None:
        self.model = ModelProto()
        self.model.CopyFrom(model)
        self.bulk: list[Bulk] = []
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
                self.bulk.append(Bulk(tensor, stored, raw, is_movable and not stays))

    def embed(self, bulk: Bulk) -> None:
        tensor, stored, payload, _ = bulk
        field = weights.RAW_DATA
        if stored:
            weights.mark_embedded(tensor, stored)
            if not stored.is_changed:
                field = stored.weight.field
                payload = stored.weight.file.part(stored.weight.offset, stored.weight.size)
        elif not tensor.HasField("raw_data"):
            return
        tensor.raw_data = self._stubs.add(payload, field=field)

    def parts(self, file_format: str, moved: Collection[str] = (), prefix: str = "") -> Parts:
        """The model, with a prefix before the names of the data files that are `moved`."""
        outline = self.model.SerializeToString()
        parts = self._stubs.embed(
            references.relocated(outline, moved, prefix) if moved else outline
        )
        skeleton.size_in_one_file(parts, "save it with external data")
        if file_format == formats.BINARY:
            return parts
        return [text.render(ModelProto.FromString(stream.join(parts)), file_format)]


def _name_file(chosen: Sequence[Bulk], location: str) -> None:
    for bulk in chosen:
        weights.location_entry(bulk.tensor).value = location


class _Planner:
    """Chooses what each file is to hold."""

    def __init__(self, model: ModelProto, origin: Origin | None, place: Destination) -> None:
        self._model, self._origin, self._place = model, origin, place
        self._format = formats.format_of(place.path)
        self._files = origin.data_files if origin else {}
        self.is_in_place = bool(origin and paths.is_same_name(origin.file.path, place.path))
        self._keeps_name = self.is_in_place or bool(
            origin and os.path.basename(origin.file.path) == os.path.basename(place.path)
        )

    def _carried(self, locations: Collection[str]) -> Data | None:
        """These data files as they are and under their names, or None if that cannot be.

        It cannot beside the source: two models would share a file that either may later replace.
        """
        data: Data = {}
        for location in locations:
            file, name = self._files[location], os.path.normpath(lasting_name(location))
            goes = is_left_over(location) or paths.is_same_file(file.path, self._place.path)
            if self.is_in_place and not file.is_replaced and not goes:
                data[name] = None
            elif self._place.may_write(name):
                data[name] = [file.part(0, file.size)]
            elif not file.is_replaced and self._place.has_copy(name, file.path):
                data[name] = None
            else:
                return None
        return data

    def _untouched(self, groups: dict[str, list[Bulk]]) -> set[str]:
        """The data files that are to hold just the weights that they hold now."""
        held = collections.defaultdict(set)
        for weight in self._origin.weights if self._origin else ():
            held[weight.location].add(Stored(weight))
        return {name for name, own in groups.items() if {b.stored for b in own} == held[name]}

    def _under_old_names(self, groups: dict[str, list[Bulk]], untouched: set[str]) -> Data | None:
        """Each weight stays in its file, and only the files that change are laid out again."""
        names = {location: lasting_name(location) for location in self._files}
        changed = [location for location in groups if location not in untouched]
        if len(names) == 1:
            # A single file is named after its model.
            can_stay = self._keeps_name
        else:
            # So are the shards of a large one. A file for each tensor is not worth keeping.
            distinct = {paths.identity(file.path) for file in self._files.values()}
            are_shards = all(map(self._place.is_named_after, names.values()))
            can_stay = not changed or (are_shards and len(distinct) == len(names))
        if not can_stay or not all(self._place.may_write(names[each]) for each in changed):
            return None
        if (data := self._carried([each for each in groups if each in untouched])) is None:
            return None
        for location, own in groups.items():
            name = names[location]
            if location in untouched:
                _name_file(own, name)
            else:
                data[os.path.normpath(name)] = data_files.lay_out(own, name)
        return data

    def _data_for(self, chosen: list[Bulk], *, as_one_file: bool) -> Data:
        if self._files:
            groups, first = collections.defaultdict(list), next(iter(self._files))
            for bulk in chosen:
                groups[bulk.location if bulk.location in self._files else first].append(bulk)
            # Entries that describe a file hold best in a copy of it.
            has_notes = any(map(data_files.notes_of, chosen))
            untouched = self._untouched(groups) if has_notes or not as_one_file else set()
            if len(self._files) == 1 or not as_one_file:
                if (data := self._under_old_names(groups, untouched)) is not None:
                    return data
                if has_notes and untouched and len(self._files) == 1:
                    _name_file(chosen, name := self._place.free_data_name())
                    return {name: [self._files[first].part(0, self._files[first].size)]}
        name = self._place.free_data_name()
        return {name: data_files.lay_out(chosen, name)}

    def _lay_out(self, outside: bool | None) -> _Plan:
        draft, chosen = _Draft(self._model), []
        for bulk in draft.bulk:
            # In a model with data files, a weight that was added or read into memory joins them.
            joins = outside or (self._files and not bulk.stored)
            if outside is not False and (bulk.location or (bulk.is_movable and joins)):
                chosen.append(bulk)
            else:
                draft.embed(bulk)
        data = self._data_for(chosen, as_one_file=bool(outside)) if chosen else {}
        return _Plan(draft.parts(self._format), data, lambda: draft)

    def _unedited_draft(self) -> _Draft:
        draft = _Draft(self._model)
        for bulk in draft.bulk:
            if bulk.location:
                _name_file([bulk], bulk.location)
            else:
                draft.embed(bulk)
        return draft

    def _copy_unedited(self, origin: Origin) -> _Plan | None:
        """Plans a byte-for-byte copy of the source, if the model has not been edited.

        Protobuf can encode one message in many ways, so serializing it again may give other bytes.
        """
        file = origin.file
        if self._format != origin.format or file.size > skeleton.LARGEST_MODEL:
            return None
        try:
            if loading.digest_of(self._model.SerializeToString()) != origin.digest:
                return None
        except (EncodeError, ValueError):  # it has grown past 2 GiB
            return None
        if any(map(is_left_over, self._files)) or (data := self._carried(self._files)) is None:
            return None
        # onnx cannot read text behind a byte-order mark.
        head = b"" if self._format == formats.BINARY else loading.head_of(file)
        start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        return _Plan([file.part(start, file.size - start)], data, self._unedited_draft)

    def plan(self, outside: bool | None) -> _Plan:
        keeps_layout = outside is None or not (outside or self._files)
        if self._origin and keeps_layout and (plan := self._copy_unedited(self._origin)):
            return plan
        if outside is None:
            with contextlib.suppress(ModelTooLargeError):
                return self._lay_out(None)
        return self._lay_out(outside is not False)


@contextlib.contextmanager
def turn_at(path: str) -> Iterator[Destination]:
    """Keeps other writers away from the path, from before a model is loaded if need be."""
    if named := formats.other_format_named(path):
        raise ValueError(
            f"cannot write {path!r}: its name says that it is {named}, but the model is written "
            "as plain ONNX; end the name in .onnx"
        )
    with open_destination(path) as place:
        yield place


def _keep_sources_readable(
    origin: Origin, place: Destination, names: Collection[str], stack: contextlib.ExitStack
) -> None:
    """Keeps open the source files that this save replaces, since the model still reads them."""
    if names and not paths.is_same_folder(place.path, origin.file.path):
        raise ValueError(
            f"{place.path!r} leads to the source, whose data must stay in its own folder"
        )
    targets = {paths.identity(place.data_path(name)) for name in names}
    for file in origin.files():
        is_model = file is origin.file
        goes = is_model or is_left_over(file.path) or paths.identity(file.path) in targets
        if goes and not file.is_replaced:
            is_overwritten = place.is_overwritten if is_model else not place.can_rename
            stack.enter_context(file.being_replaced(is_overwritten=is_overwritten))


def save(model: ModelProto, origin: Origin | None, path: str, external_data: bool | None) -> int:
    """Writes the model and its data files, and returns their size in bytes."""
    with turn_at(path) as place, contextlib.ExitStack() as stack:
        for source in origin.files() if origin else ():
            source.check()
        planner = _Planner(model, origin, place)
        if origin and not planner.is_in_place:
            place.spare(origin.file.path, (file.path for file in origin.data_files.values()))
        plan = planner.plan(None if external_data is None else bool(external_data))
        data = {name: parts for name, parts in plan.data.items() if parts is not None}
        # The source may be rewritten through a link, as long as its data files stay as they are.
        if data or (plan.data and not planner.is_in_place):
            place.check_place_for_data(data)
        # Nothing may fail once the new files are in place.
        size = sum(map(stream.size_of, (plan.model, *data.values())))
        if origin and planner.is_in_place:
            _keep_sources_readable(origin, place, data, stack)
        home = os.path.dirname(origin.file.path if origin and planner.is_in_place else path)
        size += sum(os.path.getsize(os.path.join(home, name)) for name in plan.data.keys() - data)
        file_format = formats.format_of(path)
        place.write(plan.model, data, lambda prefix: plan.draft().parts(file_format, data, prefix))
    return size
