"""An error or Ctrl-C anywhere in an export leaves no state behind, and the next export is right."""

import contextvars
import gc
import os
import random
import sys

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import lowerkit
from hardening.jobs import JOBS, repeated_layers
from lowerkit._hooks.contract import this_thread
from support import served_by
from support.hosts import needs

COMPILERS = [name for name, job in JOBS.items() if job.is_slow]
HOME = os.path.dirname(lowerkit.__file__)


def our_context_variables():
    """Not torch's, which come into being as its settings are first changed and put back."""
    modules = [module for name, module in sys.modules.items() if name.startswith("lowerkit.")]
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if type(value) is contextvars.ContextVar]


def state():
    return {
        "scope": this_thread.scope,
        "collector": (gc.get_threshold(), gc.isenabled()),
        "context": {variable for variable in our_context_variables() if variable.get(None)},
        "modes": (_get_current_dispatch_mode_stack(), torch._C._len_torch_function_stack()),
        "keys": (
            str(torch._C._dispatch_tls_local_include_set()),
            str(torch._C._dispatch_tls_local_exclude_set()),
        ),
        "flags": (torch.is_grad_enabled(), torch.compiler.is_exporting()),
        "calls": (torch.nn.Module.__call__, torch._C._is_torch_function_enabled()),
    }


def watching_our_calls(run, on_call):
    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(HOME):
            on_call(frame.f_code)

    sys.settrace(trace)
    try:
        return run()
    finally:
        sys.settrace(None)


def check_interruptions(name, folder, count):
    """Each try fails at the start of another of our functions."""
    lowerkit.patch()
    run, functions = JOBS[name].make(folder), {}
    expected = run()
    watching_our_calls(run, functions.setdefault)
    before, chance, stopped = state(), random.Random(0), 0
    for function in chance.sample(list(functions), min(count, len(functions))):
        error = chance.choice([KeyboardInterrupt, KeyboardInterrupt, MemoryError])

        def fail(code, function=function, error=error):
            if code is function:
                raise error

        # A host may wrap an error in one of its own, or try another way. Ctrl-C must get through.
        reported = Exception if error is MemoryError else error
        try:
            result = watching_our_calls(run, fail)
        except reported:
            stopped += 1
        else:
            assert error is MemoryError or result == expected, function
        assert state() == before, function
        assert run() == expected, function
    assert stopped > min(count, len(functions)) / 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in COMPILERS if "lowering" not in name])
def test_a_few_places(name, tmp_path):
    check_interruptions(name, tmp_path, 6)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COMPILERS)
def test_many_places(name, tmp_path):
    check_interruptions(name, tmp_path, int(os.environ.get("LOWERKIT_TEST_ROUNDS", "100")))


@needs("torch>=2.13", "replay")
def test_torch_compile_before_between_and_after_exports(tmp_path):
    """It sees the graphs that it sees without us, and compiles no more often."""
    model, (x,), _ = repeated_layers()

    def story():
        graphs, results = [], []
        torch._dynamo.reset()

        def compiler(graph, inputs):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        compiled = torch.compile(model, backend=compiler, dynamic=True)
        for name in "decomposed program", "default exporter":
            results += compiled(x).tolist(), JOBS[name].make(tmp_path)()
        return graphs, results, compiled(x[:2]).tolist()

    expected = story()
    with served_by("onnx_export"), served_by("replay"):
        assert story() == expected
