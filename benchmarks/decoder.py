"""A decoder like Llama's: rotary positions, grouped keys and values, RMS norms and gated layers."""

import torch
from torch import nn
from torch.nn import functional

HEAD = 64  # the width of one head
GROUP = 3  # queries that share a key


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.scale * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    return x * cos + torch.cat([-second, first], -1) * sin


def for_each_query(x: torch.Tensor) -> torch.Tensor:
    rows, heads, length, _ = x.shape
    copies = x[:, :, None].expand(rows, heads, GROUP, length, HEAD)
    return copies.reshape(rows, heads * GROUP, length, HEAD)


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 8 * width // 3
        self.query, self.mix = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // GROUP, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)
        self.attention_norm, self.feed_norm = Norm(width), Norm(width)

    def forward(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        rows, length, _ = x.shape
        normed = self.attention_norm(x)
        query, key, value = (
            projection(normed).view(rows, length, -1, HEAD).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        attended = functional.scaled_dot_product_attention(
            query, for_each_query(key), for_each_query(value), mask
        )
        x = x + self.mix(attended.transpose(1, 2).contiguous().view(rows, length, -1))
        normed = self.feed_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """Gives the logits of each token's successor. By default it has SmolLM2-135M's sizes."""

    def __init__(self, layers: int = 30, width: int = 576, words: int = 49152) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.norm = Norm(width)
        self.register_buffer("rates", 10000 ** (torch.arange(0, HEAD, 2) / -HEAD), persistent=False)

    def forward(self, tokens: torch.Tensor, is_present: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1])
        angles = (positions[:, None] * self.rates).repeat(1, 2)
        cos, sin = angles.cos(), angles.sin()
        mask = (positions[:, None] >= positions) & is_present.bool()[:, None, None]
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        return functional.linear(self.norm(x), self.embedding.weight)
