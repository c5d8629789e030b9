"""The names of data files, the models that share them, and the entries that describe them."""

import hashlib
import os
import shutil
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from lowerkit.onnx._editor.storage import permute
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from support.hosts import needs

FOLD, RENAME = ("fold_transpose_initializers",), ("update_edges", {"a": "other"})
EDITS = pytest.mark.parametrize("edit", [FOLD, RENAME], ids=["fold", "rename"])


def edit_file(source, target, edit=FOLD, external=None):
    kit.apply(editor := DynamoOnnxHelper.load(source), *edit)
    editor.save(target, external)


def assert_whole(path):
    kit.assert_same(kit.results(onnx.load(path)), kit.results(kit.weighty_model()))


def entries(path):
    weights = onnx.load(path, load_external_data=False).graph.initializer
    return {w.name: {entry.key: entry.value for entry in w.external_data} for w in weights}


@pytest.mark.parametrize("name", ["m.onnx.bak", "BACKUP.ONNX", "old", ".m~", "m.json", "json.bak"])
def test_a_backup_of_any_name_keeps_its_data(name, tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file")
    form = "json" if "json" in name else "protobuf"
    onnx.save(onnx.load(path, load_external_data=False), tmp_path / name, form)
    os.mkfifo(tmp_path / "pipe")
    before = onnx.load(tmp_path / name, form)
    edit_file(path, path)
    assert onnx.load(tmp_path / name, form) == before
    assert_whole(path)


def test_a_hard_link_is_a_backup_and_a_symbolic_one_is_not(tmp_path):
    for name, link, files in ("soft", os.symlink, 3), ("hard", os.link, 4):
        path = kit.write(kit.weighty_model(), tmp_path / name / "m.onnx", "one file")
        link(path, path.with_name("other"))
        edit_file(path, path)
        assert len(os.listdir(path.parent)) == files
        assert_whole(path.with_name("other"))


@EDITS
@pytest.mark.parametrize("external", [None, True])
@pytest.mark.parametrize("location", ["m.onnx_data", "weights.bin"])
def test_a_model_that_keeps_its_name_keeps_that_of_its_data(location, external, edit, tmp_path):
    source = kit.write(kit.weighty_model(), tmp_path / "in" / "m.onnx", "one file", location)
    (out := tmp_path / "out").mkdir()
    for path in (out / "m.onnx", out / "m.onnx", source):
        edit_file(source, path, edit, external)
        assert sorted(os.listdir(path.parent)) == ["m.onnx", location]
        assert_whole(path)
    edit_file(source, out / "n.onnx", ("remove_dropout_layer",), external)
    assert entries(out / "n.onnx")["w"]["location"] == "n.onnx.data"


def test_a_strangers_file_of_that_name_is_spared(tmp_path):
    source = kit.write(kit.weighty_model(), tmp_path / "in" / "m.onnx", "one file", "weights.bin")
    (tmp_path / "weights.bin").write_bytes(b"precious")
    edit_file(source, tmp_path / "m.onnx")
    assert (tmp_path / "weights.bin").read_bytes() == b"precious"
    assert_whole(tmp_path / "m.onnx")


def test_shards_keep_their_names_and_only_one_that_changes_is_written(tmp_path):
    model = kit.weighty_model()
    for tensor, name in zip(model.graph.initializer, ["m.onnx_data", "m.onnx_data_1"], strict=True):
        onnx.external_data_helper.set_external_data(tensor, name)
    onnx.save(model, path := tmp_path / "m.onnx")
    before = (tmp_path / "m.onnx_data_1").stat()
    edit_file(path, path)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx_data", "m.onnx_data_1"]
    assert os.path.samestat((tmp_path / "m.onnx_data_1").stat(), before)
    assert_whole(path)


def two_products():
    model = kit.model_of(
        "(float[1,64] x) => (float[1,64] y) { t = Transpose(w) a = MatMul(x, t) y = MatMul(a, v) }"
    )
    values = np.random.default_rng(0).integers(-2, 3, (2, 64, 64)).astype("f4")
    model.graph.initializer.extend(map(numpy_helper.from_array, values, "wv"))
    return model


@EDITS
@pytest.mark.parametrize("name", ["m.onnx", "n.onnx"])
@pytest.mark.parametrize("of_file", [True, False], ids=["of the file", "of the weight"])
def test_the_checksum_of_an_unchanged_weight_stays_true(of_file, name, edit, tmp_path):
    def checksum(path):
        own = entries(path)["v"]
        content = path.with_name(own["location"]).read_bytes()
        own_bytes = content[int(own["offset"]) :][: int(own["length"])]
        return hashlib.sha1(content if of_file else own_bytes).hexdigest()

    source = kit.write(two_products(), tmp_path / "in" / "m.onnx", "one file")
    model = onnx.load(source, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data.add(key="checksum", value=checksum(source))
    onnx.save(model, source)
    edit_file(source, tmp_path / name, edit)
    assert entries(tmp_path / name)["v"]["checksum"] == checksum(tmp_path / name)
    assert ("checksum" in entries(tmp_path / name)["w"]) == (edit is RENAME)


@needs("onnxruntime>=1.21", "earlier ones save no prepacked weights")
@EDITS
@pytest.mark.parametrize("name", ["m.onnx", "n.onnx"])
def test_onnxruntimes_prepacked_copy_follows_its_weight(name, edit, tmp_path):
    def packed(path):
        own = entries(path)["v"]
        [(key, place)] = [own[key].split("|") for key in own if key.startswith("prepacked")]
        offset, size, checksum = place.split(";")
        content = path.with_name(own["location"]).read_bytes()
        return key, content[int(offset) :][: int(size)], checksum

    (source := tmp_path / "in" / "m.onnx").parent.mkdir()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(source)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {
        "optimized_model_external_initializers_file_name": "m.onnx_data",
        "optimized_model_external_initializers_min_size_in_bytes": "0",
        "save_external_prepacked_constant_initializers": "1",
    }.items():
        options.add_session_config_entry(f"session.{key}", value)
    onnxruntime.InferenceSession(two_products().SerializeToString(), options)
    kit.apply(editor := DynamoOnnxHelper.load(source), *edit)
    if edit is FOLD:  # which moves the copy
        editor.add_initializer("new", onnx.TensorProto.FLOAT, [999], np.ones(999))
    editor.save(tmp_path / name)
    assert packed(tmp_path / name) == packed(source)
    kit.assert_same(kit.results(tmp_path / name), kit.results(two_products()))


def cached(cache, shared):
    """A snapshot of Hugging Face's cache. The blobs of the `shared` files link on to one store."""
    source = kit.write(kit.weighty_model(), cache / "m.onnx", "one file", "m.onnx_data")
    (snapshot := cache / "models--a--b" / "snapshots" / ("0" * 40) / "onnx").mkdir(parents=True)
    (blobs := cache / "models--a--b" / "blobs").mkdir()
    for file in (source, source.with_name("m.onnx_data")):
        name = hashlib.sha256(file.read_bytes()).hexdigest()
        (store := cache / "blobs" / name[:2] if file.name in shared else blobs).mkdir(
            0o777, True, True
        )
        file.rename(store / name)
        if store != blobs:
            (blobs / name).symlink_to(os.path.relpath(store / name, blobs))
        (snapshot / file.name).symlink_to(f"../../../blobs/{name}")
    return snapshot / "m.onnx"


@pytest.mark.parametrize("shared", [[], ["m.onnx_data"], ["m.onnx", "m.onnx_data"]], ids=str)
def test_hugging_faces_cache_is_read_and_never_written(shared, tmp_path):
    path = cached(tmp_path / "cache", shared)
    before = kit.tree(tmp_path / "cache")
    edit_file(path, tmp_path / "m.onnx")
    assert sorted(os.listdir(tmp_path)) == ["cache", "m.onnx", "m.onnx_data"]
    assert_whole(tmp_path / "m.onnx")
    for source in (path, tmp_path / "m.onnx"):
        for target in (path, path.resolve()):
            with pytest.raises(ValueError, match=r"Hugging Face's cache.*write to a path outside"):
                edit_file(source, target, RENAME, external=False)
    assert kit.tree(tmp_path / "cache") == before


def test_a_blob_that_leads_out_of_the_cache_is_not_read(tmp_path):
    path = cached(tmp_path / "cache", [])
    blob = path.with_name("m.onnx_data").resolve()
    blob.symlink_to(shutil.move(blob, tmp_path / "private"))
    with pytest.raises(ValueError, match="outside the model's folder"):
        DynamoOnnxHelper.load(path)


def test_a_large_weight_is_permuted_with_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    monkeypatch.setattr(permute, "PIECE_BYTES", 1000)
    editor = DynamoOnnxHelper.load(path := kit.write(kit.weighty_model(), tmp_path / "m.onnx"))
    editor.fold_transpose_initializers(editor)
    editor.save(path)
    assert_whole(path)
    editor.load_weights()
    assert editor.model.model == onnx.load(path)
