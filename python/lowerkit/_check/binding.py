"""Works out which of a call's values goes to which input of the export."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowerkit._check.nesting import SCALARS, Inputs
from lowerkit._check.outcomes import UncheckableError
from lowerkit._check.subjects import Slot

_MOST_BINDINGS = 8


def _form(tensor: Any) -> tuple[str, list[int]]:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)


def _fits(slot: Slot, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return not slot.dtype or (isinstance(value, SCALARS) and not slot.dims)
    forms = [
        _form(value),
        *([_form(torch.view_as_real(value.resolve_conj()))] if value.is_complex() else []),
    ]
    return any(
        dtype == slot.dtype
        and (
            slot.dims is None
            or (
                len(shape) == len(slot.dims)
                and all(isinstance(a, str) or a == b for a, b in zip(slot.dims, shape, strict=True))
            )
        )
        for dtype, shape in forms
    )


def _in_order(slots: Sequence[Slot], names: list[str], values: Any) -> Iterator[tuple[str, ...]]:
    """An exporter keeps the order of the values, but may drop those that are unused or constant."""
    fitting = [[at for at, name in enumerate(names) if _fits(x, values[name])] for x in slots]
    limit = len(names)
    for options in reversed(fitting):  # so that each choice below leaves room for the rest
        options[:] = [at for at in options if at < limit]
        limit = max(options, default=0)
    pending: list[tuple[int, ...]] = [()]
    while pending:
        chosen = pending.pop()
        if len(chosen) == len(slots):
            yield tuple(names[at] for at in chosen)
        else:
            later = [at for at in fitting[len(chosen)] if not chosen or at > chosen[-1]]
            pending += [(*chosen, at) for at in later[:_MOST_BINDINGS]][::-1]


def bindings(slots: Sequence[Slot], inputs: Inputs) -> list[tuple[str, ...]]:
    """The ways to feed the slots, the likeliest first. Each names a value for each slot."""
    values = inputs.values
    named = tuple(slot.name for slot in slots)
    has_names = all(slot.name in values and _fits(slot, values[slot.name]) for slot in slots)
    if has_names and inputs.has_keywords:
        return [named]
    orders = inputs.given_order, inputs.signature_order
    ways = [itertools.islice(_in_order(slots, order, values), _MOST_BINDINGS) for order in orders]
    found = list(dict.fromkeys(itertools.chain([named] if has_names else [], *ways)))
    if not found:
        takes = ", ".join(f"{x.name} {x.dtype}{list(x.dims or ())}" for x in slots[:6])
        tensors = [x for x in values.values() if isinstance(x, torch.Tensor)]
        given = ", ".join("{}{}".format(*_form(tensor)) for tensor in tensors[:6])
        raise UncheckableError(
            f"the inputs do not fit the export: its {len(slots)} begin with {takes}, "
            f"and the {len(tensors)} given tensors with {given or 'nothing'}"
        )
    return found[:_MOST_BINDINGS]
