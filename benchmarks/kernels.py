"""The tensor engine beside a plain copy, NumPy, torch and ml_dtypes."""

import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import lowerkit
from benchmarks import harness

Case = tuple[tuple[int, ...], tuple[int, ...]]

GRID: list[Case] = [
    ((512, 512, 3, 3), (0, 2, 3, 1)),
    ((960, 1, 5, 5), (1, 2, 3, 0)),
    ((8, 64, 112, 112), (0, 2, 3, 1)),
    ((32, 3, 224, 224), (0, 2, 3, 1)),
    ((4096, 4096), (1, 0)),
    ((768, 3072), (1, 0)),
    ((256, 128, 3, 3, 3), (0, 2, 3, 4, 1)),
]
# Their long strides are odd.
ODD: list[Case] = [
    ((1001, 1999), (1, 0)),
    ((3001, 3999), (1, 0)),
    ((8, 96, 55, 55), (0, 2, 3, 1)),
]
MORE: list[Case] = [
    ((64, 3, 7, 7), (0, 2, 3, 1)),
    ((2048, 3, 3, 3), (0, 2, 3, 1)),
    ((256, 64, 7, 7), (0, 2, 3, 1)),
    ((512, 16, 3, 3), (0, 2, 3, 1)),
    ((512, 3, 3, 512), (0, 3, 1, 2)),
    ((256, 256, 3, 3), (2, 3, 1, 0)),
    ((256, 256, 3, 3), (1, 2, 3, 0)),
    ((32, 224, 224, 3), (0, 3, 1, 2)),
    ((8, 56, 56, 96), (0, 3, 1, 2)),
    ((8, 512, 12, 64), (0, 2, 1, 3)),
]
TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
NARROW = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
CHART = Path("build/kernels.png")

Ratios = dict[str, float]


def against_copy(
    plain: np.ndarray, rivals: dict[str, Callable[[], object]], rounds: int = 21
) -> Ratios:
    """Each rival's time as a multiple of copying `plain` into a new array."""
    repeats = 1 if plain.nbytes > 16 << 20 else max(2, min(200, (16 << 20) // plain.nbytes))
    seconds = harness.time_in_turns({"copy": plain.copy, **rivals}, rounds, repeats)
    return {name: seconds[name] / seconds["copy"] for name in rivals}


def permute(case: Case, dtype: torch.dtype) -> Ratios:
    shape, order = case
    tensor = (torch.randn(shape) * 40).to(dtype)
    array = lowerkit.to_numpy(tensor)
    rivals = {
        "lowerkit": lambda: lowerkit.to_numpy(tensor, order),
        "NumPy": lambda: np.ascontiguousarray(array.transpose(order)),
        "torch": lambda: tensor.permute(order).contiguous(),
    }
    assert rivals["lowerkit"]().tobytes() == rivals["NumPy"]().tobytes()
    return against_copy(array, rivals)


def cell(ratios: Ratios) -> str:
    ours, *others = ratios.values()
    return f"**{ours:.2f}** / " + " / ".join(f"{ratio:.1f}" for ratio in others)


def mean(measured: list[Ratios]) -> Ratios:
    return {name: statistics.geometric_mean(m[name] for m in measured) for name in measured[0]}


def label(case: Case) -> str:
    return f"{'x'.join(map(str, case[0]))}, {case[1]}"


def permute_table(title: str, cases: list[Case]) -> dict[str, list[Ratios]]:
    measured = {label(case): [permute(case, dtype) for dtype in TYPES.values()] for case in cases}
    means = [mean(list(column)) for column in zip(*measured.values(), strict=True)]
    rows = [[name, *map(cell, row)] for name, row in [*measured.items(), ("Geometric mean", means)]]
    harness.print_table(f"{title}: lowerkit / NumPy / torch", ["Shape, order", *TYPES], rows)
    print(f"\nOver all three types: {cell(mean(means))}")
    return measured


def second_thread(case: Case, dtype: torch.dtype) -> Ratios:
    tensor = (torch.randn(case[0]) * 40).to(dtype)

    def run(threads: int) -> None:
        lowerkit.set_num_threads(threads)
        lowerkit.to_numpy(tensor, case[1])

    rivals = {str(threads): functools.partial(run, threads) for threads in (1, 2)}
    try:
        return against_copy(lowerkit.to_numpy(tensor), rivals, rounds=61)
    finally:
        lowerkit.set_num_threads(None)


def threads_table() -> None:
    """Both counts take turns, and no rival's threads spin beside them."""
    measured = {label(c): [second_thread(c, dtype) for dtype in TYPES.values()] for c in GRID + ODD}
    measured["Geometric mean"] = [mean(list(c)) for c in zip(*measured.values(), strict=True)]
    rows = (
        [name, *(f"{ratios['1']:.2f} / **{ratios['2']:.2f}**" for ratios in row)]
        for name, row in measured.items()
    )
    harness.print_table("Permutes: one thread / two", ["Shape, order", *TYPES], rows)


def cast(source: torch.Tensor, name: str, plain: np.ndarray) -> Ratios:
    array, dtype = lowerkit.to_numpy(source), np.dtype(getattr(ml_dtypes, name, name))
    rivals = {
        "lowerkit": lambda: lowerkit.to_numpy(source, dtype=dtype),
        "ml_dtypes": lambda: array.astype(dtype),
        "torch": lambda: source.to(getattr(torch, name)),
    }
    return against_copy(plain, rivals)


def cast_rows(count: int) -> Iterator[list[str]]:
    wide = torch.randn(count)
    for name in NARROW:
        narrow = wide.to(getattr(torch, name))
        yield [
            name,
            cell(cast(wide, name, wide.numpy())),
            cell(cast(narrow, "float32", wide.numpy())),
        ]


def tiny_row(shape: tuple[int, ...], order: tuple[int, ...]) -> list[str]:
    weight = torch.nn.Parameter(torch.randn(shape))
    rivals = {
        "lowerkit": lambda: lowerkit.to_numpy(weight, order),
        "NumPy": lambda: np.ascontiguousarray(weight.detach().numpy().transpose(order)),
    }
    seconds = harness.time_in_turns(rivals, rounds=51, repeats=500)
    return [label((shape, order)), *(f"{value * 1e6:.2f}" for value in seconds.values())]


def draw(measured: dict[str, list[Ratios]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    colours = {"lowerkit": "#0b6e4f", "NumPy": "#9db4c0", "torch": "#e0a458"}
    longest = max(max(ratios.values()) for row in measured.values() for ratios in row)
    for column, axes in enumerate(figure.subplots(1, len(TYPES), sharex=True, sharey=True)):
        for index, (name, colour) in enumerate(colours.items()):
            ratios = [row[column][name] for row in measured.values()]
            axes.barh(
                np.arange(len(ratios)) + 0.27 * (index - 1), ratios, 0.27, color=colour, label=name
            )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=list(TYPES)[column], xscale="log", xlim=(0.5, 1.1 * longest))
        ticks = [tick for tick in (1, 3, 10, 30, 100) if tick < longest]
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_yticks(range(len(measured)), list(measured))
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    figure.supxlabel("Time as a multiple of a plain copy, on one thread (shorter is better)")
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=90)
    print(f"\nThe chart is in {CHART}")


def main() -> None:
    torch.manual_seed(0)
    usual = torch.get_num_threads()
    for threads, words in ((1, "one thread"), (2, "two threads")):
        torch.set_num_threads(threads)
        measured = permute_table(f"Permutes, {words}", GRID)
        if threads == 1:
            draw(measured)
            permute_table(f"Odd strides, {words}", ODD)
            permute_table(f"Other shapes, {words}", MORE)
            threads_table()
        for bits in (24, 20)[: 3 - threads]:
            title = f"Casts of 2^{bits} values, {words}: lowerkit / ml_dtypes or NumPy / torch"
            harness.print_table(title, ["Type", "From float32", "To float32"], cast_rows(1 << bits))
    torch.set_num_threads(usual)
    tiny = [((2, 3), (1, 0)), ((4, 3, 3, 3), (0, 2, 3, 1)), ((16,), (0,))]
    rows = (tiny_row(*case) for case in tiny)
    harness.print_table(
        "Tiny tensors, microseconds a call", ["Shape, order", "lowerkit", "NumPy"], rows
    )
