"""`onnx.save` writes stock's files, does to the model what stock does, and leaves whole files."""

import contextlib
import errno
import gzip
import io
import itertools
import os
import signal
import tempfile
from functools import partial

import onnx
import pytest
from onnx import external_data_helper

import lowerkit
from lowerkit._hooks.contract import export_scope
from onnx_io import kit
from onnx_io.kit import Case, assert_all_like_stock, assert_like_stock
from support import file_size_limit, listing, python, served_by
from support.steps import at_each_step

WITH_DATA = {"save_as_external_data": True, "location": "weights.bin"}
OPTIONS = {
    "embedded": {},
    "one data file": WITH_DATA,
    "attributes too": WITH_DATA | {"convert_attribute": True, "size_threshold": 0},
    "a file each": {"save_as_external_data": True, "all_tensors_to_one_file": False},
    "a subfolder": WITH_DATA | {"location": "sub/weights.bin"},
    "a missing subfolder": WITH_DATA | {"location": "absent/weights.bin"},
    "outside": WITH_DATA | {"location": "../weights.bin"},
    "two dots": WITH_DATA | {"location": "weights..bin"},
    "absolute": WITH_DATA | {"location": "/absent/weights.bin"},
    "the model's own name": WITH_DATA | {"location": "model.onnx"},
    "format": {"format": "protobuf"},
}


def test_options(tmp_path):
    def save(options, model, folder):
        (folder / "sub").mkdir()
        onnx.save_model(model, str(folder / "model.onnx"), **options)

    model = kit.plain(width=2)
    model.graph.node.append(
        onnx.helper.make_node("Constant", [], ["c"], value=kit.weight("c", 2, [999]))
    )
    cases = {name: Case(partial(save, each), model, ["save"]) for name, each in OPTIONS.items()}
    with kit.any_size_is_large():
        assert_all_like_stock(cases, tmp_path)


def test_two_models_share_a_data_file(tmp_path):
    def call(model, folder):
        onnx.save(model, folder / "a.onnx", **WITH_DATA)
        onnx.save(kit.plain(7), folder / "b.onnx", **WITH_DATA)
        return [
            onnx.load(folder / name).graph.initializer[0].raw_data == kit.weight("", seed).raw_data
            for name, seed in [("a.onnx", 0), ("b.onnx", 7)]
        ]

    assert assert_like_stock(call, kit.plain(), tmp_path, ["save", "save"]) == [True, True]


@pytest.mark.parametrize("second", [("d", 1 << 21), ("./d", None), ("d", 8), ("../d", None)])
def test_locations_and_offsets_that_the_caller_has_set(tmp_path, second):
    model = kit.plain()
    for tensor, place in zip(model.graph.initializer, [("d", 4096), second], strict=True):
        external_data_helper.set_external_data(tensor, *place)
    assert_like_stock(lambda m, folder: onnx.save(m, folder / "m.onnx"), model, tmp_path, ["save"])


def test_bytes_and_a_small_model(tmp_path):
    for model in kit.plain().SerializeToString(), onnx.ModelProto(), kit.model_of([]):
        assert_like_stock(lambda m, to: onnx.save(m, to / "m.onnx"), model, tmp_path, ["save"])


def test_a_text_format_is_stocks(tmp_path):
    assert_like_stock(lambda m, to: onnx.save(m, to / "m.json"), kit.model_of([]), tmp_path)


@pytest.mark.parametrize("options", [{}, WITH_DATA])
def test_files_that_are_open(tmp_path, options):
    def call(model, folder):
        onnx.save(kit.copy_of(model), buffer := io.BytesIO(), **options)
        with open(folder / "a.onnx", "wb") as file:
            file.write(b"before")
            onnx.save(kit.copy_of(model), file, **options)
        with gzip.GzipFile(folder / "b.gz", "wb", compresslevel=0) as file:
            onnx.save(kit.copy_of(model), file, **options)
        unpacked = gzip.decompress((folder / "b.gz").read_bytes())
        (folder / "b.gz").unlink()
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            onnx.save(model, file.name, **options)
            return buffer.getvalue(), unpacked, file.read()

    assert isinstance(assert_like_stock(call, kit.plain(), tmp_path, ["save"] * 4)[0], bytes)


def test_another_kind_of_object_gets_one_call(tmp_path):
    def call(model, _):
        calls = []
        onnx.save(model, type("Upload", (), {"write": calls.append})())
        return calls

    assert len(assert_like_stock(call, kit.plain(), tmp_path)) == 1


def test_links_devices_and_a_download_cache(tmp_path):
    def call(model, folder):
        (folder / "blobs").mkdir()
        (folder / "sub").mkdir()
        (folder / "link.onnx").symlink_to("sub/real.onnx")
        onnx.save(model, folder / "blobs" / ("0" * 40))
        onnx.save(model, os.devnull)
        onnx.save(model, folder / "link.onnx", **WITH_DATA)

    assert assert_like_stock(call, kit.plain(), tmp_path, ["save"], fallbacks=1) is None


def test_a_full_disk_leaves_the_old_model(tmp_path):
    onnx.save(kit.plain(), path := tmp_path / "model.onnx")
    before = listing(tmp_path)
    for write in (
        lambda: onnx.save(kit.plain(5), path),
        lambda: onnx.shape_inference.infer_shapes_path(path),
    ):
        with lowerkit.patched("onnx_io"), file_size_limit(1 << 20):  # noqa: SIM117
            with pytest.raises(OSError, match=r"model\.onnx"):
                write()
        is_untouched = listing(tmp_path) == before
        assert is_untouched


@pytest.mark.parametrize("room", [0, 2, 40])  # nothing, the first field, and a part of the graph
def test_a_disk_that_fills_during_inference_leaves_the_old_model(tmp_path, monkeypatch, room):
    core = onnx.shape_inference.C
    infer = core.infer_shapes_path

    def infer_on_a_full_disk(*arguments):
        with file_size_limit(room):
            infer(*arguments)

    monkeypatch.setattr(core, "infer_shapes_path", infer_on_a_full_disk)
    onnx.save(kit.plain(), path := tmp_path / "model.onnx")
    before = listing(tmp_path)
    with served_by("model_shapes"), pytest.raises(OSError, match=r"model\.onnx"):
        onnx.shape_inference.infer_shapes_path(path)
    is_untouched = listing(tmp_path) == before
    assert is_untouched


def test_a_full_disk_leaves_no_part_of_a_new_small_model(tmp_path):
    with served_by("model_save"), file_size_limit(1000):  # noqa: SIM117
        with pytest.raises(OSError, match=r"model\.onnx"):
            onnx.save(kit.plain(width=2), tmp_path / "model.onnx")
    assert os.listdir(tmp_path) == []


def test_after_a_full_disk_each_weight_is_in_the_model_or_in_the_data_file(tmp_path):
    model = kit.plain()
    with lowerkit.patched("onnx_io"), file_size_limit(2 << 20):  # noqa: SIM117
        with pytest.raises(OSError, match="too large"):
            onnx.save(model, tmp_path / "model.onnx", **WITH_DATA)
    first, second = model.graph.initializer
    external_data_helper.load_external_data_for_tensor(first, str(tmp_path))
    is_kept = [first.raw_data, second.raw_data] == [kit.weight("", s).raw_data for s in (0, 1)]
    assert is_kept


def test_after_ctrl_c_each_weight_is_in_the_model_or_in_the_data_file(tmp_path):
    def interrupt_at(step, steps):
        if next(steps) == step:
            raise KeyboardInterrupt

    expected = kit.plain(width=8)
    with served_by("model_save"):
        onnx.save(kit.copy_of(expected), tmp_path / "model.onnx", **WITH_DATA)  # which imports
        for step in itertools.count():
            (folder := tmp_path / str(step)).mkdir()
            model, steps = kit.copy_of(expected), itertools.count()
            with contextlib.suppress(KeyboardInterrupt):  # noqa: SIM117
                with at_each_step(partial(interrupt_at, step, steps)):
                    onnx.save(model, folder / "model.onnx", **WITH_DATA)
                    break
            for tensor, old in zip(
                model.graph.initializer, expected.graph.initializer, strict=True
            ):
                if not tensor.raw_data:
                    external_data_helper.load_external_data_for_tensor(tensor, str(folder))
                assert tensor.raw_data == old.raw_data, step
    assert step > 10


@pytest.mark.parametrize("options", [{}, WITH_DATA])
def test_a_file_system_without_renames(tmp_path, monkeypatch, options):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no renames")

    def call(model, folder):
        onnx.save(model, folder / "model.onnx", **options)
        onnx.save(kit.plain(5), folder / "model.onnx")

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "rename", refuse)
    assert assert_like_stock(call, kit.plain(), tmp_path, ["save", "save"]) is None


KILLED = """
import resource, signal, sys, lowerkit, onnx
from onnx_io import kit
lowerkit.patch()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
onnx.save(kit.plain(5), sys.argv[3], **eval(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("old", "new", "limit"),
    [({}, {}, 2 << 20), ({}, WITH_DATA, 2 << 20), (WITH_DATA, WITH_DATA, 5 << 20)],
)
def test_a_kill_during_the_write_leaves_the_old_model(tmp_path, old, new, limit):
    onnx.save(kit.plain(), path := tmp_path / "model.onnx", **old)
    expected, names = onnx.load(path), set(os.listdir(tmp_path))
    tests = os.path.dirname(os.path.dirname(kit.__file__))
    search = {"PYTHONPATH": os.pathsep.join([tests, os.environ.get("PYTHONPATH", tests)])}
    killed = python("-c", KILLED, new, limit, path, cwd=tmp_path.parent, env=search)
    assert killed.returncode == -signal.SIGXFSZ, killed.stderr
    is_old = onnx.load(path) == expected
    assert is_old
    assert {name for name in os.listdir(tmp_path) if not name.startswith(".")} == names
    with served_by("model_save"):
        onnx.save(kit.plain(), path)
    assert set(os.listdir(tmp_path)) == names


def test_a_call_during_an_export_is_stocks(tmp_path):
    def call(model, folder):
        with export_scope():
            onnx.save(model, folder / "model.onnx")
            return model.ByteSize()

    assert_like_stock(call, kit.plain(), tmp_path)
