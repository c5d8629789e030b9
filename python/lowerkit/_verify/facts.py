"""Trees of facts, which can be written as JSON and compared in another process."""

from collections.abc import Iterator
from typing import TypeAlias

from lowerkit._wording import listed

# A fact in words, or more facts by name. Their order counts.
Facts: TypeAlias = "str | dict[str, Facts]"

_SHOWN = 60  # characters of a long fact, on each side of its first difference
_NAMED = 5  # of the entries that only one side has


def _excerpts(ours: str, stock: str) -> str:
    pairs = enumerate(zip(ours, stock, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), min(len(ours), len(stock)))
    start, end = max(0, at - _SHOWN), at + _SHOWN
    left, right = (
        "..." * (start > 0) + text[start:end].replace("\n", "\\n") + "..." * (end < len(text))
        for text in (ours, stock)
    )
    return f"{left or 'nothing'}, and stock has {right or 'nothing'}"


def _in_brief(facts: Facts) -> str:
    return facts if isinstance(facts, str) else _in_brief(next(iter(facts.values()), ""))


def compare(ours: Facts, stock: Facts, place: str = "") -> Iterator[str]:
    """Yields a line for each difference, which begins with the names that lead to it."""
    if isinstance(ours, str) or isinstance(stock, str):
        if ours != stock:
            yield f"{place}: {_excerpts(_in_brief(ours), _in_brief(stock))}"
        return
    here = place and f"{place}: "
    if extra := [name for name in ours if name not in stock]:
        yield f"{here}stock lacks {listed(extra, _NAMED)}"
    if missing := [name for name in stock if name not in ours]:
        yield f"{here}only stock has {listed(missing, _NAMED)}"
    shared = [name for name in ours if name in stock]
    if shared != (stocks_order := [name for name in stock if name in ours]):
        yield f"{here}the order is {_excerpts(', '.join(shared), ', '.join(stocks_order))}"
    for name in shared:
        yield from compare(ours[name], stock[name], f"{place} > {name}" if place else name)
