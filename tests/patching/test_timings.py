"""`lowerkit run --timings`, and the status line of a long export."""

import re
import threading
import time

import pytest
import torch

import lowerkit
from lowerkit._cli import timings
from lowerkit._hooks.contract import phases
from lowerkit._weights import progress
from support import python, served_by

X = (torch.ones(2, 4),)


class Net(torch.nn.Module):
    def __init__(self, pause=lambda: None):
        super().__init__()
        self.linear, self.pause = torch.nn.Linear(4, 4), pause
        self.eval()

    def forward(self, x):
        x = self.linear(x)
        self.pause()
        return x


@pytest.fixture
def finished(monkeypatch):
    exports = []
    monkeypatch.setattr(phases, "listeners", [exports.append])
    return exports


def test_an_onnx_export_is_one_timing_with_its_phases_and_its_own_counts(finished, tmp_path):
    with served_by("onnx_phases"):
        torch.export.export(Net(), X)
        before = lowerkit.status()["onnx"].hooks
        torch.onnx.export(Net(lambda: time.sleep(0.2)), X, tmp_path / "a.onnx", verbose=False)
        after = lowerkit.status()["onnx"].hooks
    assert [timing.name for timing in finished] == ["torch.export.export", "torch.onnx.export"]
    seconds = finished[1].seconds
    steps = ["torch.export.export", "run_decompositions", "type promotion", "translation"]
    steps += ["optimize", "save"]
    assert [name for name in seconds if name in steps] == steps
    assert seconds["torch.export.export"] >= 0.2
    counts = {name: after[name].calls - before[name].calls for name in after}
    assert finished[1].served == {name: count for name, count in counts.items() if count}


def test_the_phases_of_the_torchscript_exporter(finished, tmp_path):
    with served_by("torchscript_phases"):
        torch.onnx.export(Net(lambda: time.sleep(0.1)), X, tmp_path / "a.onnx", dynamo=False)
    (timing,) = finished
    assert list(timing.seconds) == ["torch.onnx.export(dynamo=False)", "tracing", "translation"]
    assert timing.seconds["tracing"] >= 0.1


def test_time_counts_for_the_innermost_phase(finished, monkeypatch):
    clock = iter([0, 1, 3, 7, 15, 31])
    with monkeypatch.context() as context:
        context.setattr(time, "perf_counter", lambda: next(clock))
        with phases.phase("whole"), phases.phase("outer"), phases.phase("inner"):
            pass
    assert timings.report(finished).splitlines()[:5] == [
        "lowerkit: whole took 31.00 s",
        "  Phase                 Seconds  Share",
        "  outer                   10.00    32%",
        "  inner                    4.00    13%",
        "  imports and the rest    17.00    55%",
    ]


def test_calls_that_are_left_to_stock_are_listed_by_reason(finished, tmp_path):
    program = torch.onnx.export(Net(), X, verbose=False)
    with served_by("onnx_save", calls=0, fallbacks=1):
        program.save(tmp_path / "a.json")
    ((hook, reason),) = finished[0].left
    assert hook == "onnx_save"
    assert re.search(
        rf"\n  onnx_save +0 +1\n    {re.escape(reason)} +1\n", timings.report(finished)
    )


@pytest.mark.sweep
def test_the_flag_ends_a_run_with_each_export(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch\n"
        "torch.export.export(torch.nn.ReLU(), (torch.ones(2),))\n"
        "torch.export.export(torch.nn.ReLU(), ())\n"
    )
    result = python("-m", "lowerkit", "run", "--timings", script)
    lines = re.findall(r"^lowerkit: (\D*)", result.stderr, re.MULTILINE)
    assert lines[:2] == ["torch.export.export took ", "torch.export.export failed after "]
    assert re.search(r"^  capture_scope +1 +0$", result.stderr, re.MULTILINE)
    assert result.returncode == 1


def export_slowly():
    with served_by("onnx_phases"):
        torch.onnx.export(Net(lambda: time.sleep(0.3)), X, verbose=False)


def test_a_long_export_shows_its_phase_on_a_terminal_and_erases_it(on_terminal):
    threads = threading.active_count()
    shown = on_terminal(export_slowly)
    line = r"\rlowerkit: torch.onnx.export: torch.export.export, [\d,]+ steps, \d+ s *\r"
    assert re.search(line, shown)
    assert re.search(r"\r +\r$", shown)
    assert threading.active_count() == threads


def test_an_export_that_stands_still_does_not_draw_again(on_terminal):
    def wait():
        with phases.phase("waiting"):
            time.sleep(0.3)

    assert on_terminal(wait).count("lowerkit: waiting, 0 steps") == 1


def test_the_status_line_can_be_turned_off_and_is_silent_in_logs(on_terminal, finished, capfd):
    def wait():
        with phases.phase("waiting"):
            time.sleep(10 * progress.DELAY_SECONDS)

    wait()
    assert capfd.readouterr().err == ""
    lowerkit.set_progress(False)
    assert on_terminal(wait) == ""
    assert len(finished) == 2
