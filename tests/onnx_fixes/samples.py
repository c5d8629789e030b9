"""Turns the samples that torch ships for each operator into cases, and sweeps over them.

`python -m onnx_fixes.samples [--stock] [NAME...]` prints the cases that are not right, and counts.
"""

import argparse
import collections
import multiprocessing
import random
import re
import sys
import warnings

import torch
from torch.utils import _pytree

import lowerkit
from onnx_fixes.judge import Case, Verdict, judge, results_of
from support.samples import samples_of

# How many samples each type gets, at most.
COUNTS = {
    torch.float32: 16,
    torch.int64: 4,
    **dict.fromkeys([torch.float64, torch.float16, torch.bool], 3),
    **dict.fromkeys([torch.bfloat16, torch.int32, torch.uint8, torch.int8], 2),
}
DYNAMIC_COUNT = 3
FOLDED = (torch.float32, torch.float16, torch.int64)
INF = float("inf")
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1.5, 1e-9, 200.0, -200.0, INF, -INF]
LARGE = {torch.int64: [2**53 + 1, -(2**40) - 1, 100_000_007, 3], torch.int32: [100_000_007, -7, 3]}
# Operators that take no dense tensors, or that need a GPU.
SKIPPED = re.compile(r"jiterator|sparse|_scaled_mm|_flash_attention|_efficient_attention")
# Differences that are not mended, as docs/onnx-fixes.md lists them: patterns for a case's report.
LEFT_OPEN = [
    r"(max_pool|unique|interpolate|upsample|grid_sample|fft|_mean|group_norm|gelu|attention"
    r"|margin_loss|cosine_similarity).*\[(NaN|edges)\]",
    r"(interpolate|upsample|linspace)\S* (constant )?u?int8",
    r"(grid_sample|soft_margin_loss)\S* (constant )?b?float16",
    r"(interpolate|upsample)\S* float64",
]
# The only runtime with these kernels is itself wrong or inexact for them.
BEYOND_THE_REFERENCE = (
    r"( bfloat16 |^(erfc?|\S*(gelu|ndtr|erfcx|conv\w+|avg_pool\w+|det)) float64 ).*reference gives"
)
# It widens a scalar in Dropout, and its ScatterElements knows no product.
WRONG_IN_THE_REFERENCE = r"^(\S*dropout bfloat16|scatter_reduce_prod float16) .*reference gives"
UNDEFINED_VALUES = re.compile(r"(^|_)empty|^resize|^as_strided_partial|^svd_lowrank|^pca_lowrank")
# Among equal values, any index is right.
UNDEFINED_INDICES = re.compile(r"^(sort|topk|kthvalue|mode|median|nanmedian)$")


def name_of(info):
    return f"{info.name}_{info.variant_test_name}" if info.variant_test_name else info.name


def _filled(tensor, values, rng, share=0.5):
    flat = tensor.flatten().clone()
    for at in range(min(len(flat), 64)):
        if rng.random() < share:
            flat[at] = rng.choice(values)
    return flat.reshape(tensor.shape)


def _resized(tensor, step):
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            tensor = tensor.index_select(axis, torch.arange(step(size)) % size)
    return tensor


def _more_inputs(info, tensors, is_dynamic):
    if is_dynamic and "embedding_bag" in info.name:  # whose offsets must go on rising
        return {}
    if is_dynamic:
        steps = {"longer": lambda size: size + 3, "doubled": lambda size: 2 * size}
        steps["shorter"] = lambda size: max(size - 1, 2)
        return {word: [_resized(x, step) for x in tensors] for word, step in steps.items()}
    rng, kind, more = random.Random(0), type(info).__name__, {}
    is_elementwise = kind in ("UnaryUfuncInfo", "BinaryUfuncInfo")
    if tensors and tensors[0].is_floating_point():
        for word, values, share in ("edges", EDGES, 0.6), ("NaN", [float("nan")], 0.2):
            more[word] = [
                _filled(x, values, rng, share)
                if x.is_floating_point() and (is_elementwise or not at)
                else x
                for at, x in enumerate(tensors)
            ]
    if (is_elementwise or kind == "ReductionOpInfo") and any(x.dtype in LARGE for x in tensors):
        more["large"] = [
            _filled(x, LARGE[x.dtype], rng) if x.dtype in LARGE else x for x in tensors
        ]
    return more


def _case(info, sample, label, is_dynamic):
    leaves, layout = _pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = tuple(leaves[at].detach().clone() for at in places)
    if any(x.is_complex() or x.layout is not torch.strided or x.numel() > 50_000 for x in tensors):
        return None

    def function(*inputs):
        given = dict(zip(places, inputs, strict=True))
        args, kwargs = layout.unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)])
        return info.op(*args, **kwargs)

    try:
        if not results_of(function, tensors):
            return None
    except Exception:
        return None
    shown = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in leaves]
    shown = [f"T{x}" if at in places else x for at, x in enumerate(shown)]
    name, compared = name_of(info), slice(None)
    if UNDEFINED_VALUES.search(name):
        compared = slice(0)
    elif UNDEFINED_INDICES.search(name) and not sample.kwargs.get("stable"):
        compared = slice(1)
    more = _more_inputs(info, tensors, is_dynamic)
    label = f"{label} {layout.unflatten(shown)}".replace("'", "")
    return Case(label, function, tensors, more, is_dynamic or None, compared)


def _on_constants(case):
    """The optimizer then computes the result."""
    return case._replace(
        function=lambda: case.function(*(x.clone() for x in case.inputs)), inputs=(), more_inputs={}
    )


def _spread(items, count, seed):
    return items if len(items) <= count else random.Random(seed).sample(items, count)


def cases_of(info):
    """The static cases of each type, and the dynamic ones."""
    static, dynamic = [], []
    supported = [dtype for dtype in COUNTS if dtype in info.supported_dtypes("cpu")]
    for dtype in supported:
        torch.manual_seed(0)
        samples, label = list(info.sample_inputs("cpu", dtype)), str(dtype).removeprefix("torch.")
        count = COUNTS[torch.float32 if dtype is supported[0] else dtype]
        static += [_case(info, each, label, False) for each in _spread(samples, count, label)]
        if dtype in FOLDED:
            chosen = (
                _case(info, each, f"constant {label}", False) for each in _spread(samples, 1, 0)
            )
            static += [case and _on_constants(case) for case in chosen]
        if dtype is supported[0]:
            cases = [_case(info, each, "dynamic", True) for each in _spread(samples, 12, "")]
            cases = [c for c in cases if c and any(size > 1 for x in c.inputs for size in x.shape)]
            dynamic = cases[:DYNAMIC_COUNT]
    return [case for case in static if case], dynamic


def _explained(name, label, outcome):
    fault = f"{name} {label} {outcome.detail}"
    is_in_value = outcome.verdict is Verdict.WRONG and " in result " in fault
    is_beyond = is_in_value and re.search(BEYOND_THE_REFERENCE, fault)
    if is_beyond or re.search(WRONG_IN_THE_REFERENCE, fault):
        return outcome._replace(verdict=Verdict.UNDECIDED)
    if (is_in_value or (name == "unique" and outcome.verdict is Verdict.WRONG)) and any(
        re.search(pattern, fault) for pattern in LEFT_OPEN
    ):
        return outcome._replace(verdict=Verdict.OPEN)
    return outcome


def outcomes_of(info, *, may_crash=False):
    """Each case's label and outcome. An operator without a lowering gets none."""
    with warnings.catch_warnings(action="ignore"):
        static, dynamic = cases_of(info)
    outcomes = judge(static, may_crash=may_crash) if static else []
    if all(outcome.verdict is Verdict.UNSUPPORTED for outcome in outcomes):
        return []
    outcomes += judge(dynamic, may_crash=may_crash) if dynamic else []
    labels = [case.label for case in static + dynamic]
    return [(x, _explained(name_of(info), x, y)) for x, y in zip(labels, outcomes, strict=True)]


def operators():
    return {name_of(x): x for x in samples_of("operators") if not SKIPPED.search(name_of(x))}


def _serve(pipe, infos):
    torch.set_num_threads(1)
    while True:
        name, may_crash = pipe.recv()
        pipe.send(outcomes_of(infos[name], may_crash=may_crash))


def _in_a_child(names, infos):
    """Yields each name with its outcomes. After a crash, each case runs in a process of its own."""
    pipe = None
    for name in names:
        for may_crash in False, True:
            if pipe is None:
                pipe, other_end = multiprocessing.Pipe()
                start = multiprocessing.get_context("fork").Process
                start(target=_serve, args=(other_end, infos), daemon=True).start()
                other_end.close()
            pipe.send((name, may_crash))
            try:
                yield name, pipe.recv()
                break
            except EOFError:
                pipe = None
                if may_crash:
                    raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operators; all by default")
    parser.add_argument("--stock", action="store_true", help="without the onnx_fixes target")
    options, infos = parser.parse_args(), operators()
    lowerkit.patch("onnx", *([] if options.stock else ["onnx_fixes"]))
    tally = collections.Counter()
    for name, outcomes in _in_a_child(options.names or infos, infos):
        for label, (verdict, detail) in outcomes:
            tally[verdict] += 1
            if verdict is not Verdict.RIGHT:
                print(f"{name} | {verdict.name} | {label} | {' '.join(detail.split())}", flush=True)
    for verdict in Verdict:
        print(f"{verdict}: {tally[verdict]}")
    return bool(tally[Verdict.WRONG] or tally[Verdict.INVALID]) and not options.stock


if __name__ == "__main__":
    sys.exit(main())
