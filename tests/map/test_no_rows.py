"""Zero rows give empty results of the right shape and type, and change nothing else."""

import copy

import pytest
import torch
from torch.testing import assert_close

from lowerkit.higher_order_ops.map import map as map_
from support.maps import Pair


def test_shapes_and_types():
    def body(row, gain):
        return {"a": Pair(row[0].sum() * gain, None), "b": row[1].outer(row[1]), "c": 3}

    found = map_(body, (torch.ones(0, 2), torch.ones(0, 3, dtype=torch.int16)), 0.5)
    expected = {
        "a": Pair(torch.ones(0), None),
        "b": torch.ones(0, 3, 3, dtype=torch.int16),
        "c": torch.ones(0, dtype=torch.int64),
    }
    assert_close(found, expected)


BODIES = {
    "branch": (lambda row: row if row.sum() > 0 else -row, (0, 2, 2)),
    "singular": (torch.linalg.inv, (0, 2, 2)),
    "out of range": (lambda row: torch.ones(1, 5)[row.long()], (0, 2, 2, 5)),
    "integer division": (lambda row: row.long() // (row.long() - 1), (0, 2, 2)),
    "in place": (lambda row: row.mul_(2).unsqueeze_(0), (0, 1, 2, 2)),
    "nested": (lambda row: map_(torch.sum, row[:0]), (0, 0)),
    "cond": (lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,)), (0, 2, 2)),
}


@pytest.mark.parametrize(("body", "shape"), BODIES.values(), ids=BODIES)
def test_bodies_that_mind_their_values(body, shape):
    assert map_(body, torch.ones(0, 2, 2)).shape == shape


def test_a_fault_in_the_body_is_still_reported():
    with pytest.raises(RuntimeError, match="must match the size of tensor b"):
        map_(lambda row: row + torch.ones(3), torch.ones(0, 2))


def test_the_model_and_the_generator_are_left_alone():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    model.register_buffer("calls", torch.zeros(()))
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def body(row):
        model.calls += 1
        model[0].running_var[0] = 9
        return model(row)

    assert map_(body, torch.ones(0, 4, 3)).shape == (0, 4, 3)
    assert_close(model.state_dict(), weights)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_generator_of_the_callers_is_left_alone():
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    map_(lambda row: row + torch.rand(2, generator=generator), torch.ones(0, 2))
    assert torch.equal(generator.get_state(), state)


def test_gradients_are_zero_even_where_the_slope_is_infinite():
    x, weight = torch.ones(0, 2, requires_grad=True), torch.ones(2, requires_grad=True)
    shared = weight * 3
    result = map_(lambda row: (row - row.mean()) / row.std() * shared, x)
    (result.sum() + shared.sum()).backward()
    assert_close((x.grad, weight.grad), (torch.ones(0, 2), torch.full((2,), 3.0)))


@pytest.mark.parametrize(
    "write", [lambda x, row: x.add_(row.to_sparse()), lambda x, row: x.values().add_(row)]
)
def test_a_sparse_tensor_is_left_alone(write):
    total = torch.ones(2).to_sparse()
    map_(lambda row: write(total, row).sum(), torch.ones(0, 2))
    assert total.to_dense().tolist() == [1, 1]


WRITES = {
    "method": lambda x, value: x.add_(value),
    "operator": lambda x, value: x.__imul__(value),
    "item": lambda x, value: x.__setitem__(0, value[0]),
    "view": lambda x, value: x[:1].copy_(value[:1]),
    "flag": lambda x, value: torch.nn.functional.dropout(x, inplace=True),
    "out": lambda x, value: torch.neg(value.detach(), out=x.detach()),
    "list": lambda x, value: torch._foreach_add_([x], [value]),
    "overload": lambda x, value: torch.ops.aten.add_.Tensor(x, value),
    "init": lambda x, value: torch.nn.init.uniform_(x),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_leave_histories_and_versions_alone(write):
    weight, buffer = torch.ones(2, requires_grad=True), torch.ones(2)
    total = weight * buffer

    def body(row):
        write(total, row * weight * 5)
        write(buffer, row * weight)
        return row

    map_(body, torch.ones(0, 2))
    assert (total._version, buffer._version, buffer.requires_grad) == (0, 0, False)
    total.sum().backward()
    assert_close((total, buffer, weight.grad), (torch.ones(2),) * 3)


@pytest.mark.parametrize("before", [None, torch.full((2,), 7.0)])
def test_a_backward_in_the_body_leaves_gradients_and_graphs_alone(before):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = held = copy.deepcopy(before)
    shared = weight * weight

    def body(row):
        torch.autograd.grad((row * shared).sum(), shared)
        (row * shared).sum().backward()
        return weight.grad.clone()

    assert map_(body, torch.ones(0, 2)).shape == (0, 2)
    assert weight.grad is held
    assert_close(held, before)
    assert_close(torch.autograd.grad(shared.sum(), weight)[0], torch.full((2,), 2.0))


def test_writes_to_the_bodys_own_tensors_are_differentiated():
    weight = torch.ones(2, requires_grad=True)
    map_(lambda row: torch.tensor([0.0, 1.0]).add_(row * weight), torch.ones(0, 2)).sum().backward()
    assert_close(weight.grad, torch.zeros(2))


def test_transforms():
    def doubled(x):
        return map_(lambda row: row * 2, x)

    empty = torch.ones(0, 2)
    assert torch.vmap(doubled)(torch.ones(3, 0, 2)).shape == (3, 0, 2)
    assert_close(torch.func.jvp(doubled, (empty,), (empty,)), (empty, empty))
    assert_close(torch.func.grad(lambda x: doubled(x).sum())(empty), empty)
    with torch.autocast("cpu", torch.bfloat16):
        assert map_(torch.nn.Linear(2, 3), empty).dtype == torch.bfloat16
    with torch.inference_mode():
        assert map_(torch.nn.Linear(2, 3), empty).shape == (0, 3)


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize(
    ("look_up", "shape"),
    [(lambda t, i: t[i], (0, 4, 0)), (lambda t, i: t[int(i), 1:3], (0, 2, 0))],
)
def test_a_table_that_lacks_the_made_up_index(look_up, shape, length):
    table = torch.ones(length, 4, 0, requires_grad=True)
    result = map_(lambda i: look_up(table, i) * 2, torch.arange(0))
    assert result.shape == shape
    assert torch.autograd.grad(result.sum(), table)[0].shape == table.shape


def test_an_error_says_where_the_row_came_from():
    with pytest.raises(KeyError, match="row of ones"):
        map_(lambda i: {}[int(i)], torch.arange(0))
