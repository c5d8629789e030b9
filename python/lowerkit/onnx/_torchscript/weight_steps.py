"""Keeps the weights out of the steps of the TorchScript exporter that only copy them."""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from lowerkit._weights import duplicates, stream, torch_memory
from lowerkit.errors import UnreadableTensorError
from lowerkit.onnx._file.skeleton import MOST_SIZES, Stubs
from lowerkit.onnx._torchscript.batch_norms import Folds, Scaled
from lowerkit.onnx._torchscript.weight_reach import inert_weights

# Stock copies a tensor of this many elements sooner than we could stand in for it. It is also the
# size up to which stock keeps tensors in the model file when the model needs external data.
SMALL_TENSOR = 1024

Params = dict[str, Any]


class Export(NamedTuple):
    stubs: Stubs
    folds: Folds


# The export that this thread is in, if its weights are streamed.
this_export: contextvars.ContextVar[Export | None] = contextvars.ContextVar("export", default=None)


def _is_large(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.numel() > SMALL_TENSOR
        and value.layout is torch.strided
        and not value.is_quantized
    )


def params_for_shape_inference(graph: Any, params: Params) -> Params:
    large = {name for name, value in params.items() if _is_large(value)}
    hidden = inert_weights(graph, params, large) if large else set()
    return {name: value for name, value in params.items() if name not in hidden}


def _unique_weights(params: Params) -> set[str]:
    """The large weights that stock's pass is sure to find no twin for."""
    alike: dict[Hashable, Params] = collections.defaultdict(dict)
    for name, value in params.items():
        if _is_large(value):
            alike[value.shape, value.stride()][name] = value
    unique: set[str] = set()
    for group in alike.values():
        if len(group) == 1:
            unique.update(group)
        elif len({tensor.dtype for tensor in group.values()}) > 1:
            continue  # stock also merges by address, whatever the type
        elif all(map(torch_memory.is_viewable, group.values())):
            with contextlib.suppress(UnreadableTensorError):
                samples = {
                    name: duplicates.sample(torch_memory.as_array(tensor, pin=False))
                    for name, tensor in group.items()
                }
                counts = collections.Counter(samples.values())
                unique.update(name for name, sample in samples.items() if counts[sample] == 1)
    return unique


def deduplicate(stock: Callable[..., Params], graph: Any, params: Params, training: bool) -> Params:
    unique = _unique_weights(params) & {value.debugName() for value in graph.inputs()}
    rest = {name: value for name, value in params.items() if name not in unique}
    return stock(graph, rest, training) | {name: params[name] for name in unique}


def _stand_in(
    stubs: Stubs, name: str, tensor: torch.Tensor, scaled: Scaled | None = None
) -> torch.Tensor:
    if reason := torch_memory.why_unreadable(tensor):
        raise UnreadableTensorError(f"cannot export the weight {name!r}: {reason}")
    may_be_sizes = tensor.dtype is torch.int64 and tensor.ndim == 1 and len(tensor) <= MOST_SIZES
    if may_be_sizes or not _is_large(tensor):
        # Stock writes a tensor's memory as it lies, and so drops a lazy sign.
        return tensor.resolve_neg().resolve_conj()
    fetch = scaled.pieces if scaled else lambda: torch_memory.in_pieces(tensor)
    payload = stream.Payload(name, tensor.nbytes, fetch)
    return torch.frombuffer(bytearray(stubs.add(payload, tensor.shape)), dtype=tensor.dtype)


def stub_params(export: Export, params: Params) -> Params:
    return {
        name: _stand_in(export.stubs, name, tensor, export.folds.behind(tensor))
        for name, tensor in params.items()
    }


@contextlib.contextmanager
def stubbed_constants(stubs: Stubs, graph: Any) -> Iterator[None]:
    """Frozen and quantized modules keep their weights in Constant nodes."""
    replaced = []
    try:
        for node in graph.findAllNodes("onnx::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                tensor = node.t("value")
                if _is_large(tensor) or tensor.is_neg() or tensor.is_conj():
                    replaced.append((node, tensor))
                    node.t_("value", _stand_in(stubs, node.output().debugName(), tensor))
        yield
    finally:
        for node, tensor in replaced:
            node.t_("value", tensor)


class Filler:
    """The file that stock writes its skeleton to.

    The weights are read at that very moment. Stock next restores the model's training mode, and a
    module may then change its weights in place, as a LoRA layer does when it unmerges them.
    """

    def __init__(self, stubs: Stubs, destination: str | stream.Writable) -> None:
        self._stubs, self._destination = stubs, destination

    def write(self, skeleton: bytes) -> None:
        self._stubs.write(skeleton, self._destination)

    def flush(self) -> None:
        if hasattr(self._destination, "flush"):
            self._destination.flush()
