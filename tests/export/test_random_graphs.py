"""Seeded graphs of views, writes, autocast and grad modes. A block repeats, so that replay runs."""

import contextlib
import random

import pytest
import torch
from torch.nn import functional

from support.programs import Function, all_axes, like_stock, needs_replay, sample

pytestmark = needs_replay

# Each takes the module and two tensors of one shape [batch, length, 8], and gives another.
VIEWS = [
    lambda m, a, b: a.view(-1, 8).view(a.shape),
    lambda m, a, b: a.transpose(0, 1).transpose(1, 0),
    lambda m, a, b: a.reshape(a.shape[0], -1).reshape(b.shape[0], b.shape[1], 8),
    lambda m, a, b: a[:, :1].expand_as(b),
    lambda m, a, b: a.unsqueeze(1).squeeze(1),
    lambda m, a, b: a.detach(),
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: a.to(torch.float32),
    lambda m, a, b: a[:, :, :],
    lambda m, a, b: torch.stack([a, b]).unbind(0)[1],
    lambda m, a, b: torch.cat([a, b], -1).chunk(2, -1)[1],
    lambda m, a, b: torch.cat([a, b], 1)[:, a.shape[1] :],
    lambda m, a, b: a.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    lambda m, a, b: functional.dropout(a, 0.5, training=False),
]
PURE = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * 0.0,
    lambda m, a, b: a * -0.0,
    lambda m, a, b: a * 1,
    lambda m, a, b: a * 1.0,
    lambda m, a, b: a.clone(),
    lambda m, a, b: m.linear(a),
    lambda m, a, b: m.norm(a),
    lambda m, a, b: a * m.scale,
    lambda m, a, b: a.softmax(1),
    lambda m, a, b: (a @ b.transpose(1, 2)) @ a,
    lambda m, a, b: functional.scaled_dot_product_attention(a[:, None], b[:, None], b[:, None])[
        :, 0
    ],
    lambda m, a, b: a / a.numel() + b.shape[1],
    lambda m, a, b: a + b.stride(0),
    lambda m, a, b: a + torch.arange(a.shape[1])[:, None],
    lambda m, a, b: a + torch.tensor(2.0),
    lambda m, a, b: a.max(1, keepdim=True).values - b,
    lambda m, a, b: functional.pad(a, (0, 0, 1, 0))[:, 1:],
    lambda m, a, b: m.batch_norm(a.transpose(1, 2)).transpose(1, 2),
    lambda m, a, b: m.conv(
        a.transpose(1, 2)[..., None].contiguous(memory_format=torch.channels_last)
    )[..., 0].transpose(1, 2),
    lambda m, a, b: a.half().float(),
    lambda m, a, b: torch.where(a > 0, a, b),
    lambda m, a, b: a + torch.rand_like(b),
    lambda m, a, b: a if a.is_contiguous() else b + 1,
]


def write_to_a_row(m, a, b):
    a[:, 0] = b[:, 1]
    return a


def count_in_a_buffer(m, a, b):
    m.scale.add_(1)
    return a


WRITES = [
    lambda m, a, b: a.add_(1),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: (a + 1).mul_(b).tanh_(),
    lambda m, a, b: a.copy_(b * 2),
    lambda m, a, b: m.linear(a).relu_(),
    lambda m, a, b: (a[..., :4].zero_(), a)[1],
    lambda m, a, b: (a * 2).unsqueeze_(0).squeeze_(0),
    lambda m, a, b: (a * 2).masked_fill_(b > 0, 0),
    lambda m, a, b: torch.add(a.detach(), b.detach(), out=torch.empty_like(a)),
    write_to_a_row,
    count_in_a_buffer,
]
MODES = [torch.no_grad, torch.enable_grad, lambda: torch.autocast("cpu", torch.bfloat16)]


def random_model(seed):
    rng = random.Random(seed)
    kinds = [VIEWS, PURE, PURE] + [WRITES] * rng.choice([0, 1, 1, 2])
    block = [
        (
            rng.choice(rng.choice(kinds)),
            [rng.randrange(1, 4) for _ in range(2)],
            rng.choice(MODES) if rng.random() < 0.06 else contextlib.nullcontext,
        )
        for _ in range(rng.randrange(3, 8))
    ]
    returned = [rng.randrange(1, 4 * len(block)) for _ in range(rng.randrange(3))]
    copies_inputs = rng.random() < 0.7

    def compute(m, x, y):
        values = [x + y, x * 2, y * 2] if copies_inputs else [x + y, x, y]
        for step, (first, second), mode in block * 5:
            with mode():
                result = step(m, values[-first], values[-second])
            values.append(result.float() if result.dtype != torch.float32 else result)
        return values[-1], *(values[at] for at in returned)

    model = Function(
        compute,
        linear=torch.nn.Linear(8, 8),
        norm=torch.nn.LayerNorm(8),
        batch_norm=torch.nn.BatchNorm1d(8),
        conv=torch.nn.Conv2d(8, 8, 1),
        scale=torch.ones(8),
    )
    return model.train(rng.random() < 0.2).requires_grad_(rng.random() < 0.5)


@pytest.mark.parametrize("seed", sample(range(600), 12))
def test_a_random_graph_gives_stocks_programs(seed):
    seed += seed // 50  # so that a sample has all kinds
    args = torch.ones(3, 5, 8), torch.ones(3, 5, 8)
    shapes = (all_axes(args),) if seed % 3 else None
    table = (None, dict)[seed % 2]
    outcome = like_stock(
        random_model(seed), args, dynamic_shapes=shapes, table=table, may_fail=True
    )
    assert outcome.error or outcome.replayed or outcome.left
