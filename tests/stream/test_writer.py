import io
import os
import signal
import threading
import time

import numpy as np
import pytest

import lowerkit
from lowerkit._weights import stream

BUFFER = 4 << 20
RNG = np.random.default_rng(3)
MATRIX = RNG.integers(1 << 32, size=(1500, 2001), dtype=np.uint32)
NIBBLES = RNG.integers(16, size=(3001, 3000), dtype=np.uint8)


@pytest.fixture
def mixed(tmp_path):
    """Segments of every kind, larger and smaller than the buffer, and the bytes that they make."""
    stored = RNG.bytes(BUFFER + 1000)
    (tmp_path / "source").write_bytes(stored)
    arrays = [
        MATRIX.T,
        MATRIX,
        MATRIX[:3, :5].T,
        MATRIX[:0],
        MATRIX.reshape(-1, 3).T,
        MATRIX[0, 0, ...],
    ]
    pairs = NIBBLES.T.reshape(-1, 2)
    with open(tmp_path / "source", "rb") as source:
        parts = [
            (b"odd", b"odd"),
            *((array, array.tobytes()) for array in arrays),
            (stream.Packed(NIBBLES.T, 4, 0, 15), (pairs[:, 0] | pairs[:, 1] << 4).tobytes()),
            (stream.FileRange(source.fileno(), 7, BUFFER + 900), stored[7 : BUFFER + 907]),
            (stream.Payload("late", 5, lambda: [b"ab", memoryview(b"cde")]), b"abcde"),
        ]
        yield [part for part, _ in parts], b"".join(content for _, content in parts)


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_to_a_file_a_function_and_memory(mixed, threads, tmp_path):
    parts, expected = mixed
    lowerkit.set_num_threads(threads)
    assert stream.size_of(parts) == len(expected)
    assert stream.join(parts) == expected
    reported = []
    with open(tmp_path / "out", "wb") as file:
        assert stream.write(file.fileno(), parts, reported.append) == len(expected)
    assert (tmp_path / "out").read_bytes() == expected
    assert reported == sorted(reported)
    assert reported[-1] == len(expected)
    assert len(reported) > 2
    if threads == 1:  # otherwise the others go on while the thread that reports waits for a core
        assert max(np.diff(reported)) <= 2 * BUFFER

    class Keeper(list):
        write = list.append

    stream.write(chunks := Keeper(), parts)
    assert b"".join(chunks) == expected
    assert max(map(len, chunks)) <= BUFFER


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_threads_keep_the_order_of_any_mix_and_only_append(threads, tmp_path):
    rng = np.random.default_rng(threads)
    sides = rng.choice([1, 30, 200, 400, 1500], (60, 2))
    arrays = [MATRIX[:rows, :cols] for rows, cols in sides]
    arrays = [rng.choice([np.transpose, np.ascontiguousarray])(array) for array in arrays]
    lowerkit.set_num_threads(threads)
    (tmp_path / "out").write_bytes(b"old")
    with open(tmp_path / "out", "ab") as file:
        stream.write(file.fileno(), arrays)
    assert (tmp_path / "out").read_bytes() == b"old" + b"".join(a.tobytes() for a in arrays)


def test_of_several_bad_values_the_first_is_named_whichever_thread_meets_it(tmp_path):
    values = np.zeros(8 << 20, np.uint8)
    values[(3 << 20) - 1 :] = 99
    lowerkit.set_num_threads(4)
    for _ in range(10):
        with open(tmp_path / "out", "wb") as file, pytest.raises(ValueError, match="3145727"):
            stream.write(file.fileno(), [stream.Packed(values, 4, 0, 15)])


def test_a_progress_callback_that_raises_stops_every_thread(tmp_path):
    lowerkit.set_num_threads(4)
    before = len(os.listdir("/proc/self/task"))
    with open(tmp_path / "out", "wb") as file, pytest.raises(ZeroDivisionError):
        stream.write(file.fileno(), [MATRIX.T] * 100, lambda _: 1 / 0)
    assert (tmp_path / "out").stat().st_size < 50 * MATRIX.nbytes
    time.sleep(0.05)  # a joined thread is listed a moment longer
    assert len(os.listdir("/proc/self/task")) <= before


def test_an_unbuffered_file_that_takes_little():
    class Sipper(io.RawIOBase):
        taken = b""

        def write(self, data):
            self.taken += bytes(data[:7])
            return len(data[:7])

    stream.write(sipper := Sipper(), [MATRIX[:9, :9].T])
    assert sipper.taken == MATRIX[:9, :9].T.tobytes()


def test_bad_segments(tmp_path):
    with pytest.raises(ValueError, match="'w' gave 2 bytes, but its shape needs 3"):
        stream.join([stream.Payload("w", 3, lambda: [b"ab"])])
    with pytest.raises(ValueError, match="larger than their destination"):
        stream.join([stream.Payload("w", 1, lambda: [b"ab"])])
    with pytest.raises(TypeError, match="bytes-like"):
        stream.join(["text"])
    with pytest.raises(ValueError, match="negative"):
        stream.join([stream.FileRange(0, -1, 1)])
    (tmp_path / "short").write_bytes(b"abc")
    with (
        open(tmp_path / "short", "rb") as file,
        pytest.raises(ValueError, match="no byte at offset 3"),
    ):
        stream.join([stream.FileRange(file.fileno(), 1, 3)])


@pytest.mark.parametrize("threads", [1, 2])
def test_an_error_of_the_system_is_raised(threads, tmp_path):
    lowerkit.set_num_threads(threads)
    (tmp_path / "file").touch()
    with open(tmp_path / "file", "rb") as file, pytest.raises(OSError, match="Bad file descriptor"):
        stream.write(file.fileno(), [MATRIX.T])


def interrupt_soon():
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT)).start()


def test_ctrl_c_stops_a_write_that_would_take_days():
    endless = np.broadcast_to(MATRIX.T, (1 << 30, *MATRIX.T.shape))
    interrupt_soon()
    with open(os.devnull, "wb") as file, pytest.raises(KeyboardInterrupt):
        stream.write(file.fileno(), [endless])


def test_ctrl_c_stops_a_write_to_a_full_pipe():
    lowerkit.set_num_threads(2)
    reader, writer = os.pipe()
    interrupt_soon()
    with open(reader), open(writer), pytest.raises(KeyboardInterrupt):
        stream.write(writer, [MATRIX.T])
