"""Reads the call stack that the tracer records for each node.

Stock resolves the file, line and source text of about a hundred frames for each node, keeps a
handful, and formats those. Nearly always they are the same as for some earlier node.
"""

import traceback
from collections.abc import Callable
from types import CodeType, FrameType

Filter = Callable[[traceback.StackSummary], traceback.StackSummary]


class Summary(traceback.StackSummary):
    """Frames that the tracer's filter has kept already."""

    text: list[str]

    def format(self, **options: object) -> list[str]:
        return self.text


class Stacks:
    """The stacks of one kind of tracer, whose filter judges each function by itself."""

    def __init__(self) -> None:
        # By the id of a function's code, which the list keeps from being used again.
        self._is_kept: dict[int, bool] = {}
        self._codes: list[CodeType] = []
        self._summaries: dict[tuple[int, ...], Summary] = {}

    def summary(self, innermost: FrameType | None, keep: Filter) -> Summary:
        frames: list[FrameType] = []
        places: list[int] = []
        frame, is_kept = innermost, self._is_kept
        while frame is not None:
            code = id(frame.f_code)
            if code not in is_kept:
                self._codes.append(frame.f_code)
                is_kept[code] = bool(keep(traceback.StackSummary([_resolve(frame)])))
            if is_kept[code]:
                frames.append(frame)
                places += code, frame.f_lasti
            frame = frame.f_back
        summary = self._summaries.get(key := tuple(places))
        if summary is None:
            summary = self._summaries[key] = Summary(map(_resolve, reversed(frames)))
            summary.text = traceback.StackSummary.format(summary)
        return summary


def _resolve(frame: FrameType) -> traceback.FrameSummary:
    code = frame.f_code
    return traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False)
