"""Without autograd, the rows' results are let go of as the loop runs."""

import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lowerkit.higher_order_ops import stacking
from lowerkit.higher_order_ops.map import map as map_

LARGE = stacking.BLOCK_BYTES


def most_alive(body, count):
    storages, peaks = [], []

    def watched(row):
        storages[:] = [storage for storage in storages if not storage.expired()]
        peaks.append(len(storages))
        result = body(row)
        first = result if isinstance(result, torch.Tensor) else result[0]
        storages.append(StorageWeakRef(first.untyped_storage()))
        return result

    map_(watched, torch.ones(count, 4))
    return max(peaks)


CASES = {
    "small": (lambda row: row * 2, 600, stacking.C_BLOCK_ROWS),
    "in a tree": (lambda row: (row * 2, {"row": row, "none": None}), 600, stacking.C_BLOCK_ROWS),
    "returned twice": (lambda row: [row * 2] * 2, 600, stacking.C_BLOCK_ROWS),
    "in pieces": (lambda row: (row * 2).chunk(2), 600, stacking.C_BLOCK_ROWS),
    "strided": (lambda row: (row * 2)[::2], 600, stacking.TORCH_BLOCK_ROWS),
    "large": (lambda row: row.repeat(LARGE), 8, 1),
    "a view of something large": (lambda row: row.repeat(LARGE)[:2], 40, 1),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("body", "count", "limit"), CASES.values(), ids=CASES)
def test_results_are_let_go(body, count, limit, mode):
    with mode():
        assert most_alive(body, count) < limit


def test_a_module_under_no_grad():
    with torch.no_grad():
        assert most_alive(torch.nn.Linear(4, 4), 600) < stacking.C_BLOCK_ROWS


def test_views_are_made_a_few_at_a_time():
    rows, peaks = weakref.WeakValueDictionary(), []

    def body(row):
        rows[len(peaks)] = row
        peaks.append(len(rows))
        return row * 2

    map_(body, torch.ones(2000))
    assert max(peaks) <= 130
