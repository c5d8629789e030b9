import torch

from lowerkit.higher_order_ops.map import map as map_


def test_cond_still_works_after_it_was_met_with_no_rows():
    def body(row):
        return torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,))

    torch._dynamo.reset()
    assert map_(body, torch.ones(0, 2)).shape == (0, 2)
    assert torch.equal(map_(body, torch.ones(3, 2)), torch.ones(3, 2).sin())
