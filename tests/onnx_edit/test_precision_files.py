"""Conversions from file to file, and of real exports."""

import sys
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from benchmarks import jobs, models
from onnx import numpy_helper

import lowerkit
from lowerkit import _cli
from lowerkit.onnx._editor.storage import permute
from lowerkit.onnx._file import elements
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from onnx_edit.floats import DTYPES, having, weight_of
from onnx_edit.test_precision import DIRECTIONS
from support import python


def edit(*words):
    assert _cli.main(["edit", *map(str, words)]) == 0


def with_weight(array):
    kind = array.dtype.name.removesuffix("32")
    rows, columns = array.shape
    model = kit.model_of(
        f"({kind}[1,{columns}] x) => ({kind}[1,{rows}] y) {{ t = Transpose(w)  y = MatMul(x, t) }}"
    )
    model.graph.initializer.append(numpy_helper.from_array(array, "w"))
    return model


def weights(dtype, shape=(700, 450)):
    values = np.random.default_rng(0).normal(size=shape) * np.logspace(-9, 3, shape[1])
    values[0, :3] = np.inf, -np.inf, -0.0
    return values.astype(np.float32).astype(DTYPES[dtype])


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
@pytest.mark.parametrize("layout", ["embedded", "one file", "typed field"])
def test_weights_get_numpys_bits(source, target, layout, tmp_path, monkeypatch):
    model = with_weight(array := weights(source))
    if layout == "typed field":
        elements.move_to_typed_field(model.graph.initializer[0])
    path = kit.write(model, tmp_path / "in.onnx", layout.replace("typed field", "embedded"))
    expected = array.astype(np.float32).astype(DTYPES[target])
    for edits, wanted, piece in (
        (["--to", target], expected, permute.PIECE_BYTES),
        (["--to", target, "--fold-transposes"], expected.T, permute.PIECE_BYTES),
        (["--fold-transposes", "--to", target], expected.T, 100_000),
    ):
        monkeypatch.setattr(permute, "PIECE_BYTES", piece)
        edit(path, tmp_path / "out.onnx", *edits)
        found = weight_of(onnx.load(tmp_path / "out.onnx"), "w")
        assert (found.dtype, found.shape, found.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        )


@pytest.mark.parametrize("layout", kit.LAYOUTS)
def test_in_place_and_twice(layout, tmp_path):
    path = kit.write(model := kit.weighty_model(24), tmp_path / "m.onnx", layout)
    edit(path, path, "--to", "float16")
    once = kit.tree(tmp_path)
    edit(path, path, "--to", "float16")
    assert kit.tree(tmp_path) == once
    DynamoOnnxHelper(model).convert_precision("float16")
    kit.assert_same(kit.results(path), kit.results(model))
    assert {"w", "k", "inner", "own"} <= having(onnx.load(path), "float16")


def test_two_conversions_before_a_save_both_round(tmp_path):
    helper = DynamoOnnxHelper.load(
        kit.write(with_weight(array := weights("float32")), tmp_path / "m")
    )
    helper.convert_precision("bfloat16")
    helper.convert_precision("float32")
    helper.load_weights()
    expected = array.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(weight_of(helper.model.model, "w"), expected, strict=True)


@pytest.mark.parametrize(
    ("last", "dtype", "becomes"),
    [(np.finfo("f4").min, "float16", -65504), (-1e5, "float32", -1e5), (np.nan, "float16", np.nan)],
)
def test_the_last_value_of_a_weight_on_disk_counts(last, dtype, becomes, tmp_path):
    array = weights("float32")
    array[-1, -1] = last
    edit(path := kit.write(with_weight(array), tmp_path / "m.onnx"), path, "--to", "float16")
    found = weight_of(onnx.load(path), "w")
    assert (found.dtype, found[0, 1]) == (dtype, -np.inf)
    np.testing.assert_equal(found[-1, -1], becomes)


def test_weights_are_never_held(tmp_path):
    path = kit.write(with_weight(np.ones((4096, 2048), np.float32)), tmp_path / "m.onnx")
    edit(path, tmp_path / "warm.onnx", "--to", "float16")
    tracemalloc.start()
    edit(path, path, "--to", "float16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert path.stat().st_size < 4096 * 2048 * 2 + 1000


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--to float16 --keep Matmul", 1, "near names: 'MatMul'"),
        ("--to float16 --outputs yy", 1, "near names: 'y'"),
        ("--to int8", 2, "'int8' is none of float16, bfloat16, float32"),
        ("--keep MatMul", 2, "need --to"),
        ("--convert-io", 2, "need --to"),
    ],
)
def test_a_refusal_leaves_every_file(words, status, message, tmp_path, capsys):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file")
    before = kit.tree(tmp_path)
    with pytest.raises(SystemExit) as end:
        sys.exit(_cli.main(["edit", str(path), str(path), *words.split()]))
    assert (end.value.code, kit.tree(tmp_path)) == (status, before)
    assert message in capsys.readouterr().err


def test_the_command_passes_its_options_on(tmp_path, capsys):
    path = kit.write(with_weight(weights("float32")), tmp_path / "m.onnx")
    edit(path, path, "--keep", "Transpose", "--to", "float16", "--convert-io")
    assert having(onnx.load(path), "float32") == {"w", "t"}
    assert "kept 1 initializer, 1 Transpose in float32: as asked" in capsys.readouterr().out


BFLOAT16_SCRIPT = """
import sys, torch
model = torch.nn.Linear(4, 4).eval()
for name, dtype in ("fine.onnx", torch.float32), ("my model.onnx", torch.bfloat16):
    torch.onnx.export(model.to(dtype), (torch.ones(1, 4, dtype=dtype),), name, dynamo=False)
"""


def test_run_gives_advice_on_a_bfloat16_export(tmp_path):
    (tmp_path / "export.py").write_text(BFLOAT16_SCRIPT)
    lines = python("-m", "lowerkit", "run", "export.py", cwd=tmp_path).stderr.splitlines()
    [advice] = [line for line in lines if "bfloat16 on a CPU" in line]
    assert "`lowerkit edit 'my model.onnx' OUT.onnx --to float32`" in advice
    assert lines[-1].startswith("lowerkit: accelerated")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [pytest.param(True, marks=pytest.mark.sweep), False])
def test_a_bfloat16_export_runs_in_each_other_type(dynamo, tmp_path):
    model, _ = models.encoder(2, width=64, words=100)
    job = jobs.Job(model, lambda *sizes: (torch.randint(100, sizes),), (jobs.TEXT,))
    job.model.to(torch.bfloat16)
    with lowerkit.patched():
        jobs.export(job, path := tmp_path / "model.onnx", dynamo=dynamo)
    job.model.float()
    for dtype, tolerance in ("float32", 1e-2), ("float16", 3e-2):
        edit(path, result := tmp_path / f"{dtype}.onnx", "--to", dtype, "--convert-io")
        onnx.checker.check_model(result, full_check=True)
        inputs = job.inputs_of(3, 9)
        session = onnxruntime.InferenceSession(result)
        feed = zip(kit.names(session.get_inputs()), map(torch.Tensor.numpy, inputs), strict=True)
        [found] = session.run(None, dict(feed))
        expected = job.model(*inputs).detach().numpy()
        np.testing.assert_allclose(found, expected, tolerance, tolerance * expected.std())


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", jobs.NETWORKS)
@pytest.mark.parametrize("dynamo", [True, False])
def test_real_networks(name, dynamo, tmp_path):
    job, path, result = jobs.NETWORKS[name](2), tmp_path / "model.onnx", tmp_path / "result.onnx"
    with lowerkit.patched():
        jobs.export(job, path, dynamo=dynamo)
    for dtype in "bfloat16", "float16":
        edit(path, result, "--to", dtype)
        onnx.checker.check_model(result, full_check=True)
    assert lowerkit.check(job.model, result, job.inputs()).ok


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [models.BERT, models.GPT2, models.SMOLLM])
def test_a_real_bfloat16_export_matches_eager_in_float32(name, tmp_path):
    """The export has rounded the constants of GPT-2's GELU to bfloat16, so eager gets those."""
    job = jobs.from_hub(name, 2)
    job.model.to(torch.bfloat16)
    with lowerkit.patched():
        jobs.export(job, path := tmp_path / "model.onnx", dynamo=True)
    assert "--to float32" in lowerkit.check(job.model, path, job.inputs()).reason
    edit(path, path, "--to", "float32", "--convert-io")
    scale, cubic = torch.tensor([(2 / torch.pi) ** 0.5, 0.044715]).bfloat16().tolist()
    for block in job.model.model.h if name == models.GPT2 else ():
        block.mlp.act.forward = lambda x: x / 2 * (1 + torch.tanh(scale * (x + cubic * x**3)))
    report = lowerkit.check(job.model.float(), path, job.inputs(), rtol=3e-2)
    assert report.ok, report
