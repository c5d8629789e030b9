"""Loading and saving with the weights on disk."""

import itertools
import os
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, external_data_helper, numpy_helper

import lowerkit
from lowerkit import _C
from lowerkit.onnx._editor.storage import permute, weights
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from support import file_size_limit, output_of
from support.hosts import has, needs

# Field 1000 as a varint with a needless byte, and field 1001 as a group.
UNKNOWN = b"\xc0\x3e\x81\x00" + b"\xcb\x3e\x08\x05\xcc\x3e"
EDITS = [
    ("remove_dropout_layer",),
    ("unroll_function", "F"),
    ("convert_constants_to_initializers",),
    ("fold_transpose_initializers",),
    ("update_edges", {"w": "renamed"}),
    ("clear_metadata",),
]


def data_files(path):
    tensors = external_data_helper._get_all_tensors(onnx.load(path, load_external_data=False))
    return {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}


@pytest.mark.parametrize("layout", kit.LAYOUTS)
def test_an_unedited_model_comes_back_byte_for_byte(layout, tmp_path):
    source = kit.write(kit.weighty_model(), tmp_path / "in" / "m.onnx", layout)
    source.write_bytes(UNKNOWN + source.read_bytes())
    before, editor = kit.tree(source.parent), DynamoOnnxHelper.load(source)
    assert editor.model.model.ByteSize() < 2000
    (tmp_path / "out").mkdir()
    for folder in ("out", "in", "in"):
        editor.save(tmp_path / folder / "m.onnx")
        assert kit.tree(tmp_path / folder) == before


def test_a_data_file_keeps_its_subfolder(tmp_path):
    (tmp_path / "in" / "parts").mkdir(parents=True)
    source = kit.write(kit.weighty_model(), tmp_path / "in" / "m.onnx", "one file", "parts/w.bin")
    (tmp_path / "out").mkdir()
    with file_size_limit(1000), pytest.raises(OSError, match="File too large"):
        DynamoOnnxHelper.load(source).save(tmp_path / "out" / "m.onnx")
    assert kit.tree(tmp_path / "out") == {}
    DynamoOnnxHelper.load(source).save(tmp_path / "out" / "m.onnx")
    assert kit.tree(tmp_path / "out") == kit.tree(tmp_path / "in")


def test_edits_on_disk_give_the_bytes_of_edits_in_memory(tmp_path):
    model = kit.weighty_model()
    model.graph.initializer.add(name="typed", data_type=7, dims=[900], int64_data=range(-9, 891))
    for message in (model, model.graph, model.graph.node[2], *model.graph.initializer):
        message.MergeFromString(UNKNOWN)
    on_disk = DynamoOnnxHelper.load(kit.write(model, tmp_path / "in.onnx"))
    for edit in EDITS:
        kit.apply(on_disk, *edit)
        kit.apply(DynamoOnnxHelper(model), *edit)
        on_disk.save(tmp_path / "out.onnx")
        assert (tmp_path / "out.onnx").read_bytes() == model.SerializeToString()
    assert model.SerializeToString().count(UNKNOWN[4:]) == 6
    on_disk.load_weights()
    typed = [numpy_helper.to_array(m.graph.initializer[2]) for m in (on_disk.model.model, model)]
    kit.assert_same(typed[:1], typed[1:])


@pytest.mark.parametrize("target", ["in/m.onnx", "in/other.onnx", "out/m.onnx"])
@pytest.mark.parametrize("external", [None, True, False])
@pytest.mark.parametrize("layout", kit.LAYOUTS)
@pytest.mark.parametrize("edits", [EDITS[:1], EDITS], ids=["weights as they were", "all edits"])
def test_each_layout_to_each_other(edits, layout, external, target, tmp_path):
    model, path = kit.weighty_model(), tmp_path / target
    source = kit.write(model, tmp_path / "in" / "m.onnx", layout)
    path.parent.mkdir(exist_ok=True)
    before, editor = kit.tree(source.parent), DynamoOnnxHelper.load(source)
    for edit in edits:
        kit.apply(editor, *edit)
    for _ in range(2):
        editor.save(path, external)
        onnx.checker.check_model(path, full_check=True)
        kit.assert_same(kit.results(onnx.load(path)), kit.results(model))
    assert bool(data_files(path)) == (layout != "embedded" if external is None else external)
    assert path == source or before.items() <= kit.tree(source.parent).items()


def test_weights_in_memory_join_those_in_the_data_file(tmp_path):
    editor = DynamoOnnxHelper.load(kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file"))
    editor.load_weights()
    editor.add_initializer("new", TensorProto.FLOAT, [5000], np.ones(5000))
    editor.save(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 2000
    kit.assert_same(kit.results(tmp_path / "m.onnx"), kit.results(kit.weighty_model()))


@pytest.mark.parametrize("external", [None, True])
def test_a_model_from_memory_is_saved_and_left_as_it_is(external, tmp_path):
    model = kit.weighty_model()
    DynamoOnnxHelper(model).save(tmp_path / "m.onnx", external_data=external)
    assert model == kit.weighty_model()
    assert data_files(tmp_path / "m.onnx") == ({"m.onnx.data"} if external else set())
    kit.assert_same(kit.results(tmp_path / "m.onnx"), kit.results(model))


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt"])
def test_text_formats(suffix, tmp_path):
    model = kit.model_of("(float x) => (float y) <float w = {2}> { d = Dropout(x)  y = Mul(d, w) }")
    editor = DynamoOnnxHelper.load(kit.write(model, tmp_path / f"in.{suffix}"))
    editor.remove_dropout_layer()
    for path in (tmp_path / "out.onnx", tmp_path / f"out.{suffix}"):
        editor.save(path)
        kit.assert_same(kit.results(onnx.load(path)), kit.results(model))


@needs("onnx<1.24", "later ones keep every digit")
@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_a_text_format_that_would_lose_digits_is_refused(kind, tmp_path):
    editor = DynamoOnnxHelper(kit.model_of("() => (float y) { y = Cast<to = 1>(w) }"))
    editor.add_initializer("w", kind, [], [1 / 3])
    with pytest.raises(ValueError, match="would lose some of this model's numbers"):
        editor.save(tmp_path / "m.onnxtxt")
    assert kit.tree(tmp_path) == {}


SIX_BITS = [TensorProto.FLOAT6E2M3] if has("onnx>=1.24") else []


@pytest.mark.parametrize(
    "kind", [TensorProto.FLOAT, TensorProto.UINT4, TensorProto.INT64, *SIX_BITS]
)
@pytest.mark.parametrize("perm", list(itertools.permutations(range(3)))[1:])
def test_a_weight_larger_than_the_buffer_is_permuted(kind, perm, tmp_path, monkeypatch):
    monkeypatch.setattr(permute, "PIECE_BYTES", 1000)
    array = np.random.default_rng(0).integers(0, 8 if kind in SIX_BITS else 16, (5, 3, 301))
    monkeypatch.setattr(weights, "_VARINT_CHUNK", 1001)
    model = kit.model_of(f"() => (float y) {{ y = Transpose<perm = {list(perm)}>(w) }}")
    DynamoOnnxHelper(model).add_initializer(
        "w", kind, array.shape, array, kind not in (TensorProto.INT64, *SIX_BITS)
    )
    editor = DynamoOnnxHelper.load(kit.write(model, tmp_path / "m.onnx"))
    editor.fold_transpose_initializers(editor)
    editor.save(tmp_path / "m.onnx")
    found = numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0])
    assert found.tolist() == array.transpose(perm).tolist()


@pytest.mark.sweep
def test_a_model_above_2_gb_is_edited_in_little_memory(tmp_path):
    """The data file is sparse, so only the result takes room."""
    model = kit.model_of("() => (uint8[12000,8000] y) { y = Transpose(w) }")
    end = 0
    for name, dims in ("w", [8000, 12000]), ("rest", [2**31]):
        tensor = model.graph.initializer.add(name=name, data_type=2, dims=dims, data_location=1)
        tensor.external_data.add(key="location", value="weights")
        tensor.external_data.add(key="offset", value=str(end))
        end += int(np.prod(dims))
    with open(tmp_path / "weights", "wb") as file:
        for offset in (12000 * 7000 + 5, end - 1):
            os.pwrite(file.fileno(), b"\x07", offset)
    (source := tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(lowerkit.ModelTooLargeError, match="save it with external data"):
        DynamoOnnxHelper.load(source).save(tmp_path / "out.onnx", external_data=False)
    code = """
        import re, sys
        from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before, editor = peak(), DynamoOnnxHelper.load(sys.argv[1])
        editor.fold_transpose_initializers(editor)
        editor.save(sys.argv[2])
        print((peak() - before) * 1024)
    """
    assert int(output_of(code, source, tmp_path / "out.onnx")) < 64e6
    onnx.checker.check_model(tmp_path / "out.onnx")
    data = np.memmap(tmp_path / "out.onnx.data", np.uint8, "r")
    assert (np.flatnonzero(data[:96_000_000]).tolist(), data[-1]) == ([5 * 8000 + 7000], 7)
    (tmp_path / "out.onnx.data").unlink()


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
@pytest.mark.parametrize("change", ["rewritten", "replaced", "removed"])
def test_a_source_that_changed_is_refused(name, change, tmp_path):
    editor = DynamoOnnxHelper.load(kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file"))
    facts, content = (tmp_path / name).stat(), (tmp_path / name).read_bytes()
    if change != "rewritten":
        (tmp_path / name).unlink()
    if change != "removed":
        (tmp_path / name).write_bytes(content[::-1])
        os.utime(tmp_path / name, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    before = kit.tree(tmp_path)
    with pytest.raises(ValueError, match=f"{name}' has changed since the model was loaded"):
        editor.save(tmp_path / "out.onnx")
    assert kit.tree(tmp_path) == before


@pytest.mark.parametrize("layout", kit.LAYOUTS)
def test_a_full_disk_leaves_the_source_whole(layout, tmp_path):
    editor = DynamoOnnxHelper.load(kit.write(kit.weighty_model(), tmp_path / "m.onnx", layout))
    before = kit.tree(tmp_path)
    editor.fold_transpose_initializers(editor)
    with file_size_limit(20_000), pytest.raises(OSError, match="File too large"):
        editor.save(tmp_path / "m.onnx")
    assert kit.tree(tmp_path) == before


def test_the_sources_data_file_is_never_written_for_another_model(tmp_path):
    source = kit.write(kit.weighty_model(), tmp_path / "a.onnx", "one file", "b.onnx.data")
    before = kit.tree(tmp_path)
    with pytest.raises(ValueError, match=r"b\.onnx\.data': the model .* needs it"):
        DynamoOnnxHelper.load(source).save(tmp_path / "b.onnx.data")
    assert kit.tree(tmp_path) == before
    DynamoOnnxHelper.load(source).save(tmp_path / "b.onnx")
    assert before.items() < kit.tree(tmp_path).items()
    kit.assert_same(kit.results(tmp_path / "b.onnx"), kit.results(source))


def test_the_links_of_a_download_cache_are_followed(tmp_path):
    model = kit.weighty_model()
    kit.write(model, tmp_path / "blobs" / "m.onnx", "one file")
    (tmp_path / "snapshot").mkdir()
    for index, name in enumerate(["m.onnx", "m.onnx.data"]):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(index))
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{index}")
    DynamoOnnxHelper.load(tmp_path / "snapshot" / "m.onnx").save(tmp_path / "out.onnx", False)
    kit.assert_same(kit.results(tmp_path / "out.onnx"), kit.results(model))


def test_weights_that_are_out_of_reach_are_never_saved_as_if_they_were_there(tmp_path):
    source = kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file")
    with pytest.raises(ValueError, match="in a folder that is not known"):
        DynamoOnnxHelper(onnx.load(source, load_external_data=False)).save(tmp_path / "a.onnx")
    editor = DynamoOnnxHelper.load(source)
    (tmp_path / "bare.onnx").write_bytes(editor.model.model.SerializeToString())
    with pytest.raises(ValueError, match="saved without its weights"):
        DynamoOnnxHelper.load(tmp_path / "bare.onnx")
    editor.model.graph.initializer[0].data_type = TensorProto.FLOAT16
    with pytest.raises(ValueError, match="type or size of 'w' was changed"):
        editor.save(tmp_path / "a.onnx")


def test_damaged_files_are_refused_or_read_as_protobuf_reads_them(tmp_path):
    whole, chance = kit.weighty_model(16).SerializeToString(), random.Random(0)
    structure = [at for at, byte in enumerate(whole) if byte not in b"\0\x80\x3f\xbf\x40\xc0"]
    path, loaded = tmp_path / "m.onnx", 0
    for _ in range(150):
        damaged = bytearray(whole[: chance.choice([None, None, chance.randrange(len(whole))])])
        for at in chance.sample(structure, 2):
            damaged[at : at + 1] = chance.randbytes(1)
        path.write_bytes(damaged)
        try:
            editor = DynamoOnnxHelper.load(path)
        except ValueError:
            continue
        editor.model.model.producer_name = "edited"
        editor.save(tmp_path / "out.onnx")
        expected = onnx.ModelProto.FromString(bytes(damaged))
        expected.producer_name = "edited"
        assert (tmp_path / "out.onnx").read_bytes() == expected.SerializeToString()
        loaded += 1
    assert 5 < loaded < 145


def test_the_scanner_checks_its_arguments(tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx")
    with open(path, "rb") as file:
        for arguments, message in [
            ((-1, bytes(16), 0), "a size is negative"),
            ((10, bytes(3), 0), "a marker has 16 bytes"),
            ((2**62, bytes(16), 0), "too short"),
        ]:
            with pytest.raises(ValueError, match=message):
                _C.onnx_scan(file.fileno(), *arguments)
    with pytest.raises(OSError, match="Bad file descriptor"):
        _C.onnx_scan(-1, 10, bytes(16), 0)
    with pytest.raises(ValueError, match="field 8 of a tensor holds no numbers"):
        _C.onnx_splice(b"", bytes(16), ((None, 0, None, 0, 8),))


PIECES = ", ".join(["y", *(f"piece{index}" for index in range(299))])
READERS_OF_SIZES = {
    "Split": f"{PIECES} = Split(x, sizes)",
    "behind an Identity": f"same = Identity(sizes)  {PIECES} = Split(x, same)",
    "in a function": "y = lib.F(x, sizes)",
    "SplitToSequence": "all = SplitToSequence(x, sizes)  y = ConcatFromSequence<axis = 0>(all)",
}


@pytest.mark.parametrize("reader", READERS_OF_SIZES)
@pytest.mark.parametrize("external", [None, True])
def test_sizes_that_shape_inference_reads_stay_out_of_the_data_file(reader, external, tmp_path):
    model = kit.model_of(
        f"""(float[300] v) => (float[n] y) {{ sizes = Constant<value_ints = {[1] * 300}>()
            x = Add(v, w)  {READERS_OF_SIZES[reader]} }}""",
        *[f"F (x, sizes) => (y) {{ {READERS_OF_SIZES['Split']} }}"] * (reader == "in a function"),
    )
    model.graph.initializer.append(numpy_helper.from_array(np.arange(300, dtype="f4"), "w"))
    editor = DynamoOnnxHelper.load(path := kit.write(model, tmp_path / "m.onnx", "one file"))
    editor.convert_constants_to_initializers()
    editor.save(path, external)
    kit.assert_same(kit.results(path), kit.results(model))
    assert (tmp_path / "m.onnx.data").stat().st_size == 1200


def test_an_initializer_that_onnx_would_not_load_stays_out_of_the_data_file(tmp_path):
    model = kit.model_of(
        "(float[300] x, bool c) => (float[300] y) { y = lib.F(x, c) }",
        """F (x, c) => (y) { y = If(c) <then_branch = a () => (float[300] p) { p = Add(x, w) },
                                        else_branch = b () => (float[300] q) { q = Neg(x) }> }""",
    )
    weight = numpy_helper.from_array(np.arange(300, dtype="f4"), "w")
    model.functions[0].node[0].attribute[0].g.initializer.append(weight)
    DynamoOnnxHelper(model).save(tmp_path / "m.onnx", external_data=True)
    assert onnx.load(tmp_path / "m.onnx") == model


def test_a_data_file_that_another_model_needs_is_not_replaced(tmp_path):
    editor = DynamoOnnxHelper.load(kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file"))
    (out := tmp_path / "out").mkdir()
    (out / "damaged.onnx").write_bytes(b"m.onnx.data")
    for name in ("original.onnx", "m.onnx"):
        editor.save(out / name)
    shared, in_place = (out / "m.onnx.data").read_bytes(), DynamoOnnxHelper.load(out / "m.onnx")
    for each in (in_place, editor, DynamoOnnxHelper(kit.weighty_model())):
        each.fold_transpose_initializers(each)
        each.save(out / "m.onnx", external_data=True)
        assert sorted(path.name for path in out.glob("*.data")) == ["m.onnx.1.data", "m.onnx.data"]
        assert (out / "m.onnx.data").read_bytes() == shared
        for name in ("original.onnx", "m.onnx"):
            kit.assert_same(kit.results(out / name), kit.results(kit.weighty_model()))


@pytest.mark.parametrize("edits", [[], EDITS], ids=["unedited", "edited"])
def test_a_model_is_never_parted_from_its_data_file(edits, tmp_path):
    source = kit.write(kit.weighty_model(), tmp_path / "in" / "m.onnx", "one file")
    kit.write(kit.weighty_model(50), tmp_path / "v1" / "m.onnx", "one file")
    (tmp_path / "m.onnx").symlink_to("v1/m.onnx")
    os.mkfifo(tmp_path / "pipe")
    before, editor = kit.tree(tmp_path), DynamoOnnxHelper.load(source)
    for edit in edits:
        kit.apply(editor, *edit)
    with open(tmp_path / "pipe", "r+b", buffering=0):  # so that a write would not wait
        for name, message in ("pipe", "not a regular file"), ("m.onnx", "link out of its folder"):
            with pytest.raises(ValueError, match=message):
                editor.save(tmp_path / name)
    assert kit.tree(tmp_path) == before
    editor.save(tmp_path / "m.onnx", external_data=False)
    kit.assert_same(kit.results(tmp_path / "v1" / "m.onnx"), kit.results(source))


def test_data_that_a_caller_gave_a_weight_survives_load_weights(tmp_path):
    model = kit.weighty_model()
    editor = DynamoOnnxHelper.load(kit.write(model, tmp_path / "m.onnx"))
    for each in (model, editor.model.model):
        each.graph.initializer[0].raw_data = np.ones((48, 48), "f4").tobytes()
    editor.load_weights()
    assert editor.model.model == model


@pytest.mark.parametrize("layout", kit.LAYOUTS)
def test_a_second_helper_of_a_loaded_proto_knows_its_weights(layout, tmp_path):
    model = kit.weighty_model()
    first = DynamoOnnxHelper.load(path := kit.write(model, tmp_path / "m.onnx", layout))
    second = DynamoOnnxHelper(first.model.model)
    second.save(path)
    del first
    second.model.save_model_to_file(str(path))
    kit.assert_same(kit.results(path), kit.results(model))
