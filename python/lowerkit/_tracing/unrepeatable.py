"""What keeps a call from being remembered.

That includes saying anything to the user, since each repeat must warn and log as it does in stock.
"""

import logging
import warnings
from typing import Any


class UnrepeatableError(Exception):
    """A call cannot be proved to repeat. The text is the reason, as the counts show it."""


class Notices:
    """Counts the warnings that are shown and the log records that are made in a `with` block.

    They all go on to their usual place. One that a filter or a level holds back is not counted,
    since its repeats would be held back too.
    """

    def __init__(self) -> None:
        self.count = 0

    def _show(self, *args: Any, **kwargs: Any) -> None:
        self.count += 1
        self._next_show(*args, **kwargs)

    def _record(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        self.count += 1
        return self._next_record(*args, **kwargs)

    def __enter__(self) -> "Notices":
        self._next_show, self._next_record = warnings.showwarning, logging.getLogRecordFactory()
        warnings.showwarning = self._show
        logging.setLogRecordFactory(self._record)
        return self

    def __exit__(self, *_: object) -> None:
        # Another thread may have put in its own since, which passes on to ours.
        if warnings.showwarning == self._show:
            warnings.showwarning = self._next_show
        if logging.getLogRecordFactory() == self._record:
            logging.setLogRecordFactory(self._next_record)
