import concurrent.futures
import os

import numpy as np
import pytest
import torch

import lowerkit
from support import output_of

SOURCE = np.random.default_rng(0).random((3, 700, 1001), np.float32)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 1000, 1 << 70])
def test_any_count_gives_the_same_result(count):
    lowerkit.set_num_threads(count)
    for order in [(0, 2, 1), (1, 2, 0), (2, 1, 0), (1, 0, 2)]:
        for dtype in ("f4", "f2"):
            result = lowerkit.to_numpy(SOURCE, order, dtype=dtype)
            assert np.array_equal(result, SOURCE.transpose(order).astype(dtype))


def test_the_default_count():
    assert lowerkit.get_num_threads() == torch.get_num_threads() == 1
    without_torch = output_of("import lowerkit; print(lowerkit.get_num_threads())")
    assert int(without_torch) == len(os.sched_getaffinity(0))


def test_a_bad_count():
    with pytest.raises(ValueError, match="1 or more, not 0"):
        lowerkit.set_num_threads(0)
    with pytest.raises(TypeError):
        lowerkit.set_num_threads(1.5)


def test_from_several_python_threads():
    lowerkit.set_num_threads(3)
    expected = SOURCE.T.copy()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: lowerkit.to_numpy(SOURCE, (2, 1, 0)), range(16))
        assert all(np.array_equal(result, expected) for result in results)


def test_after_fork():
    code = """
        import os, numpy as np, lowerkit
        lowerkit.set_num_threads(4)
        source = np.arange(2 << 20).reshape(1024, -1)
        right = lambda: np.array_equal(lowerkit.to_numpy(source, (1, 0)), source.T)
        assert right()
        if os.fork() == 0:
            os._exit(0 if right() else 1)
        print(os.wait()[1], right())
    """
    assert output_of(code) == "0 True"


def test_work_is_shared_and_the_gil_is_released():
    code = """
        import os, sys, threading, numpy as np, lowerkit
        sys.setswitchinterval(1000)  # the watcher runs only when the copy gives up the GIL
        source, counts, done = np.ones((4000, 4000), "f4"), set(), threading.Event()
        def watch():
            while not done.wait(0.0005):
                counts.add(len(os.listdir("/proc/self/task")))
        lowerkit.to_numpy(source)
        lowerkit.set_num_threads(3)
        threading.Thread(target=watch).start()
        idle = len(os.listdir("/proc/self/task"))
        for _ in range(200):
            lowerkit.to_numpy(source, (1, 0))
            if max(counts, default=0) > idle:
                break
        done.set()
        print(max(counts) > idle)
    """
    assert output_of(code) == "True"
