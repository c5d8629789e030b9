"""Which results count as equal, and the measures of those that do not."""

import ml_dtypes
import numpy as np
import pytest

from lowerkit._check import closeness

NAN, INF, LOWEST = np.nan, np.inf, np.finfo(np.float32).min


def compare(found, expected, dtype=np.float32, precision="float64", **limits):
    tolerance = closeness.Tolerance(precision, **limits)
    arrays = np.array(found, dtype), np.array(expected, dtype)
    return closeness.compare("y", *arrays, tolerance, any_float=False)


@pytest.mark.parametrize(
    ("found", "expected", "options", "agrees"),
    [
        ([NAN, INF, -INF, 1], [NAN, INF, -INF, 1.0001], {}, True),
        ([NAN], [1], {"atol": 1e30}, False),
        ([1], [NAN], {}, False),
        ([INF], [NAN], {}, False),
        ([-INF], [INF], {}, False),
        ([3e38], [INF], {}, False),
        ([], [], {}, True),
        (1, 1.01, {}, False),
        (1, 1.01, {"rtol": 0.02}, True),
        (1, 1.0001, {"rtol": 0, "atol": 0}, False),
        (1, 1.01, {"dtype": np.float16}, True),
        (1, 1.01, {"precision": "float16"}, True),
        ([1.2] + [1] * 99, [1] * 100, {"precision": "float16"}, True),
        ([1.2] + [1] * 99, [1] * 100, {"precision": "float16", "rtol": 0.03}, False),
        ([1.2] * 2 + [1] * 98, [1] * 100, {"precision": "float16"}, False),
        ([1.4] + [1] * 99, [1] * 100, {"precision": "float16"}, False),
        ([INF] + [1] * 99, [1] * 100, {"precision": "float16"}, False),
        ([1.01] + [1] * 99, [1] * 100, {}, False),
        (1, 1.1, {"dtype": ml_dtypes.bfloat16}, True),
        (1, 1 + 1e-7, {"dtype": np.float64}, False),
        (1e200, 2e200, {"dtype": np.float64}, False),
        ([0, 1000], [1e-3, 1000], {}, True),
        ([1e-4, 2e-4], [2e-4, 1e-4], {}, False),
        ([LOWEST, LOWEST, 1], [LOWEST, LOWEST, 2], {}, False),
        ([-1e9, 1], [-1e9, 2], {}, False),
        ([2**62], [2**62 + 1], {"dtype": np.int64}, False),
        ([1000000], [1000001], {"dtype": np.int32}, False),
        ([7], [8], {"dtype": np.int8, "atol": 1}, True),
        ([30000], [30001], {"dtype": np.int64, "rtol": 1e-3}, False),
        ([2**62], [2**62 + 1], {"dtype": np.int64, "atol": 1e-3}, False),
        ([True], [False], {"dtype": bool}, False),
        ([True], [False], {"dtype": bool, "atol": 1}, False),
        (["a"], ["b"], {"dtype": object}, False),
        (["a"], ["b"], {"dtype": object, "atol": 1}, False),
        ([1 + 1j], [1 - 1j], {"dtype": np.complex64}, False),
    ],
)
def test_what_agrees(found, expected, options, agrees):
    assert (not compare(found, expected, **options).problem) is agrees


def test_shapes_and_dtypes_count():
    assert compare([1, 1], [1]).problem == "it is float32[2], and should be float32[1]"
    half, single = np.ones(2, np.float16), np.ones(2, np.float32)
    tolerance = closeness.Tolerance("float32")
    assert "float16[2]" in closeness.compare("y", half, single, tolerance, any_float=False).problem
    assert not closeness.compare("y", half, single, tolerance, any_float=True).problem


def test_the_measures_are_numpys_over_several_blocks():
    generator = np.random.default_rng(0)
    expected = generator.standard_normal((1500, 1000), np.float32)
    found = expected + generator.standard_normal(expected.shape, np.float32) / 10
    found[1400, 7] += 9
    a, b = found.astype(float).ravel(), expected.astype(float).ravel()
    norm, difference = np.linalg.norm, compare(found, expected)
    top = np.mean(found.argmax(1) == expected.argmax(1))
    wanted = abs(a - b).max(), norm(a - b) / norm(b), a @ b / norm(a) / norm(b), top
    assert difference[2:] == pytest.approx(wanted)
    assert "at [1400, 7]" in difference.problem
