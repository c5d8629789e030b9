"""One hook's changes to its host, and its counts."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from lowerkit._frames import STAND_IN
from lowerkit._hooks.contract import chain
from lowerkit._hooks.contract.chain import ABSENT, Layer, Rank, Slot
from lowerkit._hooks.tally import Tally

Stock = Callable[..., Any]
# Takes the function that it stands in for, and then that function's arguments.
Serve = Callable[..., Any]


def is_called_from(*codes: CodeType) -> bool:
    """Whether the host's function with the first code made the call that a hook is serving, and
    that with each further code called the one before."""
    frame: FrameType | None = sys._getframe(1)
    for code in codes:
        while frame is not None and (
            frame.f_globals.get("__name__", "").startswith("lowerkit._hooks.")
            or frame.f_code.co_name == STAND_IN
        ):
            frame = frame.f_back
        if frame is None or frame.f_code is not code:
            return False
        frame = frame.f_back
    return True


class Patch:
    """`install` only plans changes in it. They are made together, once it has returned."""

    def __init__(self, tally: Tally, target_tally: Tally) -> None:
        self.tally = tally
        self.is_applied = False
        self._target_tally = target_tally
        self._layers: list[Layer] = []

    def count_step(self) -> None:
        """Counts a call for this hook alone: one step of an export, which may be one node."""
        self.tally.calls += 1

    def count_skipped_step(self, reason: str) -> None:
        """Counts a step that was left to stock, for this hook alone."""
        self.tally.fallbacks[reason] += 1

    def count_call(self) -> None:
        """Counts a call for this hook and for its target, which shows it in its summary."""
        self.tally.calls += 1
        self._target_tally.calls += 1

    def count_fallback(self, reason: str) -> None:
        """Counts a call that was left to stock, for this hook and for its target."""
        self.tally.fallbacks[reason] += 1
        self._target_tally.fallbacks[reason] += 1

    def count_fix(self, name: str) -> None:
        """Counts a place where stock would have been wrong, for this hook and for its target."""
        self.count_call()
        self.tally.fixes[name] += 1
        self._target_tally.fixes[name] += 1

    def put(self, slot: Slot, value: object, *, everywhere: bool = False) -> None:
        """Puts a value in place of stock's, or where stock has none."""
        self._layers.append(Layer(slot, Rank.REPLACES, lambda _: value, everywhere))

    def layer(
        self,
        owner: Any,
        name: str,
        build: Callable[[Stock], Stock],
        *,
        rank: Rank = Rank.WRAPS,
        everywhere: bool = False,
    ) -> None:
        """The function `owner.name` becomes `build(stock)`.

        It saves a call over `wrap`. What it builds can outlive the patch, so that must pass on to
        stock by itself, as it does if it acts only inside the export scope.
        """
        inspect.getattr_static(owner, name)  # a missing one declines the hook now

        def build_function(stock: Stock) -> Stock:
            ours = build(stock)
            # Another hook may have to look through ours, to check the code of stock's.
            is_bare = inspect.isfunction(ours) and not hasattr(ours, "__wrapped__")
            return functools.update_wrapper(ours, stock) if is_bare and ours is not stock else ours

        def build_member(below: Any) -> Any:
            if below is ABSENT:
                below = next(vars(base)[name] for base in owner.__mro__[1:] if name in vars(base))
            if isinstance(below, classmethod | staticmethod):
                return type(below)(build_function(below.__func__))
            return build_function(below)

        self._layers.append(Layer(chain.attribute(owner, name), rank, build_member, everywhere))

    def wrap(
        self,
        owner: Any,
        name: str,
        serve: Serve,
        *,
        rank: Rank = Rank.WRAPS,
        everywhere: bool = False,
    ) -> None:
        """Calls of `owner.name(...)` become `serve(stock, ...)`.

        With `everywhere`, so do calls from each module that has imported the function by name.
        """
        self.layer(owner, name, lambda s: self.wrapper(s, serve), rank=rank, everywhere=everywhere)

    def replace(self, owner: Any, name: str, ours: Stock, *, everywhere: bool = False) -> None:
        """Calls of `owner.name(...)` become `ours(...)`. Check stock's fingerprint first."""

        def serve(_: Stock, /, *args: Any, **kwargs: Any) -> Any:
            return ours(*args, **kwargs)

        self.wrap(owner, name, serve, rank=Rank.REPLACES, everywhere=everywhere)

    def wrapper(self, stock: Stock, serve: Serve) -> Stock:
        """A function that looks like stock's, and is stock's again once the patch is undone."""

        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return serve(stock, *args, **kwargs) if self.is_applied else stock(*args, **kwargs)

        return wrapper

    def apply(self) -> None:
        """Makes every change, or raises and makes none."""
        chain.add(self._layers)
        self.is_applied = True

    def undo(self) -> None:
        self.is_applied = False
        chain.remove(self._layers)
