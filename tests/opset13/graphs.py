"""Random traced graphs with dynamic axes, and how the target fares on each beside stock.

For a long run: make sweep-opset13 ARGS="COUNT FIRST_SEED"
"""

import collections
import itertools
import os
import pickle
import signal
import sys
import traceback
import warnings

import onnxruntime
import torch

from opset13 import oracle
from opset13.families import Draw
from opset13.oracle import Case, Input, function_of
from support import jit, served_by

F = "torch.nn.functional"
MOST_ELEMENTS = 6000
RUNS = 3
OTHER_SIZES = (1, 2, 3, 4, 5, 6, 8, 12)

SHUFFLED = f"{F}.instance_norm(x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2))"
REJECTIONS = (RuntimeError, IndexError, ValueError, AssertionError)

# In a step, d and e are dims, size is that of d, factor times rest is size, and count is 1 to 3.
# The target lowers these.
OWN_STEPS = (
    "x = x.unflatten({d}, ({factor}, {rest}))",
    "x = x.unflatten({d}, ({factor}, -1))",
    "x = x.unflatten({d}, (x.size({d}) // {factor}, {factor})).flatten({e}, {e} + 1)",
    "x = x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)",
    "x = x.unflatten({d}, (-1, {factor})).sum({d} + 1)",
    "x = x.tensor_split({count}, {d})[0]",
    "x = x.tensor_split([{count}], {d})[1]",
    "x = x.tensor_split([x.size({d}) // 2], {d})[0]",
    "x = torch.cat(x.tensor_split(2, {d})[::-1], {d})",
    "x = x.split({factor}, {d})[-1]",
    "x = x.split({count}, {d})[0]",
    "x = x.split([1, x.size({d}) - 1], {d})[1]",
    "x = x.unsafe_chunk(2, {d})[-1]",
    "x = torch.stack(x.unbind({d}), {e})",
    "x = x.diagonal({count} - 2, {d}, {e})",
    "x = x.tile({count})",
    "x = x.tile({count}, 1, 2, 1)",
    "x = x.repeat_interleave({count}, {d})",
    "x = x.repeat_interleave(torch.tensor([{count}]), {d})",
    "x = x.repeat_interleave(torch.arange({size}) % 2 + 1, {d})",
    "x = x.softmax({d})",
    "x = x.sum({d}, keepdim=True)",
    "x = torch.where(x > 0, x, x / 2)",
)
# Shape inference loses sizes at most of these.
PLAIN_STEPS = (
    f"x = {F}.pad(x, (1, 1))",
    f"x = {F}.pad(x, (1, 1, 2, 0), mode='replicate')",
    f"x = {F}.interpolate(x, size=4)",
    f"x = {F}.interpolate(x, scale_factor=2.0)",
    f"assert x.dim() == 4; x = {F}.pixel_shuffle(x, 2)",
    f"assert x.dim() == 4; x = {F}.max_pool2d(x, 2)",
    f"assert x.dim() == 4; x = {F}.conv2d(x, torch.ones(4, {{channels}}, 1, 1) / 4)",
    "x = x.flatten({d}, {d} + 1)",
    "x = x.reshape(x.size(0), -1, {factor})",
    "x = x.reshape(-1, *x.shape[2:])",
    "x = x.transpose({d}, {e})",
    "x = x.unsqueeze({d})",
    "x = x.narrow({d}, 1, x.size({d}) - 1)",
    "x = x.chunk(2, {d})[0]",
    "x = x.roll(1, {d})",
    "x = x.expand(2, *x.shape)",
    "x = torch.cat([x, x.tanh()], {d})",
    "x = x + torch.arange(x.size(-1))",
    "x = x @ x.transpose(-1, -2) / 16",
    "x = x[x.flatten(1).sum(1) > -1e9]",
    "x = x.clone(); x[..., 0] = 1",
)
# Stock's functions for these ask for a size. It gets some wrong without a batch dim.
SIZED_STEPS = (
    f"x = {F}.instance_norm(x, eps=0.1)",
    f"x = {F}.batch_norm(x, torch.zeros({{channels}}), torch.ones({{channels}}))",
    f"x = {F}.batch_norm(x, None, None, training=True, eps=0.1)",
    f"x = {F}.group_norm(x, 2, eps=0.1)",
    f"assert x.dim() == 3; x = {F}.adaptive_avg_pool1d(x, 2)",
    f"assert x.dim() == 4; x = {F}.adaptive_avg_pool2d(x, 2)",
    f"assert x.dim() == 5; x = {F}.adaptive_avg_pool3d(x, (1, 2, 2))",
    f"assert x.dim() == 4; x = {F}.adaptive_max_pool2d(x, (2, 1))",
    f"x = {F}.glu(x, {{d}})",
    "x = x.unfold({d}, 2, {count})",
    "x = x.unfold({d}, {factor}, {factor})",
    "x = x.squeeze({d})",
    "x = x.mean({d}, keepdim=True).squeeze({d})",
    "x = x.scatter_add({d}, torch.ones_like(x).long().cumsum({d}) - 1, x)",
)


def draw_step(draw, steps, x):
    """A step that eager PyTorch accepts, and its result."""
    for _ in range(20):
        d, e = draw.randrange(x.dim()), draw.randrange(x.dim())
        size = x.size(d)
        factor = draw.choice([n for n in range(1, 5) if size % n == 0])
        sizes = {"size": size, "factor": factor, "rest": size // factor, "channels": x.size(1)}
        step = draw.choice(steps).format(d=d, e=e, count=draw.randint(1, 3), **sizes)
        try:
            result = function_of.__wrapped__(f"{step}; x", 1)(x)
        except REJECTIONS:
            continue
        if 0 < result.numel() <= MOST_ELEMENTS and 1 < result.dim() < 7:
            return step, result
    return "x = x.softmax(0)", x.softmax(0)


def draw_case(seed):
    draw = Draw(f"graph {seed}")
    shape = [draw.pick(1, 2, 2, 3), *(draw.pick(2, 4, 4, 6, 8) for _ in range(draw.pick(2, 3, 3)))]
    for at in draw.pick([0], [0], [0], [0, -1], [draw.randrange(len(shape))]):
        shape[at] = f"{shape[at]}{'abcn'[at]}"
    blank = Case("x", (Input(tuple(shape)),))
    [x] = blank.arguments(blank.traced_sizes)
    kinds = [
        *draw.choices([OWN_STEPS, PLAIN_STEPS], k=draw.randint(0, 2)),
        OWN_STEPS,
        *draw.choices([OWN_STEPS, PLAIN_STEPS, PLAIN_STEPS, SIZED_STEPS], k=draw.randint(0, 2)),
        SIZED_STEPS,
        *draw.choices([OWN_STEPS, PLAIN_STEPS, SIZED_STEPS], k=draw.randint(0, 1)),
    ]
    lines = []
    for steps in kinds:
        step, x = draw_step(draw, steps, x)
        lines.append(step)
    return Case(
        "; ".join([*lines, "x"]), blank.inputs, opset=draw.pick(13, 14, 17, 20), probed=False
    )


def runs(case, first_seed=0):
    """The traced input and then others, each with eager's result.

    An input is left out if the trace cannot take it, as when a split would give more pieces.
    """
    traced, function = case.traced_sizes, function_of(case.code, 1)
    trace = jit.trace(function, case.arguments(traced), check_trace=False)
    every = itertools.product(OTHER_SIZES, repeat=len(traced))
    others = [dict(zip(traced, sizes, strict=True)) for sizes in every]
    Draw(str(case)).shuffle(others)
    for seed, sizes in enumerate([traced, *(each for each in others if each != traced)]):
        [x] = case.arguments(sizes, first_seed + seed)
        try:
            with torch.jit.optimized_execution(False):
                torch.testing.assert_close(trace(x), expected := function(x), equal_nan=True)
        except REJECTIONS:
            continue
        if expected.numel():
            yield {"x": x}, expected


def outcome(case, feeds):
    """Whether the export is "refused", or its model is "wrong" or "right"."""
    try:
        model = oracle.export(case)
    except Exception:
        return "refused"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        runner = onnxruntime.InferenceSession(model, options)
        for feed, expected in feeds:
            oracle.assert_computes(runner, feed, expected, tolerance=2e-3)
    except Exception:
        return "wrong"
    return "right"


def in_a_child(job):
    """The job's result, or None if it crashes or hangs."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(120)
            os.write(writer, pickle.dumps(job()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(result) if result else None


def our_outcome(case, feeds):
    with served_by("opset13_nodes"):
        return outcome(case, feeds)


def outcomes(case):
    """Stock's, and the target's, at the traced sizes and at others. Either may be "crashed"."""
    feeds = list(itertools.islice(runs(case), RUNS))
    ours = in_a_child(lambda: our_outcome(case, feeds)) or "crashed"
    if ours == "refused":  # rightly, if stock has frozen a size that can vary
        # With one draw of the data, a frozen pooling window can be right by chance.
        feeds = [feed for seed in (0, 100, 200) for feed in runs(case, seed)]
    return in_a_child(lambda: outcome(case, feeds)) or "crashed", ours


def is_regression(stock, ours):
    return stock == "right" != ours


def warm_up():
    """Imports in this process what each child would import for itself."""
    case = Case(SHUFFLED, (Input(("2a", 4, 2, 2)),), probed=False)
    assert our_outcome(case, list(itertools.islice(runs(case), RUNS))) == "right"


def main(count=5000, first=0):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # At each refusal, torch prints the graph to the process's standard output.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warm_up()
    tally = collections.Counter()
    for seed in range(first, first + count):
        stock, ours = outcomes(case := draw_case(seed))
        tally[stock, ours] += 1
        if is_regression(stock, ours) or ours in ("wrong", "crashed"):
            print(f"seed {seed}: stock {stock}, lowerkit {ours}: {case}", flush=True)
    for (stock, ours), number in sorted(tally.items()):
        print(f"stock {stock}, lowerkit {ours}: {number}")
    return any(is_regression(*pair) for pair in tally)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
