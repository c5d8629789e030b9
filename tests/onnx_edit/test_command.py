"""`lowerkit edit`."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import pickle
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from lowerkit import _cli
from lowerkit._weights import progress
from onnx_edit import kit
from support import python


@pytest.fixture
def edit(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        return _cli.main(["edit", *map(str, words)]), *capsys.readouterr()

    return run


def test_every_edit_in_place(tmp_path):
    model = kit.weighty_model()
    model.graph.node[2].doc_string = "/home/someone/net.py(3)"
    path = kit.write(model, tmp_path / "m.onnx")
    size = path.stat().st_size
    np.save(tmp_path / "extra.npy", np.arange(3, dtype=">i2"))
    result = python(
        *[
            "-m",
            "lowerkit",
            "edit",
            "m.onnx",
            "m.onnx",
            "--remove-dropout-layer",
            "--unroll-function",
            "F",
        ],
        *["--convert-constants-to-initializers", "--fold-transpose-initializers"],
        *[
            "--clear-metadata",
            "--update-edges",
            "x=in",
            "y=out",
            "--add-initializer",
            "extra",
            "extra.npy",
        ],
        "--external-data",
        cwd=tmp_path,
    )
    new_size = path.stat().st_size + (tmp_path / "m.onnx.data").stat().st_size
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "removed 1 dropout",
        "inlined 1 call of 'F'",
        "converted 2 constants to initializers",
        "folded 1 transpose",
        "cleared 1 metadata field",
        "renamed 2 values",
        "added 'extra', int16[3]",
        "nodes: 12 -> 7",
        f"bytes: {size:,} -> {new_size:,}",
    ]
    after = onnx.load(path)
    assert kit.interface(after) == (["in", "c"], ["out"])
    assert after.graph.initializer[-1].raw_data == b"\0\0\1\0\2\0"
    kit.assert_same(kit.results(path), kit.results(model))


def test_the_order_of_the_flags_counts(edit, tmp_path):
    kit.write(kit.weighty_model(), tmp_path / "m.onnx")
    convert = "--constants-to-initializers", "2"
    assert "converted 2 " in edit("m.onnx", "a.onnx", "--unroll", "F", *convert)[1]
    assert "converted 1 " in edit("m.onnx", "a.onnx", *convert, "--unroll", "F")[1]


def test_removal_and_renamed_inputs_are_reported(edit, tmp_path):
    model = kit.model_of(
        "(float x) => (float y) { h = lib.F(x)  y = lib.a_Linear_lm_head(x, x, h) }",
        "F (a) => (b) { c = Neg(a)  b = Abs(c) }",
        "a_Linear_lm_head (a, b, c) => (d) { d = Neg(c) }",
    )
    kit.write(model, tmp_path / "m.onnx")
    flags = "--unroll F --remove-lm-head --remove-function Ab 0 0"
    assert edit("m.onnx", "a.onnx", *flags.split())[1].splitlines()[:3] == [
        "inlined 1 call of 'F'; 'x' is now 'a'",
        "removed 1 node matching 'Linear_lm_head'",
        "removed 1 node matching 'Ab'",
    ]
    assert kit.ops(onnx.load("a.onnx").graph) == ["Neg"]


def test_progress_is_shown_on_a_terminal(edit, tmp_path, monkeypatch):
    kit.write(kit.weighty_model(), tmp_path / "m.onnx")
    monkeypatch.setattr(progress, "SMALLEST_WRITE", 0)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    for flags, is_shown in ([], True), (["--no-progress"], False):
        monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
        terminal.isatty = lambda: True
        edit("m.onnx", "a.onnx", *flags)
        assert ("a.onnx: " in terminal.getvalue()) == is_shown


def test_the_model_can_go_to_standard_output(tmp_path):
    source = kit.write(kit.weighty_model(), tmp_path / "m.onnx")
    result = python("-m", "lowerkit", "edit", source, "/dev/stdout", encoding="latin-1")
    assert "nodes:" not in result.stdout
    assert "nodes: 12 -> 12" in result.stderr


def with_entry(key, value):
    def damage(path):
        model = onnx.load(path, load_external_data=False)
        entry = next(e for e in model.graph.initializer[0].external_data if e.key == key)
        entry.value = value.replace("HERE", str(path.parent))
        path.write_bytes(model.SerializeToString())

    return damage


def link_out(path):
    data = path.with_name("m.onnx.data")
    data.rename(path.parent.parent / "elsewhere")
    data.symlink_to("../elsewhere")


def nest(path):
    graph = (model := kit.model_of("(float x) => (float y) { y = Abs(x) }")).graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=5).g
        graph.name = "inner"
    path.write_bytes(model.SerializeToString())


def recurse(path):
    graph = "(float x) => (float y) { y = lib.F(x) }"
    kit.write(kit.model_of(graph, "F (a) => (b) { b = lib.F(a) }"), path)


def compressed(compress, name="m.onnx"):
    return lambda path: (file := path.with_name(name)).write_bytes(compress(file.read_bytes()))


def archived(kind):
    return lambda path: os.replace(shutil.make_archive(path.parent, kind, path.parent), path)


def as_ort(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_suffix(".ort"))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = kit.model_of("(float x) => (float y) { y = Abs(x) }")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    path.with_suffix(".ort").replace(path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DAMAGE = [
    ("it is empty", lambda path: path.write_bytes(b"")),
    ("it is truncated", lambda path: os.truncate(path, 300)),
    ("it has no graph", lambda path: os.truncate(path, 2)),
    ("not ONNX", lambda path: path.write_text("<html>Not found</html>")),
    ("Git LFS pointer", lambda path: path.write_bytes(POINTER)),
    ("PyTorch checkpoint", lambda path: torch.save({"w": torch.ones(2)}, path)),
    ("PyTorch checkpoint", lambda path: path.write_bytes(pickle.dumps({}))),
    ("compressed with gzip; unpack it", compressed(gzip.compress)),
    ("compressed with bzip2", compressed(bz2.compress)),
    ("compressed with xz", compressed(lzma.compress)),
    ("seems to be compressed with gzip", compressed(gzip.compress, "m.onnx.data")),
    ("zip archive", archived("zip")),
    ("tar archive", archived("tar")),
    ("ORT format; use the .onnx file", as_ort),
    ("it is text; give it the extension", lambda path: onnx.save(onnx.load(path), path, "json")),
    ("has a backslash", with_entry("location", "folder\\m.onnx.data")),
    ("has a backslash", with_entry("location", "C:\\models\\m.onnx.data")),
    ("No such file", lambda path: path.unlink()),
    ("data file is missing", lambda path: path.with_name("m.onnx.data").unlink()),
    ("is too short", lambda path: os.truncate(path.with_name("m.onnx.data"), 5000)),
    ("Git LFS pointer", lambda path: path.with_name("m.onnx.data").write_bytes(POINTER)),
    ("outside the model's folder", with_entry("location", "../in/m.onnx.data")),
    ("outside the model's folder", with_entry("location", "HERE/m.onnx.data")),
    ("outside the model's folder", link_out),
    ("Is a directory", with_entry("location", "folder")),
    (r"\x1b[2J\n': the model's data file is missing", with_entry("location", "\x1b[2J\n")),
    ("'-1', not a count of bytes", with_entry("offset", "-1")),
    ("has 4 bytes, but its shape needs 9,216", with_entry("length", "4")),
    ("nested more than 100", nest),
    ("'F' is recursive", recurse),
]


@pytest.mark.parametrize(("message", "damage"), DAMAGE, ids=[m for m, _ in DAMAGE])
def test_bad_input_gets_one_line_and_touches_nothing(message, damage, edit, tmp_path):
    damage(kit.write(kit.weighty_model(), tmp_path / "in" / "m.onnx", "one file"))
    (tmp_path / "in" / "folder").mkdir()
    (tmp_path / "out.onnx").write_text("precious")
    before = kit.tree(tmp_path)
    code, out, error = edit("in/m.onnx", "out.onnx", "--clear-metadata")
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert message in error
    assert kit.tree(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.onnx --unroll Blok", r"no function named 'Blok'; near names: 'Block\x1b'"),
        ("a.onnx --remove-function matmul", "contains 'matmul'; near names: 'MatMul'"),
        ("a.onnx --remove-lm-head", "contains 'Linear_lm_head'; it has 'Add', "),
        ("a.onnx --remove-function MatMul 2 0", "it has no input 2"),
        ("a.onnx --rename smal=b", "no value named 'smal'; near names: 'small'"),
        ("a.onnx --add-initializer v m.onnx", "'m.onnx' is not a .npy file"),
        ("a.ort", "its name says that it is in onnxruntime's ORT format"),
        ("a.onnx.GZ", "its name says that it is compressed with gzip"),
        ("a.zip", "zip archive"),
        ("a.pt", "PyTorch checkpoint"),
        ("a.safetensors", "safetensors"),
        ("absent/a.onnx", "'absent/a.onnx': No such file"),
    ],
)
def test_an_edit_that_cannot_be_made(flags, message, edit, tmp_path):
    model = kit.weighty_model()
    model.functions[0].name = "Block\x1b"
    kit.write(model, tmp_path / "m.onnx")
    code, _, error = edit("m.onnx", *flags.split())
    assert (code, os.listdir()) == (1, ["m.onnx"])
    assert message in error


@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt"])
@pytest.mark.parametrize("text", ["nonsense", "{[(" * 50_000], ids=["nonsense", "deep"])
def test_bad_text(suffix, text, edit, tmp_path):
    (tmp_path / f"m.{suffix}").write_text(text)
    code, _, error = edit(f"m.{suffix}", "a.onnx")
    assert (code, error.count("\n")) == (1, 1)
    assert "it is not valid" in error or "nested more than 200 deep" in error


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt"])
def test_text_as_windows_saves_it(suffix, edit, tmp_path):
    model = kit.model_of("(float x) => (float y) { y = Abs(x) }")
    model.doc_string = "größe\nzwei"
    text = kit.write(model, tmp_path / f"clean.{suffix}").read_text()
    (source := tmp_path / f"M.{suffix.upper()}").write_text(text, "utf-8-sig", newline="\r\n")
    for target in "a.onnx", f"a.{suffix}":
        assert edit(source, target)[0] == 0
        assert not (tmp_path / target).read_bytes().startswith(codecs.BOM_UTF8)
    assert onnx.load("a.onnx") == onnx.load(f"clean.{suffix}")
    assert edit("a.onnx", f"B.{suffix.upper()}")[0] == 0
    assert onnx.load(f"B.{suffix.upper()}", suffix) == onnx.load("a.onnx")
    source.write_text(text, "utf-16")
    code, _, error = edit(source, "a.onnx")
    assert (code, error.count("\n")) == (1, 1)
    assert "it is not UTF-8 text" in error


@pytest.mark.parametrize("name", ["m.ort", "m.onnx.gz", "M.JSON"])
def test_a_binary_model_opens_under_any_name(name, edit, tmp_path):
    model = kit.weighty_model()
    model.producer_name = "ORTModule"
    (tmp_path / name).write_bytes(model.SerializeToString())
    assert edit(name, "a.onnx")[0] == 0
    assert onnx.load("a.onnx") == model


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fold", "unrecognized arguments: --fold"),
        ("third.onnx", "unrecognized arguments: third.onnx"),
        ("--rename a", "expected OLD=NEW"),
        ("--rename a=b a=c", "renamed twice"),
        ("--remove-function F 1", "a name and two indices"),
        ("--embedded --external-data", "not allowed with"),
    ],
)
def test_bad_flags(flags, message, edit, capsys):
    with pytest.raises(SystemExit, match="2"):
        edit("m.onnx", "a.onnx", *flags.split())
    error = capsys.readouterr().err
    assert error.startswith("usage: lowerkit edit IN OUT")
    assert message in error
