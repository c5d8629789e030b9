"""The two things that hooks do at the functions through which users start an export."""

from collections.abc import Callable
from typing import Any

from lowerkit._hooks.contract.chain import Rank
from lowerkit._hooks.contract.patch import Patch, Stock
from lowerkit._hooks.contract.scope import export_lock, export_scope
from lowerkit._verify import exports


def open_scope_in(
    patch: Patch, owner: Any, name: str, count: Callable[[], None], *, everywhere: bool = False
) -> None:
    """Each call of `owner.name` runs inside the export scope."""

    def serve(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with export_scope():
            result = stock(*args, **kwargs)
        count()
        return result

    patch.wrap(owner, name, serve, everywhere=everywhere)


def watch(
    patch: Patch, owner: Any, name: str, describe: Callable[..., exports.Export | None]
) -> None:
    """Shows each call of `owner.name` to the checkers, as `describe(function, ...)` records it.

    The function that `describe` gets has every target's hooks in it. With None, it is just called.
    """

    def serve(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        export = None if exports.is_inside() else describe(stock, *args, **kwargs)
        if export is None:
            return stock(*args, **kwargs)
        patch.count_call()
        with export_lock():  # or a checker's forked child would get half of another export
            return exports.run_checked(export)

    patch.wrap(owner, name, serve, rank=Rank.WATCHES)
