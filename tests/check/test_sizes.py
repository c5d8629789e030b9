"""The other sizes that a check tries."""

import numpy as np
import pytest

from lowerkit._check import trials
from lowerkit._check.outcomes import RefusedError
from lowerkit._check.sizes import DynamicAxes, evaluate


def cases(dims, values, takes=lambda *shapes: True, **ranges):
    def reference(values):
        if not takes(*(value.shape for value in values)):
            raise RefusedError("no")

    axes = DynamicAxes(dims, [value.shape for value in values], ranges)
    return list(trials.other_sizes(axes, values, reference))


def shapes(dims, example, takes=lambda *shapes: True, **ranges):
    found = cases(dims, [np.ones(shape) for shape in example], takes, **ranges)
    return [[x.shape for x in case.values] for case in found if case.expected is None]


def test_axes_of_one_name_move_together_and_others_apart():
    found = shapes([["b", "n"], ["b", "n", 4]], [(2, 2), (2, 2, 4)])
    assert found == [[(1, 1), (1, 1, 4)], [(3, 5), (3, 5, 4)]]


def test_equal_axes_of_two_inputs_stay_equal_under_any_names():
    found = shapes([["a", "b"], ["c", "d"]], [(2, 2), (2, 2)])
    assert [(3, 5), (3, 5)] in found
    assert all(first == second for first, second in found)


@pytest.mark.parametrize("name", ["total", "past + new", "past + 1"])
@pytest.mark.parametrize("new", ["new", 1])
def test_a_mask_stays_as_long_as_the_past_and_the_new_tokens(name, new):
    length = 16 if new == "new" else 1
    dims = ["b", new], ["b", name], ["b", 3, "past", 8]
    found = shapes(dims, [(2, length), (2, 5 + length), (2, 3, 5, 8)])
    assert len({past[2] for _, _, past in found}) == 3
    assert all(mask[1] == tokens[1] + past[2] for tokens, mask, past in found)


def test_a_formula_over_a_size_that_no_axis_has():
    found = shapes([[1, "4*k + 1"]], [(1, 33)])
    assert [shape[1] for [shape] in found] == [13, 5, 69]


def test_declared_ranges_hold():
    assert shapes([[1, "n"]], [(1, 16)], n=(12, 20)) == [[(1, 12)], [(1, 20)]]


def test_a_refused_size_gives_way_to_another_and_then_to_single_axes():
    found = shapes([["b", "n"]], [(2, 64)], lambda shape: shape[1] % 32 == 0)
    assert found == [[(1, 32)], [(1, 64)], [(3, 96)]]
    found = cases([["b", "n"]], [np.ones((2, 8))], lambda shape: shape[1] == 8)
    assert [(x.values[0].shape, x.expected is None) for x in found if x.label == "larger"] == [
        ((3, 17), False),
        ((3, 8), True),
    ]


def test_values_are_cut_and_repeated_and_no_row_of_a_mask_empties():
    tokens, mask = np.array([[5, 6, 7, 8]]), np.array([[0, 0, 1, 1]])
    found = [[x.tolist() for x in case.values] for case in cases([[1, "n"]] * 2, [tokens, mask])]
    assert found == [
        [[[8]], [[1]]],
        [[[5, 6, 7, 8, 5, 6, 7, 8, 5]], [[0, 0, 1, 1, 0, 0, 1, 1, 0]]],
    ]


@pytest.mark.parametrize("text", ["9**9**9", "__import__('os')", "1//0", "(" * 500, "a\0", "b"])
def test_a_name_is_never_run(text):
    assert evaluate(text, {"a": 1}) is None
