"""`lowerkit run --verify`: stock repeats each export, and leaves no trace."""

import re
import textwrap
from pathlib import Path

import pytest

from support import listing, python
from support.hosts import needs

EXAMPLES = Path(__file__).parents[2] / "examples"
AGREE, DIFFER = "same bytes as stock", "the bytes DIFFER from stock's"

START = """
import io, os, pathlib, torch, warnings
warnings.simplefilter("ignore")
torch.manual_seed(0)
torch.set_num_threads(2)
torch.ones(500, 500) @ torch.ones(500, 500)  # starts the threads that a fork leaves behind

class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.calls = function, torch.nn.Linear(300, 300), 0
        self.eval()

    def forward(self, x):
        return self.function(self, x)

x, linear = torch.ones(500, 300), Net(lambda m, x: m.linear(x))
"""


def run(folder, code, *flags):
    folder.mkdir(exist_ok=True)
    script = folder.parent / "script.py"
    script.write_text(START + textwrap.dedent(code))
    result = python("-m", "lowerkit", "run", *flags, script, cwd=folder)
    return result, re.findall(r"^lowerkit: (.*)", result.stderr, re.MULTILINE)


def test_each_torchscript_export_gets_a_verdict_and_the_script_sees_no_change(tmp_path):
    code = """
        def export(model, f):
            torch.onnx.export(model, (x,), f, dynamo=False)

        def stateful(m, x):
            m.calls += 1
            print("traced")
            return m.linear(x) * m.calls + float(torch.rand(()))

        export(counter := Net(stateful), "a model.onnx")
        export(linear, pathlib.Path("b.onnx"))
        export(linear, memory := io.BytesIO())
        with open("c.onnx", "wb") as file:
            file.write(b"header")
            export(linear, file)
        export(Net(lambda m, x: torch.norm(x, keepdim=True)), "mended.onnx")
        export(linear, os.devnull)
        print(counter.calls, torch.rand(()), len(memory.getvalue()))
        raise SystemExit(3)
    """
    plain, _ = run(tmp_path / "plain", code)
    verified, lines = run(tmp_path / "verified", code, "--verify")
    assert (verified.returncode, verified.stdout) == (3, plain.stdout)
    assert listing(tmp_path / "verified") == listing(tmp_path / "plain")
    size = (tmp_path / "plain" / "b.onnx").stat().st_size
    assert lines[0].startswith(f"ONNX export to 'a model.onnx': {AGREE}")
    assert lines[1:4] == [
        f"ONNX export to {where}: {AGREE} ({size:,} bytes)"
        for where in ("'b.onnx'", "a BytesIO", "a BufferedWriter")
    ]
    assert re.match(f"ONNX export to 'mended.onnx': {DIFFER} .'mended.onnx' from byte", lines[4])
    assert lines[5].endswith("not compared (the destination cannot be read back)")
    assert (
        lines[6]
        == "compared 5 exports: 4 with the same bytes as stock, 1 different; 1 not compared"
    )
    assert lines[7].startswith("accelerated onnx (6 calls")


@pytest.mark.sweep
def test_stock_draws_the_same_random_numbers(tmp_path):
    code = """
        import random, numpy.random
        noisy = Net(lambda m, x: x * random.random() + numpy.random.rand())
        torch.onnx.export(noisy, (x,), "a.onnx", dynamo=False)
    """
    _, lines = run(tmp_path / "out", code, "--verify")
    assert lines[0].startswith(f"ONNX export to 'a.onnx': {AGREE}")


@pytest.mark.sweep
def test_stock_does_not_start_in_the_middle_of_another_threads_export(tmp_path):
    code = """
        import threading, time
        inside = threading.Event()
        slow = Net(lambda m, x: inside.set() or time.sleep(1) or x + 1)

        def export(model, path):
            torch.onnx.export(model, (x,), path, dynamo=False)

        (thread := threading.Thread(target=export, args=(slow, "a.onnx"))).start()
        inside.wait()
        export(linear, "b.onnx")
        thread.join()
    """
    _, lines = run(tmp_path / "out", code, "--verify")
    assert lines[2] == "compared 2 exports: 2 with the same bytes as stock"


def test_the_default_exporter_and_its_saves(tmp_path):
    code = """
        from torch._higher_order_ops.map import map
        torch.onnx.export(linear, (x,), "a.onnx", verbose=False)
        program = torch.onnx.export(linear, (x,), verbose=False)
        program.save("b.onnx", external_data=True)
        torch.onnx.export(Net(lambda m, x: map(lambda r: r.sin(), x)), (x,), "c.onnx")

        import lowerkit._weights.stream
        write = lowerkit._weights.stream.write
        def damage(target, parts, progress):
            write(target, parts, progress)
            os.pwrite(target, b"?", 100)
        lowerkit._weights.stream.write = damage
        program.save("d.onnx", external_data=True)
        program.save("no folder/e.onnx")
    """
    result, lines = run(tmp_path / "out", code, "--verify")
    assert result.returncode == 1
    assert "FileNotFoundError" in result.stderr
    assert [line.partition(" (")[0] for line in lines[:-1]] == [
        f"ONNX export to 'a.onnx': {AGREE}",
        f"ONNX export: {AGREE}",
        f"ONNX save to 'b.onnx': {AGREE}",
        "ONNX export to 'c.onnx': not compared",
        f"ONNX save to 'd.onnx': {DIFFER}",
        "compared 4 exports: 3 with the same bytes as stock, 1 different; 1 not compared",
    ]
    assert "(stock fails with " in lines[3]
    assert "'d.onnx.data' from byte 100; it has" in lines[4]


def test_exported_programs(tmp_path):
    code = """
        import lowerkit
        program = torch.export.export(linear, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
        program.run_decompositions({})
        is_on = lambda: lowerkit.status()["export"].state != "off"
        torch.export.export(mod=Net(lambda m, x: x + int(is_on())), args=(x,))
    """
    result, lines = run(tmp_path / "out", code, "--verify")
    assert result.returncode == 0, result.stderr
    assert lines[:2] == [
        "program export: the program agrees with stock's (5 nodes)",
        "program decomposition: the program agrees with stock's (5 nodes)",
    ]
    assert lines[2].startswith("program export: the program DIFFERS from stock's")
    assert lines[2].endswith("first nodes > add > args > [1]: 1, and stock has 0)")
    assert lines[3] == "compared 3 exports: 2 with the same bytes as stock, 1 different"


@pytest.mark.sweep
def test_a_destination_that_is_left_to_stock_is_treated_as_in_a_plain_run(tmp_path):
    code = """
        program = torch.onnx.export(linear, (x,), "a.onnx", verbose=False)
        program.save(b"b.onnx")
        program.save(None)
    """
    result, lines = run(tmp_path / "out", code, "--verify")
    assert lines[1].startswith(f"ONNX save to 'b.onnx': {AGREE}")
    assert "TypeError: expected str, bytes or os.PathLike" in result.stderr


@needs("torch<2.16", "it has NNAPI")
def test_nnapi(tmp_path):
    code = """
        from torch.backends._nnapi import prepare, serializer
        for model in linear, Net(lambda m, x: x[::2].relu()):
            traced = torch.jit.trace(model, x)
            prepare.convert_model_to_nnapi(traced, x)
            serializer.serialize_model(torch.jit.freeze(traced), [x])
    """
    _, lines = run(tmp_path / "out", code, "--verify")
    verdicts = [line.partition(" (")[0].removeprefix("NNAPI export: ") for line in lines[:4]]
    assert verdicts == [AGREE, AGREE, DIFFER, DIFFER]


@needs("executorch", "it lowers to TOSA")
@pytest.mark.sweep
def test_arm(tmp_path):
    result = python("-m", "lowerkit", "run", "--verify", EXAMPLES / "export_tosa.py", tmp_path)
    size = (tmp_path / "model.tosa").stat().st_size
    assert f"lowerkit: TOSA export: {AGREE} ({size:,} bytes)" in result.stderr


@pytest.mark.sweep
def test_a_checker_gets_one_record_of_each_export(tmp_path):
    code = """
        import contextlib, lowerkit
        from lowerkit._verify import exports

        @contextlib.contextmanager
        def checker(export):
            yield
            print(export.format, export.model is linear, export.args[0] is x, end=" ")
            print(type(export.result).__name__, (export.files / "a.onnx").exists())

        exports.checkers.append(checker)
        lowerkit.patch("onnx")  # its hooks come later than those of --verify, and lie below them
        torch.onnx.export(linear, (x,), "a.onnx", verbose=False).save("b.onnx")
    """
    result, lines = run(tmp_path / "out", code, "--verify", "--only", "map")
    assert result.stdout.splitlines() == [
        "ONNX True True ONNXProgram True",
        "ONNX False True NoneType True",
    ]
    assert lines[2] == "compared 2 exports: 2 with the same bytes as stock"
