"""Looks up torch's composite operators once, not for each namespace.

To collect the operators that it may decompose, torch looks up a thousand of them again for each
operator namespace.
"""

import contextvars
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_mentions, setting

_LOOK_UP = "_materialize_cpp_cia_ops"

# Inside a collection, a list that gets an item when the look-up has run.
_look_ups: contextvars.ContextVar[list[None] | None] = contextvars.ContextVar(
    "look_ups", default=None
)


def install(host: ModuleType, patch: Patch) -> None:
    require_mentions(host._collect_all_valid_cia_ops_for_namespace, [_LOOK_UP])

    def collect(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        patch.count_step()
        with setting(_look_ups, []):
            return stock(*args, **kwargs)

    def look_up(stock: Stock) -> None:
        done = _look_ups.get()
        if not done:
            stock()
        if done is not None:
            done.append(None)

    patch.wrap(host, "_collect_all_valid_cia_ops", collect, everywhere=True)
    patch.wrap(host, _LOOK_UP, look_up)
