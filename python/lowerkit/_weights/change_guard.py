"""Notices a weight that changes between the time it is handed over and the time it is written.

torch's version counter misses a write through `.data`, NumPy or the storage, and an inference
tensor has no counter. So this compares checksums of the memory itself.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lowerkit import _C
from lowerkit._weights import stream

# NumPy gathers a strided array in runs of this many items.
_RUN = 1 << 14
_FLAGS: Any = ["external_loop", "buffered", "grow_inner", "zerosize_ok"]
_ARRAY_FLAGS: Any = ["readonly", "contig"]


def _checksum(segments: Iterable[stream.Segment]) -> int:
    total = 0
    for segment in segments:
        array = segment.array if isinstance(segment, stream.Packed) else segment
        if isinstance(array, np.ndarray):
            # In the order of memory, so that a permuted view is read without a copy.
            runs: Any = np.nditer(array, _FLAGS, _ARRAY_FLAGS, buffersize=_RUN)
            for run in runs:
                total = _C.checksum(run, total)
    return total


def guarded(payload: stream.Payload, message: str) -> stream.Payload:
    """The same payload, which raises RuntimeError(message) if its arrays have changed since now."""
    segments = list(payload.fetch())
    before = _checksum(segments)

    def fetch() -> Sequence[stream.Segment]:
        if _checksum(segments) != before:
            raise RuntimeError(message)
        return segments

    return payload._replace(fetch=fetch)
