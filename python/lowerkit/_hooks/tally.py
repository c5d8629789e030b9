"""The counts of a hook or a target."""

import collections

from lowerkit._hooks import Hook


class Tally:
    """Counts the calls served, those left to stock by reason, and the fixes by name.

    There is no lock: some hooks count every node, and CPython does not switch threads inside `+=`
    on an integer attribute.
    """

    __slots__ = ("calls", "fallbacks", "fixes")

    def __init__(self) -> None:
        self.calls = 0
        self.fallbacks: collections.defaultdict[str, int] = collections.defaultdict(int)
        self.fixes: collections.defaultdict[str, int] = collections.defaultdict(int)


# Of each hook and each target, since the process began.
tallies: collections.defaultdict[Hook | str, Tally] = collections.defaultdict(Tally)
