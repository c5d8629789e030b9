"""What hooks do at the functions through which users start an export."""

from collections.abc import Callable
from typing import Any

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract.chain import Rank
from lowerkit._hooks.contract.patch import Patch, Stock
from lowerkit._hooks.contract.phases import phase
from lowerkit._hooks.contract.scope import export_lock, export_scope
from lowerkit._verify import exports

# What users call the entry points that have a private name.
_PUBLIC_NAMES = {"_export": "torch.export.export"}


def open_scope_in(
    patch: Patch, owner: Any, name: str, count: Callable[[], None], *, everywhere: bool = False
) -> None:
    """Each call of `owner.name` runs inside the export scope, as a phase of that name."""

    def serve(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with phase(_PUBLIC_NAMES.get(name, name)), export_scope():
            result = stock(*args, **kwargs)
            count()
        return result

    patch.wrap(owner, name, serve, everywhere=everywhere)


def mark_phase(patch: Patch, owner: Any, name: str, label: str, *, direct: bool = False) -> None:
    """Each call of `owner.name` is a phase with this label.

    With `direct`, a warning that names the function's caller does not name a file of ours.
    """

    def serve(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with phase(label):
            patch.count_step()
            return (as_if_direct(stock) if direct else stock)(*args, **kwargs)

    patch.wrap(owner, name, serve, rank=Rank.TIMES)


def watch(
    patch: Patch,
    owner: Any,
    name: str,
    describe: Callable[..., exports.Export | None],
    *,
    everywhere: bool = False,
    also_inside: str | None = None,
) -> None:
    """Shows each call of `owner.name` to the checkers, as `describe(function, ...)` records it.

    The function that `describe` gets has every target's hooks in it. With None, it is just called.
    A step of another export is not shown, unless that one has the format `also_inside`.
    """

    def serve(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        stock = as_if_direct(stock)
        is_shown = exports.running_format() in (None, also_inside)
        export = describe(stock, *args, **kwargs) if is_shown else None
        if export is None:
            return stock(*args, **kwargs)
        patch.count_call()
        with export_lock():  # or a checker's forked child would get half of another export
            return exports.run_checked(export)

    patch.wrap(owner, name, serve, rank=Rank.WATCHES, everywhere=everywhere)
