"""Lowers a model with stock and with lowerkit, and compares each step and the files."""

import copy
import re
import warnings
from typing import NamedTuple

import torch
from executorch import exir
from torch._subclasses.fake_tensor import FakeTensorMode

import lowerkit
from lowerkit._verify import facts, programs


def xnnpack(**options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return [XnnpackPartitioner(**options)]


def whole(program, partitioner=xnnpack, config=None, **options):
    """The steps that most users take."""
    edge = exir.to_edge_transform_and_lower(program, partitioner=partitioner(), **options)
    yield edge
    yield edge.to_executorch(config)


def files_of(manager):
    return manager.buffer, {tag: bytes(data) for tag, data in manager._tensor_data.items()}


def _facts(step):
    """Read at once, since a later step may change it."""
    if isinstance(step, torch.export.ExportedProgram):
        return programs.describe(step, is_lowered=True)
    if isinstance(step, torch.fx.GraphModule):
        return programs._module(step, programs.Reader(is_lowered=True), "")
    if isinstance(step, exir.ExecutorchProgramManager):
        handles = repr((step.debug_handle_map, step.delegate_map))
        files = programs.Reader().read(files_of(step), "files")
        return programs.describe_methods(step) | {"debug handles": handles, "files": files}
    return programs.describe_methods(step) if hasattr(step, "methods") else repr(step)


def _causes(error):
    while error is not None:
        text = re.sub(r"0x[0-9a-f]+|(?<=<eval_with_key>)\.\d+", "", str(error))
        yield f"{type(error).__name__}: {text}"
        error = error.__cause__


def _run(steps):
    FakeTensorMode.cache_clear()
    torch.manual_seed(0)
    seen, step, error = [], None, []
    with warnings.catch_warnings(action="ignore"):
        try:
            for step in steps():
                seen.append(_facts(step))
        except Exception as raised:
            error = list(_causes(raised))
    return seen, step, error


class Outcome(NamedTuple):
    last: object  # step
    served: dict  # by hook
    left: dict  # to stock, by hook and reason
    error: list  # and its causes


def _counts():
    hooks = lowerkit.status()["executorch"].hooks.items()
    left = {(name, why): n for name, hook in hooks for why, n in hook.fallback_reasons.items()}
    return {name: hook.calls for name, hook in hooks}, left


def steps_like_stock(steps, *, may_fail=False, target="executorch"):
    """Asserts that each thing that `steps()` yields is stock's, and so is its error."""
    lowerkit.unpatch()
    runs = []
    for is_patched in (False, True):  # from one line, which stack traces may show
        if is_patched:
            lowerkit.patch(target)
            before = _counts()
        runs.append(_run(steps))
    counts = zip(_counts(), before, strict=True)
    served, left = ({k: n - old.get(k, 0) for k, n in new.items()} for new, old in counts)
    lowerkit.unpatch()
    (expected, _, stock_error), (made, last, error) = runs
    assert error == stock_error, (error, stock_error)
    assert may_fail or not error, error
    for at, (ours, stock) in enumerate(zip(made, expected, strict=True)):
        differences = list(facts.compare(ours, stock))
        assert not differences, "\n".join([f"in step {at}", *differences[:5]])
    return Outcome(last, served, {key: n for key, n in left.items() if n}, error)


def lowers_like_stock(model, args, lower=whole, *, dynamic=None, may_fail=False, **options):
    weights = copy.deepcopy(model.state_dict())

    def steps():
        return lower(torch.export.export(model, args, dynamic_shapes=dynamic), **options)

    outcome = steps_like_stock(steps, may_fail=may_fail)
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())
    assert outcome.served["retrace"] or may_fail
    return outcome


def method_of(manager, name="forward"):
    """A function that runs the `.pte` with ExecuTorch's runtime."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(manager.buffer)
    method = program.load_method(name)
    return lambda *args: (program, method.execute(args))[1][-1].clone()
