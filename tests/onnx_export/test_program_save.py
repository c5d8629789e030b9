"""The default exporter's programs are saved with stock's bytes."""

import concurrent.futures
import io
import shutil
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch.onnx._internal.exporter import _core, _onnx_program

import lowerkit
from lowerkit.onnx._file import skeleton
from support import listing, served_by
from support.hosts import has
from support.onnx_files import Computed, assert_computes, layers
from support.steps import at_each_step

LAYOUTS = pytest.mark.parametrize("external", [False, True], ids=["embedded", "external"])


def export(model, inputs, *destination, **options):
    return torch.onnx.export(model, inputs, *destination, verbose=False, **options)


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    model, inputs = layers()
    return export(model, inputs), model, inputs


def program_of(*tensors):
    """A program whose outputs are these tensors."""
    weights = [
        ir.Value(name=f"w{n}", const_value=t, type=ir.TensorType(t.dtype), shape=t.shape)
        for n, t in enumerate(tensors)
    ]
    graph = ir.Graph([], weights, nodes=[], initializers=weights, opset_imports={"": 25}, name="g")
    return torch.onnx.ONNXProgram(ir.Model(graph, ir_version=13), None)


def loaded(path):
    return torch.onnx.ONNXProgram(ir.load(path), None)


def assert_same_files(folder, save):
    for name in ("stock", "ours"):
        (folder / name).mkdir()
    save(folder / "stock" / "model.onnx")
    with served_by("onnx_save", calls=1):
        save(folder / "ours" / "model.onnx")
    assert listing(folder / "ours") == listing(folder / "stock")


def branches():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.left(x), lambda x: x @ m.right, (x,))

    return Computed(forward, left=torch.nn.Linear(48, 48), right=torch.randn(48, 48)), (
        torch.randn(2, 3, 48),
    )


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (layers, {}),
        (layers, {"optimize": False, "keep_initializers_as_inputs": True}),
        (layers, {"export_params": False}),
        (layers, {"opset_version": 17}),
        (lambda: layers(dtype=torch.bfloat16), {}),
        (lambda: layers(dtype=torch.float16), {"external_data": False}),
    ],
)
def test_exports(tmp_path, make, options):
    example = make()
    assert_same_files(tmp_path, lambda path: export(*example, path, **options))


@LAYOUTS
def test_subgraphs(tmp_path, external):
    # Each export of a branch has other stack traces, so both sides save the same one.
    with lowerkit.patched("onnx"):
        program = export(*branches())
    assert_same_files(tmp_path, lambda path: program.save(path, external_data=external))


@pytest.mark.parametrize("options", [{}] if has("torch>=2.10") else [{}, {"fallback": True}])
def test_an_export_to_memory(options):
    model, inputs = layers()
    stock, ours = io.BytesIO(), io.BytesIO()
    export(model, inputs, stock, **options)
    left_to_stock = len(options)
    with (
        served_by("onnx_export", calls=1 - left_to_stock, fallbacks=left_to_stock),
        pytest.warns(DeprecationWarning, match="BytesIO"),
    ):
        export(model, inputs, ours, **options)
    assert ours.getvalue() == stock.getvalue()
    assert_computes(ours.getvalue(), model, inputs)


class Doubled(ir.Tensor):
    def tobytes(self):
        return (2 * self.raw).tobytes()

    def tofile(self, file):
        file.write(self.tobytes())


def every_kind_of_tensor():
    rng = np.random.default_rng(0)
    for side in (0, 3, 41):
        values = rng.normal(size=(side, 23)).astype(np.float32) * 3
        for dtype in (np.float32, bool, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4):
            yield ir.Tensor(values.astype(dtype).T, doc_string="text", metadata_props={"a": "b"})
        for dtype in (torch.float16, torch.bfloat16, torch.float8_e5m2, torch.int8):
            yield _core.TorchTensor(torch.from_numpy(values).to(dtype).T)
        nibbles = rng.integers(256, size=(side, 23), dtype=np.uint8)
        yield _core.TorchTensor(torch.from_numpy(nibbles).view(torch.float4_e2m1fn_x2))
        yield ir.PackedTensor(nibbles.ravel(), ir.DataType.UINT4, shape=(side, 46))
        yield ir.tensor(torch.from_numpy(values))
        yield ir.LazyTensor(
            lambda values=values: ir.Tensor(values.T), ir.DataType.FLOAT, ir.Shape([23, side])
        )
        yield Doubled(values)
        typed = onnx.helper.make_tensor("t", onnx.TensorProto.FLOAT, values.shape, values.ravel())
        yield ir.serde.TensorProtoTensor(typed)
        if side == 0 or has("onnx-ir>=1"):  # earlier ones fail to put long strings in a data file
            yield ir.StringTensor(np.array([b"word" * 99] * side), shape=ir.Shape([side]))
    yield ir.Tensor(np.float64(2.5))
    yield ir.serde.TensorProtoTensor(onnx.numpy_helper.from_array(np.arange(100, dtype=np.int32)))


@LAYOUTS
def test_every_kind_of_tensor(tmp_path, external):
    tensors = list(every_kind_of_tensor())
    program = program_of(*tensors)
    assert_same_files(tmp_path, lambda path: program.save(path, external_data=external))
    held = [value.const_value for value in program.model.graph.initializers.values()]
    assert list(map(id, held)) == list(map(id, tensors))


@LAYOUTS
def test_a_lazy_sign_reaches_the_file(tmp_path, external):
    weights = torch.randn(99, dtype=torch.complex64).conj(), torch.randn(3)._neg_view()
    with served_by("onnx_save"):
        program_of(*map(_core.TorchTensor, weights)).save(tmp_path / "m", external_data=external)
    for proto, weight in zip(onnx.load(tmp_path / "m").graph.initializer, weights, strict=True):
        assert onnx.numpy_helper.to_array(proto).tolist() == weight.tolist()


def test_a_large_model_gets_a_data_file_unasked(tmp_path, exported, monkeypatch):
    monkeypatch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 1000)
    assert_same_files(tmp_path, lambda path: exported[0].save(path, external_data=False))
    assert_computes(tmp_path / "ours" / "model.onnx", *exported[1:])
    assert len(listing(tmp_path / "ours")) == 2


def test_a_large_model_is_refused_before_a_file_object_gets_any(exported, monkeypatch):
    file = io.BytesIO()
    lowerkit.patch("onnx")
    with pytest.raises(TypeError, match="has no data file"):
        exported[0].save(file, external_data=True)
    monkeypatch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 1000)
    monkeypatch.setattr(skeleton, "LARGEST_MODEL", 1000)
    with pytest.raises(lowerkit.ModelTooLargeError, match="give a file path"):
        exported[0].save(file)
    with pytest.raises(lowerkit.ModelTooLargeError, match="give a file path"):
        export(*exported[1:], file)
    assert file.getvalue() == b""


@pytest.mark.parametrize("name", ["a b.v1.onnx", "größe 模型.onnx", "a..b.onnx", "dot.", ".hidden"])
def test_saving_twice_to_an_unusual_path(tmp_path, exported, name):
    program, model, inputs = exported
    with served_by("onnx_save", calls=2):
        program.save(tmp_path / name, external_data=True)
        first = listing(tmp_path)
        program.save(str(tmp_path / name), external_data=True)
    assert listing(tmp_path) == first
    assert len(first) == 2
    onnx.load(tmp_path / name)
    assert_computes(tmp_path / name, model, inputs)


def test_saving_over_the_data_that_is_being_read(tmp_path, exported):
    path = tmp_path / "model.onnx"
    ir.save(exported[0].model, path, external_data="model.onnx.data", size_threshold_bytes=0)
    program = loaded(path)
    for _ in range(2):
        # Every offset moves.
        weights = program.model.graph.initializers
        weights.add(weights.pop(next(iter(weights))))
        with served_by("onnx_save"):
            program.save(path, external_data=True)
        assert_computes(path, *exported[1:])
    assert listing(tmp_path).keys() == {"model.onnx", "model.onnx.data"}


def test_a_program_finds_its_new_data_file_from_any_folder(tmp_path, exported, monkeypatch):
    exported[0].save(tmp_path / "model.onnx", external_data=True)
    program = loaded(tmp_path / "model.onnx")
    (other := tmp_path / "other").mkdir()
    (other / "model.onnx.data").write_bytes(bytes(1 << 20))
    with served_by("onnx_save", calls=2):
        monkeypatch.chdir(tmp_path)
        program.save("model.onnx", external_data=True)
        monkeypatch.chdir(other)
        program.save("copy.onnx", external_data=True)
    assert_computes(other / "copy.onnx", *exported[1:])


@LAYOUTS
def test_external_tensors_follow_a_model_to_another_folder(tmp_path, exported, external):
    exported[0].save(tmp_path / "model.onnx", external_data=True)
    (tmp_path / "other").mkdir()
    with served_by("onnx_save"):
        loaded(tmp_path / "model.onnx").save(tmp_path / "other" / "m.onnx", external_data=external)
    assert_computes(tmp_path / "other" / "m.onnx", *exported[1:])


def test_references_that_still_hold_are_kept(tmp_path, exported):
    exported[0].save(tmp_path / "model.onnx", external_data=True)
    program = loaded(tmp_path / "model.onnx")
    program.save(tmp_path / "stock.onnx")
    with served_by("onnx_save"):
        program.save(tmp_path / "ours.onnx")
    assert (tmp_path / "ours.onnx").read_bytes() == (tmp_path / "stock.onnx").read_bytes()


@pytest.mark.parametrize("data", ["absent", "of unknown folder", "with a namesake"])
def test_references_to_data_that_is_not_at_hand_are_kept(tmp_path, exported, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "models").mkdir()
    exported[0].save(folder / "model.onnx", external_data=True)
    if data == "absent":
        (folder / "model.onnx.data").unlink()
        program = loaded(folder / "model.onnx")
    else:
        proto = onnx.load(folder / "model.onnx", load_external_data=False)
        program = torch.onnx.ONNXProgram(ir.from_proto(proto), None)
    if data == "with a namesake":
        (tmp_path / "model.onnx.data").write_bytes(bytes(1 << 20))
    program.save(folder / "stock.onnx")
    with served_by("onnx_save", calls=1):
        program.save(folder / "ours.onnx")
    assert (folder / "ours.onnx").read_bytes() == (folder / "stock.onnx").read_bytes()


def test_a_short_data_file_is_named_and_nothing_is_replaced(tmp_path, exported):
    exported[0].save(tmp_path / "model.onnx", external_data=True)
    (tmp_path / "model.onnx.data").write_bytes(b"short")
    before = listing(tmp_path)
    with lowerkit.patched("onnx"), pytest.raises(OSError, match=r"onnx\.data' is too short"):
        loaded(tmp_path / "model.onnx").save(tmp_path / "model.onnx", external_data=True)
    assert listing(tmp_path) == before


def test_a_text_format_is_left_to_stock(tmp_path, exported):
    with served_by("onnx_save", calls=0, fallbacks=1):
        exported[0].save(tmp_path / "model.json")
    assert onnx.load(tmp_path / "model.json") == exported[0].model_proto


@pytest.mark.parametrize("name", ["model.onnx", "model.json"])
def test_at_every_step_the_path_holds_the_old_model_or_the_new(tmp_path, name):
    """tests/files kills writers for real. This one needs torch, which makes a process costly."""
    old, new = (program_of(ir.Tensor(np.full(size, size, np.float32))) for size in (300, 400))
    old.save(path := tmp_path / name, external_data=True)
    (stock := tmp_path / "stock").mkdir()
    new.save(stock / name, external_data=True)
    whole, seen = [onnx.load(path), onnx.load(stock / name)], []
    lowerkit.patch("onnx")
    with at_each_step(lambda: seen.append(whole.index(onnx.load(path)))):
        new.save(path, external_data=True)
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}
    assert all(
        (tmp_path / file).read_bytes() == content for file, content in listing(stock).items()
    )


def test_a_program_from_a_killed_save_outlives_the_data_that_was_left(tmp_path, exported):
    (folder := tmp_path / "live").mkdir()
    program_of(ir.Tensor(np.ones(300))).save(folder / "m.onnx", external_data=True)

    def copy_if_halfway():
        if b".lowerkit-" in (folder / "m.onnx").read_bytes() and not (tmp_path / "dead").exists():
            shutil.copytree(folder, tmp_path / "dead")

    with served_by("onnx_save", calls=3):
        with at_each_step(copy_if_halfway):
            exported[0].save(folder / "m.onnx", external_data=True)
        program = loaded(path := tmp_path / "dead" / "m.onnx")
        for _ in range(2):
            program.save(path, external_data=True)
    assert listing(tmp_path / "dead").keys() == {"m.onnx", "m.onnx.data"}
    assert_computes(path, *exported[1:])


def test_weights_without_data_are_refused_by_name(tmp_path):
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(99)
    lowerkit.patch("onnx")
    for weight, word in ((fake, "FakeTensor"), (torch.ones(99, device="meta"), "meta")):
        program = program_of(_core.TorchTensor(weight))
        with pytest.raises(TypeError, match=f"'w0'.*{word}.*apply_weights"):
            program.save(tmp_path / "model.onnx")
        assert listing(tmp_path) == {}
    program.save(tmp_path / "model.onnx", include_initializers=False)
    assert not onnx.load(tmp_path / "model.onnx").graph.initializer


def test_threads_may_save_and_read_one_program():
    program = program_of(*(ir.Tensor(np.full(99, n, np.float32)) for n in range(200)))

    def content(turn):
        if turn % 3 == 0:
            return program.model_proto.SerializeToString()
        program.save(file := io.BytesIO())
        return file.getvalue()

    expected, interval = content(1), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with served_by("onnx_save"), concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert set(pool.map(content, range(24))) == {expected}
    finally:
        sys.setswitchinterval(interval)
