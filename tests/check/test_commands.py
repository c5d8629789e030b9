"""`lowerkit run --check` and `lowerkit compare`."""

import re

import numpy as np
import onnx
import pytest

from check import kit
from check.test_onnx import parsed
from lowerkit._cli import main
from patching.test_verify import run
from support import python
from support.hosts import needs

FROZEN = """
def export(model, f):
    torch.onnx.export(model, (x[:4],), f, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})

frozen = Net(lambda m, x: x.sum(0) / len(x))
"""


def test_each_export_gets_a_verdict_and_a_wrong_one_gives_status_3(tmp_path):
    code = """
export(linear, io.BytesIO())
export(Net(lambda m, x: x + torch.rand(1)), "random.onnx")
export(linear, os.devnull)
import sys, threading, time
threading.Thread(target=lambda: (time.sleep(0.1), export(frozen, "frozen.onnx"))).start()
sys.exit(0)
"""
    result, lines = run(tmp_path / "out", FROZEN + code, "--check", "--verify")
    checks = [line for line in lines if re.search("right|WRONG|not checked", line)]
    assert [re.sub(r"(right|WRONG|not checked): .*", r"\1", line) for line in checks] == [
        "ONNX export to a BytesIO: right",
        "ONNX export to 'random.onnx': not checked",
        "ONNX export to '/dev/null': not checked",
        "ONNX export to 'frozen.onnx': WRONG",
        "checked 2 exports: 1 right, 1 WRONG; 2 not checked",
    ]
    assert "ONNX export to 'frozen.onnx': same bytes as stock" in result.stderr
    assert re.search(r"script.py:\d+: frozen = Net", result.stderr)
    assert (result.returncode, (tmp_path / "out" / "frozen.onnx").exists()) == (3, True)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("export(frozen, 'm.onnx'); raise SystemExit(5)", 5),
        pytest.param("export(linear, 'm.onnx')", 0, marks=pytest.mark.sweep),
    ],
)
def test_otherwise_the_status_is_the_scripts(tmp_path, code, status):
    assert run(tmp_path / "out", FROZEN + code, "--check")[0].returncode == status


@needs("executorch>=1.4", "it is the host")
@needs("torch<2.16", "it has NNAPI")
@pytest.mark.sweep
def test_programs_are_checked_against_the_module_that_they_came_from(tmp_path):
    code = """
        from executorch import exir
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from torch.backends._nnapi import prepare
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as quantizing

        x = torch.randn(4, 300)
        torch.onnx.export(linear, (x,), verbose=False).save("m.onnx")
        quantizer = quantizing.XNNPACKQuantizer()
        quantizer.set_global(quantizing.get_symmetric_quantization_config())
        observed = prepare_pt2e(torch.export.export(linear, (x,)).module(), quantizer)
        observed(x)
        sine = Net(lambda m, x: x.sin())
        programs = {
            "int8": torch.export.export(convert_pt2e(observed), (x,)),
            "sin": torch.export.export(sine, (x,)).run_decompositions(),
        }
        edge = exir.to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()])
        sine.function = lambda m, x: x.cos()
        edge.to_executorch()
        prepare.convert_model_to_nnapi(torch.jit.trace(linear, x), [x[:0]])
    """
    result, lines = run(tmp_path / "out", code, "--check")
    assert [": ".join(line.split(": ")[:2]) for line in lines[:-2]] == [
        "ONNX export: right",
        "ONNX save to 'm.onnx': right",
        *["program export: right"] * 3,
        "program decomposition: right",
        "ExecuTorch .pte export, method 'int8': right",
        "ExecuTorch .pte export, method 'sin': WRONG",
        "NNAPI export: right",
    ], result.stderr
    assert result.returncode == 3


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare(first, second, *flags):
        onnx.save(first, "a.onnx")
        onnx.save(second, "b.onnx")
        status = main(["compare", "a.onnx", "b.onnx", *flags])
        return status, "".join(capsys.readouterr())

    return compare


def test_compare_finds_the_node_where_two_files_part_without_torch(tmp_path):
    whole = kit.traced(*kit.deep(), kit.LENGTH)
    faulty, node = kit.with_fault(whole, "Tanh", 5, "Sigmoid")
    (tmp_path / "a.onnx").write_bytes(whole)
    onnx.save(faulty, tmp_path / "b.onnx", save_as_external_data=True)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    result = python("-m", "lowerkit", "compare", "a.onnx", "b.onnx", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (3, "")
    assert f"The first node that differs is '{node}' (Sigmoid)" in result.stdout
    assert "made up, from a fixed seed" in result.stdout


def test_compare_gives_each_outputs_measures_for_given_inputs(compare):
    first = parsed("y = Identity(x) z = Neg(x)", "(float[1,2] x) => (float[1,2] y, float[1,2] z)")
    second = parsed("z = Neg(in) w = Abs(in)", "(float[1,2] in) => (float[1,2] z, float[1,2] w)")
    np.savez_compressed("inputs.npz", x=np.array([[3.0, -4.0]]))
    status, text = compare(first, second, "--inputs", "inputs.npz")
    rows = [line.split() for line in text.splitlines()]
    assert ["w", "wrong", "8", "1.6", "-0.280000", "0.0%"] in rows
    assert ["z", "right", "0", "0", "1.000000", "100.0%"] in rows
    assert (status, "made up" in text) == (3, False)


def test_compare_finds_a_sequence_that_has_lost_an_item(compare):
    signature = "(float[2] x) => (seq(float[2]) y)"
    status, text = compare(
        *(parsed(f"y = SequenceConstruct({x})", signature) for x in ("x, x", "x"))
    )
    assert (status, "only the first model gives 'y[1]'" in text) == (3, True)


def test_compare_makes_up_token_ids_and_a_mask_that_covers_the_past(compare):
    signature = """(int64[b,n] ids, float[b,t] mask, float[b,p] past) => (float[b,t] y)
        <float[3] table = {0.1, 0.2, 0.3}>"""
    body = "e = Gather(table, ids) all = Concat<axis=1>(past, e) y = Mul(all, mask)"
    rounded = body.replace("all =", "h = Cast<to=10>(e) f = Cast<to=1>(h) all =").replace(
        ", e)", ", f)"
    )
    status, text = compare(parsed(body, signature), parsed(rounded, signature))
    assert (status, "[2, 8] [2, 16]" in text, "that for float16" in text) == (0, True, True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"w": np.ones(1)}, "lacks the input 'x'; it has ['w']"),
        ({"x": np.array([None])}, "not a whole .npz file of plain arrays"),
        ({"x": np.array(["a"])}, "takes float32"),
        ({"x": np.ones(3)}, "Not checked: for the first model"),
    ],
)
def test_compare_names_what_is_wrong_with_the_inputs(compare, arrays, message):
    np.savez("inputs.npz", **arrays)
    status, text = compare(parsed("y = Neg(x)"), parsed("y = Neg(x)"), "--inputs", "inputs.npz")
    assert (status, message in text) == (1, True), text
