"""Round after round, no job leaks memory, references, files or threads.

`make test-rounds` runs 1,000 rounds.
"""

import contextlib
import ctypes
import functools
import gc
import os
import sys

import pytest
from torch._subclasses.fake_tensor import FakeTensorMode

import lowerkit
from hardening.jobs import JOBS
from lowerkit.higher_order_ops._eager import loop
from lowerkit.onnx._opset13 import interpreter
from support import served_by
from support.hosts import TARGETS

ROUNDS = int(os.environ.get("LOWERKIT_TEST_ROUNDS", "60"))
# What malloc's own caches hold counts as in use, and varies.
MALLOC_CACHES = 4096
SHARED = [
    None,
    True,
    False,
    NotImplemented,
    ...,
    (),
]
SHARED += [*interpreter.HOST_PARTS.values(), *loop.HOST_PARTS.values()]
# From Python 3.12 some objects are immortal, and their counts mean nothing.
SHARED = [each for each in SHARED if sys.getrefcount(each) < 1 << 31]


class MallocTotals(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


LIBC = ctypes.CDLL(None)
LIBC.mallinfo2.restype = MallocTotals


def malloc_bytes():
    mapped, in_heaps = 4, 7
    counts = LIBC.mallinfo2().counts
    return counts[mapped] + counts[in_heaps]


GAUGES = {
    "blocks": sys.getallocatedblocks,
    "objects": lambda: len(gc.get_objects()),
    "files": lambda: len(os.listdir("/proc/self/fd")),
    "threads": lambda: len(os.listdir("/proc/self/task")),
    "bytes": malloc_bytes,
} | {f"references to {each!r:.40}": functools.partial(sys.getrefcount, each) for each in SHARED}


def clear_caches():
    # This one keeps up to 4,096 attribute names alive, and torch makes new ones all the time.
    sys._clear_type_cache()
    # These two have no bound, and keep each delegate that ExecuTorch has made, with its weights.
    FakeTensorMode.cache_clear()
    if backends := sys.modules.get("executorch.exir.backend.utils"):
        backends.is_same_node.cache_clear()


def read_gauges(into):
    clear_caches()
    gc.collect()
    for index, gauge in enumerate(GAUGES.values()):
        into[index] = gauge()


def growth(run, rounds):
    """References that are lost count as well as those that are gained."""
    before, after = ((ctypes.c_ssize_t * len(GAUGES))() for _ in range(2))
    read_gauges(before)
    for _ in range(rounds):
        run()
    read_gauges(after)
    return {
        name: abs(new - old) if name.startswith("references") else new - old
        for name, old, new in zip(GAUGES, before, after, strict=True)
    }


def assert_no_leak(run, rounds=ROUNDS):
    """A leak is at least one thing, or 16 bytes, in every round. A table that grows is rare, so
    one of a few tries shows none."""
    bounds = {"bytes": MALLOC_CACHES + 8 * rounds}
    run()
    for _ in range(3):
        grown = growth(run, rounds)
        leaks = {name: n for name, n in grown.items() if n >= bounds.get(name, rounds / 2)}
        if not leaks:
            return
    pytest.fail(f"{rounds} rounds leak {leaks}")


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if not job.is_slow])
def test_a_job(name, tmp_path):
    job = JOBS[name]
    lowerkit.set_num_threads(2)
    with served_by(job.hook) if job.hook else contextlib.nullcontext():
        assert_no_leak(job.make(tmp_path))


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.is_slow])
@pytest.mark.sweep
def test_a_compiler_keeps_no_more_than_it_does_without_us(name, tmp_path):
    """torch keeps some objects of each program that it has traced. Stock is slow, so it has fewer
    rounds, and the growth in each round is compared."""
    run, few = JOBS[name].make(tmp_path), max(ROUNDS // 20, 10)
    growth(run, 3)
    stock = growth(run, few)
    with served_by(JOBS[name].hook):
        growth(run, 3)
        ours = growth(run, ROUNDS)
    for gauge in GAUGES:
        noise = 2000 if gauge == "bytes" else 0.5
        assert ours[gauge] / ROUNDS <= max(stock[gauge], 0) / few * 1.1 + noise, (
            gauge,
            ours,
            stock,
        )


def test_patching_and_unpatching():
    def run():
        lowerkit.patch()
        with lowerkit.patched():
            assert {lowerkit.status()[target].state for target in TARGETS} == {"active"}
        lowerkit.unpatch()

    # Each round searches every loaded module.
    assert_no_leak(run, max(ROUNDS // 50, 6))


@pytest.mark.parametrize("leak", [object, lambda: LIBC.malloc(1) and None])
def test_the_smallest_leak_is_seen(leak):
    kept = [None] * 4000
    places = iter(range(4000))
    with pytest.raises(pytest.fail.Exception, match="rounds leak"):
        assert_no_leak(lambda: kept.__setitem__(next(places), leak()), 1000)
