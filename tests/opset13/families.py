"""The space of cases for each operator. A test draws a seeded sample from it."""

import itertools
import math
import random

import torch

from opset13.oracle import Case, Input, function_of

FLOATS = (torch.float32, torch.float64, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
EXTREMES = (1.0, -2.0, 0.0, 3.0, 0.5, -200.0, math.inf, -math.inf, math.nan)
LEVELS = (*(step * 0.371 for step in range(-300, 300, 7)), 0.25, 0.75)


class Draw(random.Random):
    def pick(self, *choices):
        return self.choice(choices)

    def dtype(self, choices=DTYPES):
        return self.pick(choices[0], self.choice(choices))

    def shape(self, least_rank=0, most_rank=3):
        rank = self.randint(least_rank, most_rank)
        sizes = [self.pick(0, 1, 2, 2, 3, 3, 4, 4, 5, 6, 6) for _ in range(rank)]
        share = self.pick(0, 0.5)
        return tuple(
            f"{size}{name}" if self.random() < share else size
            for size, name in zip(sizes, "abcn", strict=False)
        )

    def input(self, least_rank=0, most_rank=3, dtypes=DTYPES):
        dtype = self.dtype(dtypes)
        values = self.pick((), EXTREMES) if dtype.is_floating_point else ()
        return Input(self.shape(least_rank, most_rank), dtype, values)

    def dim(self, x):
        rank = max(len(x.shape), 1)
        return self.randrange(-rank, rank)

    def dims(self, x):
        rank = max(len(x.shape), 1)
        chosen = self.sample(range(rank), self.randint(0, rank))
        return [dim - self.pick(0, rank) for dim in chosen]


def length(x, dim):
    return int(str(x.shape[dim]).rstrip("abcn"))


def int_list(items):
    return str(items) if items else "torch.jit.annotate(list[int], [])"


def unpacked(draw, code, *inputs):
    """A scripted module either returns a list, or takes it apart."""
    case = Case(code, inputs)
    count = len(function_of(code, len(inputs))(*case.arguments(case.traced_sizes)))
    names = "".join(f"p{at}, " for at in range(count))
    return draw.pick(code, f"{names}= {code}; {names}" if count else code), *inputs


def softmax(draw):
    dtype = draw.pick(None, draw.choice(FLOATS), torch.bfloat16)
    x = draw.input(dtypes=DTYPES if dtype else FLOATS)
    x = Input(x.shape, x.dtype, x.values and (0.1, 1.0, -200.0, 3.3, -math.inf))
    code = f"x.{draw.pick('softmax', 'log_softmax')}({draw.dim(x)}, dtype={dtype})"
    return code + (".float()" if dtype == torch.bfloat16 else ""), x


def frobenius_norm(draw):
    x = draw.input(dtypes=FLOATS)
    dims, keepdim = int_list(draw.dims(x)), draw.pick(True, False)
    return draw.pick(
        f"torch.frobenius_norm(x, {dims}, {keepdim})",
        f"torch.linalg.vector_norm(x, 2, {draw.pick(None, dims)}, {keepdim})",
    ), x


def total(draw):
    dtype = draw.pick(None, draw.choice(DTYPES))
    x = draw.input()
    if dtype and not dtype.is_floating_point and x.dtype.is_floating_point:
        x = Input(x.shape, x.dtype, (0, 0.5, 1.75, 3, 100))
    dims = draw.pick("", f"{draw.pick(None, int_list(draw.dims(x)))}, {draw.pick(True, False)}, ")
    return f"x.sum({dims}dtype={dtype})", x


def split(draw):
    x = draw.input(1)
    dim = draw.dim(x)
    cut = draw.randint(0, length(x, dim))
    sizes = draw.pick(
        [cut, length(x, dim) - cut], [length(x, dim)], f"[{cut}, x.size({dim}) - {cut}]"
    )
    call = draw.pick(
        f"split(x, {draw.randint(0, 4)}",
        f"split(x, {sizes}",
        f"split_with_sizes(x, {sizes}",
        f"unsafe_split(x, {draw.randint(1, 4)}",
        f"unsafe_split(x, x.size({draw.dim(x)})",
        f"unsafe_split_with_sizes(x, {sizes}",
    )
    return unpacked(draw, f"torch.{call}, {dim})", x)


def tensor_split(draw):
    x = draw.input(1)
    dim = draw.dim(x)
    indices = [draw.randint(-7, 7) for _ in range(draw.randint(0, 3))]
    by = draw.pick(
        draw.randint(1, 4),
        int_list(indices),
        int_list(sorted(map(abs, indices))),
        f"[1, x.size({dim}) - 1]",
        f"x.size({draw.dim(x)})",
        "y",
    )
    y = Input(draw.pick((), (2,), ("2n",), (0,)), torch.int64, (1, 2, 3, 5))
    return unpacked(draw, f"torch.tensor_split(x, {by}, {dim})", *((x, y) if by == "y" else (x,)))


def unbind(draw):
    x = draw.input(1)
    return unpacked(draw, f"x.unbind({draw.dim(x)})", x)


def unsafe_chunk(draw):
    x = draw.input(1)
    return unpacked(draw, f"torch.unsafe_chunk(x, {draw.randint(1, 5)}, {draw.dim(x)})", x)


def nonzero(draw):
    code = draw.pick("torch.where(x)", "torch.where(x)", "x.nonzero(as_tuple=True)")
    return unpacked(draw, code, draw.input())


def where(draw):
    shape = draw.shape()
    x = Input(shape, draw.pick(torch.bool, torch.bool, torch.uint8), (0, 1))
    dtype = draw.dtype()
    y, z = (
        Input(shape[draw.randint(0, len(shape)) :], draw.pick(dtype, draw.dtype())) for _ in "yz"
    )
    left, right = (draw.pick(name, name, name, 2, 0.1, "float('-inf')") for name in "yz")
    return f"torch.where(x, {left}, {right})", x, y, z


def fake_quantize(draw):
    low, high = draw.pick(
        (0, 255),
        (-128, 127),
        (0, 127),
        (-127, 127),
        (0, 15),
        (-8, 7),
        (3, 200),
        (0, 1),
        (-100, 200),
        (0, 65535),
        (-32768, 32767),
    )
    zero = draw.randint(low, min(high, low + 140))
    x = draw.input(dtypes=FLOATS)
    x = Input(x.shape, x.dtype, LEVELS)
    call = "torch.fake_quantize_per_tensor_affine"
    if draw.pick(True, False) and x.shape:
        axis = draw.randrange(len(x.shape))
        y = Input((x.shape[axis],), torch.float32, (0.5, 0.25, 2))
        z = Input(y.shape, torch.int32, (zero, low, high))
        if draw.random() < 0.3:
            z = Input(
                y.shape, draw.pick(torch.float32, torch.float16), (zero, low + 0.6, low + 0.5)
            )
        return f"torch.fake_quantize_per_channel_affine(x, y, z, {axis}, {low}, {high})", x, y, z
    # Only here: torch's per-channel kernel overflows an integer on these.
    x = Input(x.shape, x.dtype, LEVELS + EXTREMES * 5)
    if draw.pick(True, False):
        shape = draw.pick((), (1,))
        y, z = Input(shape, torch.float32, (0.5, 2)), Input(shape, torch.int32, (zero,))
        return f"{call}(x, y, z, {low}, {high})", x, y, z
    return f"{call}(x, {draw.pick(0.5, 0.1)}, {zero}, {low}, {high})", x


def unflatten(draw):
    x = draw.input(1)
    dim = draw.dim(x)
    size = length(x, dim)
    factor = draw.choice([n for n in range(1, 7) if size % n == 0])
    rest = draw.pick(size // factor, -1, f"x.size({dim}) // {factor}")
    sizes = draw.pick(
        [factor, rest],
        [rest, factor],
        [1, rest, factor],
        [-1],
        [f"x.size({draw.dim(x)})", -1],
        [f"x.size({draw.dim(x)})", f"x.size({draw.dim(x)})"],
    )
    return f"x.unflatten({dim}, [{', '.join(map(str, sizes))}])", x


def tile(draw):
    x = draw.input()
    counts = [str(draw.pick(0, 1, 2, 2, 3)) for _ in range(draw.randint(0, 4))]
    if x.shape and counts and draw.random() < 0.3:
        counts[0] = f"x.size({draw.dim(x)})"
    return f"x.tile({f'[{chr(44).join(counts)}]' if counts else int_list([])})", x


def repeat_interleave(draw):
    x = draw.input()
    dim = draw.pick(None, draw.dim(x), draw.dim(x)) if x.shape else None
    counts = (0, 1, 2, 3)
    index_type = draw.pick(torch.int64, torch.int64, torch.int32)
    if draw.random() < 0.1:
        return "torch.repeat_interleave(x)", Input(draw.shape(1, 1), index_type, counts)
    size = math.prod(length(x, at) for at in range(len(x.shape))) if dim is None else x.shape[dim]
    fixed = int(str(size).rstrip("abcn"))
    y = Input(
        draw.pick((), (1,), (size,), (size,), (fixed,), (f"{fixed}n",), ("1n",)), index_type, counts
    )
    constant = f"torch.tensor({draw.choices(counts, k=fixed or 1)})"
    repeats = draw.pick(draw.choice(counts), 2, "y", "y", "y", constant, "x.size(0)")
    return f"x.repeat_interleave({repeats}, {dim})", *((x, y) if repeats == "y" else (x,))


def diagonal(draw):
    x = draw.input(2, 4)
    rank = len(x.shape)
    first, second = (dim - draw.pick(0, rank) for dim in draw.sample(range(rank), 2))
    return f"x.diagonal({draw.pick(0, 0, 1, -1, 2, -3, 7, -7)}, {first}, {second})", x


def chain(draw):
    """Each step goes by the type that the one before it gave its result."""
    steps = (
        "x.unflatten(-1, [1, -1])",
        "x.unflatten(0, [-1, 2])",
        "x.tile([2, 1, 1, 1])",
        "x.tile([2])",
        "x.repeat_interleave(2, -1)",
        "x.repeat_interleave(torch.tensor([1, 2]), 0)",
        "x.diagonal(0, -1, 0)",
        "x.softmax(-1)",
        "x.sum([0], True)",
        "torch.where(x > 0, x, -x)",
        "torch.cat(x.tensor_split(3, -1), -1)",
    )
    lists = (
        "torch.cat(x.split(4, -1), -1)",
        "torch.cat(torch.unsafe_chunk(x, 2))",
        "torch.stack(x.unbind())",
    )
    halves = ("x.tensor_split(2)", "x.tensor_split([1], -1)", "x.split(3)", "x.unsafe_chunk(2, -1)")
    lines = [
        f"x = {draw.choice(steps + (lists if draw.scripted else ()))}"
        if draw.random() < 0.75
        else f"_, x = {draw.choice(halves)}"
        for _ in range(draw.randint(2, 3))
    ]
    return "; ".join([*lines, "x"]), Input(draw.shape(draw.pick(1, 2)))


FAMILIES = {
    family.__name__: family
    for family in (
        softmax,
        frobenius_norm,
        total,
        split,
        tensor_split,
        unbind,
        unsafe_chunk,
        nonzero,
        where,
        fake_quantize,
        unflatten,
        tile,
        repeat_interleave,
        diagonal,
        chain,
    )
}


def cases(family, seed=0):
    """An endless stream of the family's cases that eager PyTorch accepts."""
    for number in itertools.count():
        draw = Draw(f"{family} {seed} {number}")
        draw.scripted = draw.random() < 0.35
        try:
            code, *inputs = FAMILIES[family](draw)
            scripted = draw.scripted and "as_tuple" not in code
            case = Case(
                code, tuple(inputs), scripted, draw.pick(13, 13, 14, 17, 20), draw.random() < 0.7
            )
            result = function_of(code, len(inputs))(*case.arguments(case.traced_sizes))
        except (RuntimeError, IndexError, ValueError):
            continue
        # The exporter wants a model to have an output.
        if not isinstance(result, tuple) or result:
            yield case
