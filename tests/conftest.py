import gc
import os
import pty
import signal
import sys
import termios

import pytest
import torch

import lowerkit
from lowerkit._weights import progress
from support import hosts

collect_ignore = [target for target in lowerkit.status() if target not in hosts.TARGETS]
if not hosts.has("executorch>=1.4"):
    collect_ignore.append("lowering")

torch.set_num_threads(1)
gc.set_threshold(10_000)  # an export makes millions of objects
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# torch prints every graph as soon as anyone listens to this log, and pytest would.
torch._logging._internal.trace_log.addHandler = lambda handler: None


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("LOWERKIT_TEST_SWEEP"):
        slow = {item for item in items if item.get_closest_marker("sweep")}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(autouse=True, scope="module")
def old_objects_left_out():
    """Or each full collection would walk all that the hosts have imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    lowerkit.unpatch()
    lowerkit.set_num_threads(None)
    lowerkit.set_progress(None)


@pytest.fixture(scope="session")
def other_device():
    """torch's lazy device, whose memory the CPU cannot read, and which needs no accelerator."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"


@pytest.fixture
def on_terminal(monkeypatch):
    """Runs a function with a real terminal for stderr, and returns what it showed."""
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)

    def run(function, *arguments):
        reader, writer = pty.openpty()
        termios.tcsetwinsize(writer, (24, 100))
        with open(writer, "w") as terminal, monkeypatch.context() as context:
            context.setattr(sys, "stderr", terminal)
            function(*arguments)
            print("end", file=terminal, flush=True)
            shown = b""
            while b"end" not in shown:
                shown += os.read(reader, 1 << 16)
        os.close(reader)
        return shown.decode().removesuffix("\r\n").removesuffix("end")

    return run
