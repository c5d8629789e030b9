"""`lowerkit info`."""

import contextlib
import json
import os

import onnx
import pytest

from lowerkit import _cli
from onnx_edit import kit
from support import limits


@pytest.fixture
def info(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        return _cli.main(["info", *map(str, words)]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("layout", kit.LAYOUTS[:2])
def test_the_facts(layout, info, tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx", layout)
    facts = json.loads(info("m.onnx", "--json")[1])
    assert facts["bytes"] == path.stat().st_size
    assert facts["opsets"] == {"ai.onnx": 18, "lib": 1}
    assert facts["inputs"] == [
        {"name": "x", "type": "float32", "shape": [1, 48]},
        {"name": "c", "type": "bool", "shape": []},
    ]
    assert next(iter(facts["operators"].items())) == ("MatMul", 4)
    assert (facts["nodes"], facts["functions"], facts["operators"]["lib.F"]) == (12, 1, 1)
    values = 4 * 48 * 48 + 48
    assert facts["weights"] == {"float32": {"tensors": 5, "values": values, "bytes": 4 * values}}
    assert {t["name"] for t in facts["largest_tensors"][:4]} == {"w", "k", "inner", "own"}
    assert facts["largest_tensors"][4] == {
        "name": "small",
        "type": "float32",
        "shape": [1, 48],
        "bytes": 192,
    }
    files = [{"location": "m.onnx.data", "bytes": 4 * 4 * 48 * 48, "tensors": 4}]
    assert facts["data_files"] == (files if layout == "one file" else [])
    assert "values" not in facts


def test_the_text(info, tmp_path):
    model = kit.model_of(
        """(float[batch,?] x, seq(int64[]) list) => (float[batch,2] y) <float[2,2] w = {1, 2, 3, 4}>
        { [first] a = MatMul(x, w)  y = Relu(a) }"""
    )
    model.producer_name = "maker"
    size = kit.write(model, tmp_path / "m.onnx").stat().st_size
    assert info("m.onnx", "--values") == (
        0,
        f"""m.onnx: {size} bytes, IR version 10, made by maker
Opsets: ai.onnx 18, lib 1

Inputs
  x     float32          [batch, ?]
  list  sequence(int64)

Outputs
  y  float32  [batch, 2]

Operators (2 nodes)
  MatMul  1
  Relu    1

Weights and constants
  float32  1 tensor  4 values  16 bytes

Largest tensors
  w  float32  [2, 2]  16 bytes

Values, each with the node that gives it
  x     float32          [batch, ?]  input
  list  sequence(int64)              input
  w     float32          [2, 2]      initializer
  a                                  MatMul       first
  y     float32          [batch, 2]  Relu
""",
        "",
    )


def test_a_vast_model_whose_data_is_missing_or_unread(info, tmp_path):
    model = kit.model_of("(float x) => (float y) { y = Abs(x) }")
    for name in "here", "gone":
        tensor = model.graph.initializer.add(name=name, data_type=1, dims=[10**10], data_location=1)
        tensor.external_data.add(key="location", value=name)
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "here").touch()
    os.truncate(tmp_path / "here", 4 * 10**10)
    with limits.memory_cap():
        assert info("m.onnx")[1].endswith("  here  1 tensor  40.0 GB\n  gone  1 tensor  missing\n")


def test_names_stay_text(info, tmp_path):
    model = kit.model_of("(float x) => (float y) { y = Abs(x) }")
    model.graph.input[0].name = "é\x1b[2J\nZZ"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"ZZ", b"\xff\xfe"))
    assert r"é\x1b[2J\n\xff\xfe  float32" in info("m.onnx")[1]
    assert json.loads(info("m.onnx", "--json", "--values")[1])["inputs"][0]["name"].startswith(
        "é\x1b"
    )


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"", "it is empty")])
def test_bad_input(content, cause, info, tmp_path):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    status, shown, error = info("m.onnx", "--json")
    assert (status, shown) == (1, "")
    assert error.startswith("lowerkit info: ")
    assert cause in error


@pytest.mark.parametrize("flag", ["--values", "--json"])
def test_a_reader_that_has_gone_is_no_error(flag, info, tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert info(path, flag) == (0, "", "")
