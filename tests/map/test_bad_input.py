"""Errors name the leaf and the row, and leave nothing behind."""

import collections
import gc
import re
import signal
import sys
import weakref

import pytest
import torch

import lowerkit
from lowerkit import _C
from lowerkit.higher_order_ops._eager.loop import HOST_PARTS
from lowerkit.higher_order_ops.map import _stack_pytree, _unstack_pytree
from lowerkit.higher_order_ops.map import map as map_
from support.maps import MANY, Pair

ONES = torch.ones(3, 2)


def refusal(message):
    return pytest.raises(lowerkit.MapError, match=re.escape(message))


BAD_XS = [
    (torch.tensor(1.0), "xs is a 0-d tensor"),
    ({"a": ONES, "b": Pair(ONES, ONES[0, 0])}, "xs['b'].right is a 0-d tensor"),
    ([], "nothing to map over"),
    ({"a": ()}, "nothing to map over"),
    ([ONES, 2], "xs[1] is of type int; xs may hold only tensors"),
    (None, "xs is None"),
    ((ONES, [ONES[:2]]), "xs[1][0] has 2 rows, but xs[0] has 3"),
    (collections.OrderedDict(p=ONES[:0], q=ONES), "xs['q'] has 3 rows, but xs['p'] has 0"),
]


@pytest.mark.parametrize(("xs", "message"), BAD_XS)
def test_bad_xs(xs, message):
    with refusal(message):
        map_(pytest.fail, xs)
    with refusal(message):
        _unstack_pytree(xs)


def test_the_error_has_stocks_type():
    assert issubclass(lowerkit.MapError, RuntimeError)


def fresh(*shape):
    return torch.zeros(shape)


CHANGES = [
    (lambda: fresh(2), lambda: fresh(3), "result has shape (3,) in row {}, but (2,) in row 0"),
    (lambda: fresh(2), lambda: fresh(1), "result has shape (1,) in row {}, but (2,) in row 0"),
    (lambda: fresh(2), lambda: fresh(0), "result has shape (0,) in row {}"),
    (lambda: fresh(2, 3), lambda: fresh(3, 2), "result has shape (3, 2) in row {}"),
    (lambda: [1, {"k": fresh()}], lambda: [1, {"k": fresh(1)}], "result[1]['k'] has shape (1,)"),
    (lambda: fresh(2), lambda: fresh(2).to("meta"), "result is on meta in row {}, but cpu in"),
    (lambda: fresh(2), lambda: None, "result is None in row {}, but a tensor in row 0"),
    (
        lambda: Pair(1, None),
        lambda: Pair(1, fresh()),
        "result.right is a tensor in row {}, but None",
    ),
    (lambda: (1, 2), lambda: (1, 2.5), "result[1] is a float in row {}, but an integer in row 0"),
    (lambda: (1, 2), lambda: (1,), "result is a tuple of 1 in row {}, but a tuple of 2 in row 0"),
    (lambda: (1, 2), lambda: [1, 2], "result is a list of 2 in row {}, but a tuple of 2"),
    (lambda: {"a": 1}, lambda: {"b": 1}, "result is a dict with keys ['b'] in row {}"),
    (
        lambda: collections.OrderedDict(a=1),
        lambda: collections.OrderedDict(b=1),
        "OrderedDict of 1 with ['b'] in row {}",
    ),
]


@pytest.mark.parametrize(("usual", "odd", "message"), CHANGES)
@pytest.mark.parametrize(("count", "row"), [(3, 2), (MANY, 200), (MANY, 332), (MANY, MANY - 1)])
def test_rows_that_differ(usual, odd, message, count, row):
    with refusal(message.format(row)):
        map_(lambda index: odd() if index >= row else usual(), torch.arange(count))


@pytest.mark.parametrize("count", [0, 1, 100])
def test_a_result_that_cannot_be_stacked(count):
    with refusal("result[1] is a str in row 0; a result may hold only tensors, integers and None"):
        map_(lambda row: (row, "text"), torch.ones(count))


def test_nothing_to_stack():
    with refusal("there are no rows to stack"):
        _stack_pytree([])


def test_a_tree_that_contains_itself():
    endless = []
    endless += [endless, endless]
    for f, xs in ((torch.sin, endless), (lambda row: endless, ONES)):
        with pytest.raises(RecursionError, match="contains itself, or is more than 200 levels"):
            map_(f, xs)


@pytest.mark.parametrize("error", [KeyError("k"), StopIteration(), KeyboardInterrupt()])
@pytest.mark.parametrize("last", [0, 2, 1050])
def test_an_exception_passes_through_and_leaks_nothing(error, last):
    made, extra = [], object()

    def body(row, _):
        if row["x"] == last:
            raise error
        result = row["x"] * 2
        made.extend([weakref.ref(result), weakref.ref(row["x"])])
        return [result, None]

    references = sys.getrefcount(extra), sys.getrefcount(body)
    with pytest.raises(type(error)) as caught:
        map_(body, {"x": torch.arange(MANY)}, extra)
    assert caught.value is error
    assert (error.__context__, error.__cause__) == (None, None)
    error.__traceback__ = None
    del caught
    assert len(made) == 2 * last
    assert not any(reference() is not None for reference in made)
    assert (sys.getrefcount(extra), sys.getrefcount(body)) == references


def test_many_calls_leak_no_objects():
    xs = {"a": torch.ones(20, 2), "b": Pair(torch.ones(20), collections.deque([torch.ones(20)]))}

    large = torch.ones(()).expand(5, 1 << 18)

    def blocks_after(calls):
        for _ in range(calls):
            map_(lambda row: (row.clone()[:1], row[0]), large)
            map_(lambda row: (row, row["a"] * 2, 1000, None), xs)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(50)
    assert blocks_after(1000) - before < 500  # a leak would be one a call at least


def test_ctrl_c_stops_a_body_that_runs_no_python():
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    rows = torch.zeros(()).expand(20_000_000)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            map_(torch.Tensor.dim, rows)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


MISUSES = [
    ({"tensor_type": 3}, 0, "tensor_type must be a class"),
    ({}, 2 * MANY, "fewer rows than its shape says"),
    ({"pieces_of": len}, 0, "not iterable"),
    ({"pieces_of": lambda leaf: [[leaf]]}, 0, "must be a tuple"),
    ({"shield": object}, 0, "__enter__"),
    ({"copy_rows": lambda column, *_: column.clear()}, 0, "index out of range"),
    ({"node_functions": str}, 0, "must return a pair"),
]


@pytest.mark.parametrize(("parts", "count", "message"), MISUSES)
def test_direct_calls_of_the_loop(parts, count, message):
    with pytest.raises((TypeError, ValueError, IndexError, AttributeError), match=message):
        _C.map_rows(
            _C.map_host(HOST_PARTS | parts),
            lambda row: Pair(row + 1, 1),
            torch.ones(MANY),
            (),
            False,
            count,
        )


def test_a_host_needs_all_of_its_parts_and_suits_only_its_own_functions():
    with pytest.raises(KeyError, match="tensor_type"):
        _C.map_host({})
    with pytest.raises(TypeError, match="must come from map_host"):
        _C.map_flatten((), [])
    with pytest.raises(TypeError, match="must come from opset_host"):
        _C.opset_lower(_C.map_host(HOST_PARTS), None, "aten::softmax", ())
