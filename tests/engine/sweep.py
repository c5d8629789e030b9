"""Seeded comparisons with NumPy and ml_dtypes. A process has one tier, so this runs as a script."""

import ml_dtypes
import numpy as np

import lowerkit
from lowerkit import _C

NARROW = [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
TYPES = [np.int8, np.float32, np.float32, np.int64, np.complex128, np.bool_, "S3", ">i4", *NARROW]
EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 16, 17, 31, 32, 33, 64, 100, 257, 512]


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.flags.c_contiguous
    assert actual.tobytes() == expected.tobytes(), (
        expected.dtype,
        expected.shape,
        expected.strides,
    )


def random_array(rng, most_items):
    """Random bits at any address, in which some axes skip, run backward or repeat."""
    dtype = np.dtype(TYPES[rng.integers(len(TYPES))])
    shape = []
    for _ in range(rng.integers(7)):
        shape.append(min(int(rng.choice(EXTENTS)), most_items // int(np.prod(shape))))
    if shape and most_items > 100_000:
        shape[rng.integers(len(shape))] *= most_items // int(np.prod(shape))
    skew = int(rng.integers(4))
    raw = rng.bytes(skew + int(np.prod(shape)) * dtype.itemsize)
    array = np.frombuffer(raw, dtype, offset=skew).reshape(shape)
    if shape and rng.random() < 0.4:
        array = array[tuple(slice(rng.integers(2), None, rng.choice([1, 1, 2, -1])) for _ in shape)]
    if rng.random() < 0.1:
        array = np.broadcast_to(array, (3, *array.shape))
    return array


def permutes():
    rng = np.random.default_rng(1)
    for index in range(1500):
        array = random_array(rng, 1_200_000 if index % 50 == 0 else 60_000)
        order = tuple(rng.permutation(array.ndim).tolist())
        lowerkit.set_num_threads(int(rng.integers(1, 5)))
        assert_same_bits(lowerkit.to_numpy(array, order), array.transpose(order))
        if array.dtype == np.float32 or array.dtype in NARROW:
            dtype = NARROW[index % 4] if array.dtype == np.float32 else np.float32
            expected = array.transpose(order).astype(dtype)
            assert_same_bits(lowerkit.to_numpy(array, order, dtype=dtype), expected)


def casts():
    # Every upper half, with lower halves on and around each format's rounding boundary.
    lows = np.array(
        [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32
    )
    wide = (lows[:, None] | np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    for dtype in map(np.dtype, NARROW):
        assert_same_bits(lowerkit.to_numpy(wide, dtype=dtype), wide.astype(dtype))
        codes = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
        for values in (codes, codes.repeat(32)):
            assert_same_bits(lowerkit.to_numpy(values, dtype=np.float32), values.astype(np.float32))


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        permutes()
        casts()
    print(_C.CPU_TIER)
