import io
import sys
import time

import lowerkit
from lowerkit._weights import progress, stream
from lowerkit._weights.files import write_files


def write_slowly(path):
    def fetch():
        for _ in range(3):
            time.sleep(0.11)
            yield bytes(12 << 20)

    write_files({str(path): [stream.Payload("weight", 36 << 20, fetch)]})


def test_a_long_write_shows_bytes_on_a_terminal(on_terminal, tmp_path):
    shown = on_terminal(write_slowly, tmp_path / "model\x1b[2J.onnx")
    assert r"model\x1b[2J.onnx" in shown
    assert "/37.7M" in shown


def test_it_can_be_turned_off(on_terminal, tmp_path, monkeypatch):
    lowerkit.set_progress(False)
    assert on_terminal(write_slowly, tmp_path / "model") == ""
    lowerkit.set_progress(None)
    monkeypatch.setenv("LOWERKIT_PROGRESS", "0")
    assert on_terminal(write_slowly, tmp_path / "model") == ""


def test_it_is_silent_in_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    write_slowly(tmp_path / "model")
    assert log.getvalue() == ""
