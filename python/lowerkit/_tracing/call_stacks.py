"""Reads the call stack that the tracer records for each node.

Stock resolves the file, line and source text of about a hundred frames for each node, though
nearly all are the same as for the node before.
"""

import traceback
from types import CodeType, FrameType


class KnownFrames(dict[tuple[int, int], tuple[traceback.FrameSummary, CodeType]]):
    """By a code's id and instruction. The code is kept, so that its id is not used again."""


class CallStack:
    """Stands for torch's CapturedTraceback, of which the tracer wants only the summary."""

    def __init__(self, innermost: FrameType | None, known: KnownFrames) -> None:
        self._frames = traceback.StackSummary()
        frame = innermost
        while frame is not None:
            code = frame.f_code
            place = id(code), frame.f_lasti
            if place not in known:
                summary = traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name)
                known[place] = summary, code
            self._frames.append(known[place][0])
            frame = frame.f_back
        self._frames.reverse()

    def summary(self) -> traceback.StackSummary:
        return self._frames
