"""Models for the default exporter, with inputs of any size and the axes that are dynamic."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from benchmarks import decoder, models

ROWS, TOKENS, PAST = 2, 16, 5
TEXT = {0: "batch", 1: "length"}


class Job(NamedTuple):
    model: nn.Module
    inputs_of: Callable[[int, int], tuple[Any, ...]]  # from the rows and the tokens
    axes: tuple[Any, ...] | None = None  # the `dynamic_shapes` of torch.onnx.export

    def inputs(self) -> tuple[Any, ...]:
        return self.inputs_of(ROWS, TOKENS)


def built_in_decoder(layers: int, **sizes: int) -> Job:
    torch.manual_seed(0)
    model = decoder.Decoder(layers, **sizes).eval()

    def inputs_of(rows: int, length: int) -> tuple[torch.Tensor, ...]:
        tokens = torch.randint(model.embedding.num_embeddings, (rows, length))
        return tokens, torch.ones_like(tokens)

    return Job(model, inputs_of, (TEXT, TEXT))


def tiny() -> Job:
    return Job(models.tiny()[0], lambda rows, _: (torch.ones(rows, 16),))


def without_repeats(layers: int) -> Job:
    """Each layer has another width, so no two calls are alike."""
    torch.manual_seed(0)
    pairs = ((nn.Linear(8 + at, 9 + at), nn.GELU()) for at in range(layers))
    model = nn.Sequential(*(layer for pair in pairs for layer in pair)).eval()
    return Job(model, lambda rows, length: (torch.ones(rows, length, 8),), (TEXT,))


def from_hub(name: str, layers: int | None = None) -> Job:
    network = models.hub_network(name, layers=layers)

    def axes_of(name: str, tensor: torch.Tensor) -> dict[int, str]:
        if tensor.is_floating_point():
            return {0: "batch"}
        return {0: "batch", 1: "target_length"} if name.startswith("decoder_") else TEXT

    named = models.hub_inputs(network, ROWS, TOKENS)
    return Job(
        models.FirstOutput(network, list(named)).eval(),
        lambda rows, tokens: tuple(models.hub_inputs(network, rows, tokens).values()),
        (tuple(axes_of(*item) for item in named.items()),),
    )


class WithCache(nn.Module):
    """Gives a hub decoder its past keys and values as inputs, and the present ones as outputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, past: list[Any]) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache(past, config=self.network.config)
        hidden = self.network(tokens, mask, past_key_values=cache, use_cache=True)[0]
        return hidden, [(layer.keys, layer.values) for layer in cache.layers]


def from_hub_with_cache(name: str, layers: int | None = None) -> Job:
    network = models.hub_network(name, layers=layers)
    config = network.config

    def inputs_of(rows: int, length: int) -> tuple[Any, ...]:
        shape = rows, config.num_key_value_heads, PAST, config.head_dim
        past = [(torch.randn(shape), torch.randn(shape)) for _ in range(config.num_hidden_layers)]
        tokens = torch.randint(config.vocab_size, (rows, length))
        return tokens, torch.ones(rows, PAST + length, dtype=torch.int64), past

    pair = ({0: "batch", 2: "past"},) * 2
    axes = TEXT, {0: "batch", 1: "total"}, [pair] * config.num_hidden_layers
    return Job(WithCache(network).eval(), inputs_of, axes)


def static(job: Job) -> Job:
    return job._replace(axes=None)


# The networks on which checks and conversions are judged, by the number of layers to keep.
NETWORKS: dict[str, Callable[[int | None], Job]] = {
    "BERT-base": lambda layers: from_hub(models.BERT, layers),
    "GPT-2": lambda layers: from_hub(models.GPT2, layers),
    "SmolLM2-135M": lambda layers: from_hub_with_cache(models.SMOLLM, layers),
    "ViT-base": lambda layers: from_hub(models.VIT, layers),
    "ResNet-50": lambda layers: from_hub(models.RESNET, layers),
    "whisper-tiny": lambda layers: from_hub(models.WHISPER, layers),
}


def export(job: Job, path: Path, *, dynamo: bool) -> None:
    """With either exporter, and with the job's dynamic axes."""
    if dynamo:
        torch.onnx.export(job.model, job.inputs(), path, dynamic_shapes=job.axes, verbose=False)
        return
    axes = pytree.tree_leaves(job.axes, is_leaf=lambda each: isinstance(each, dict))
    named = {f"input_{at}": each for at, each in enumerate(axes)}
    options = {"input_names": list(named), "dynamic_axes": named, "opset_version": 18}
    torch.onnx.export(job.model, job.inputs(), path, dynamo=False, **options)
