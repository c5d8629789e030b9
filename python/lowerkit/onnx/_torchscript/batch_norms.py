"""Folds batch norms into convolutions without holding the scaled weights.

Stock's pass runs on a few ones in place of each weight, which gives the factor of each channel. The
later passes get a placeholder, and the product is computed as the file is written.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lowerkit._weights import computed, duplicates, lazy_copies, torch_memory
from lowerkit._weights.tensor import to_numpy

Params = dict[str, Any]

# Stock's pass copies a Conv's attributes, so this one tells which weight a new Conv came from.
_SOURCE = "lowerkit_weight"
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Scaled(NamedTuple):
    weight: torch.Tensor
    factors: torch.Tensor  # of the weight's rank, and with one value for each row

    def _exactly(self, rows: slice) -> torch.Tensor:
        """With stock's own calls. They decide how mixed types are rounded, and a NaN's bits."""
        pairs = zip(self.weight[rows], self.factors[rows].flatten(), strict=True)
        return torch.stack([row * factor for row, factor in pairs])

    def _quickly(self, rows: slice) -> NDArray[Any] | None:
        if self.weight.dtype != self.factors.dtype:
            return None
        # In NumPy, since torch would wake its threads for each run.
        weight, factors = (torch_memory.as_array(part[rows], pin=False) for part in self)
        wide = np.float32 if weight.itemsize < 4 else None
        with np.errstate(all="ignore"):
            product = to_numpy(weight, dtype=wide) * to_numpy(factors, dtype=wide)
            return None if np.isnan(product.max()) else to_numpy(product, dtype=weight.dtype)

    def pieces(self) -> Iterator[NDArray[Any]]:
        for rows in computed.runs_of_rows(len(self.weight), self.weight.nbytes):
            piece = self._quickly(rows)
            yield torch_memory.as_array(self._exactly(rows)) if piece is None else piece

    def whole(self) -> torch.Tensor:
        return torch.empty_like(self.weight).copy_(self._exactly(slice(None)))


def _sample(weight: torch.Tensor, factors: torch.Tensor | None = None) -> Hashable:
    """A few of the products, as a key. Tensors that stock takes for equal have equal keys."""
    spots = torch.from_numpy(duplicates.spots(weight.numel())).to(weight.device)
    values = weight.detach().take(spots)
    if factors is not None:
        chosen = factors.take(spots // (weight.numel() // len(weight)))
        values = Scaled(values[:, None], chosen[:, None]).whole()
    return weight.shape, tuple(values.flatten().tolist())


def _is_plain(weight: object) -> bool:
    return (
        isinstance(weight, torch.Tensor)
        and type(weight) in torch_memory.PLAIN_CLASSES
        and weight.dtype in _FLOATS
        and weight.layout is torch.strided
        and weight.nbytes >= lazy_copies.MIN_BYTES
        and not torch_memory.why_unreadable(weight)
    )


def _norm_after(node: Any) -> Any:
    uses = node.outputsAt(0).uses()
    is_norm = len(uses) == 1 and uses[0].user.kind() == "onnx::BatchNormalization"
    return uses[0].user if is_norm else None


def _factor_type(value: Any, params: Params) -> torch.dtype | None:
    """The type of the factors for this weight, if the pass can do no more with it than scale it."""
    types = set()
    for use in value.uses():
        layer = use.user
        if layer.kind() != "onnx::Conv" or use.offset != 1:
            return None
        if (norm := _norm_after(layer)) is None:
            continue
        # Stock takes the first constant operand for the weight, and folds a second norm too.
        data = layer.inputsAt(0)
        if data.debugName() in params or data.node().kind() == "onnx::Constant":
            return None
        scale, variance = (norm.inputsAt(i).type().dtype() for i in (1, 4))
        if _norm_after(norm) is not None or not (scale in _FLOATS and variance in _FLOATS):
            return None
        types.add(torch.promote_types(scale, variance))
    return types.pop() if len(types) == 1 else None


class Folds:
    """The scaled weights of one export, by their placeholders."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[torch.Tensor, Scaled]] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def behind(self, placeholder: object) -> Scaled | None:
        return self._by_id.get(id(placeholder), (None, None))[1]

    def fold(self, stock: Callable[[Any, Params], Params], graph: Any, params: Params) -> Params:
        ones = {}
        for value in graph.inputs():
            weight = params.get(name := value.debugName())
            if _is_plain(weight) and (dtype := _factor_type(value, params)) is not None:
                shape = (len(weight), *[1] * (weight.ndim - 1))  # type: ignore[arg-type,union-attr]
                ones[name] = params[name].new_ones(shape, dtype=dtype)
                for use in value.uses():
                    use.user.s_(_SOURCE, name)
        result = stock(graph, params | ones)
        result.update({name: params[name] for name in ones.keys() & result.keys()})
        for layer in graph.findAllNodes("onnx::Conv") if ones else ():
            if layer.hasAttribute(_SOURCE):
                source, value = layer.s(_SOURCE), layer.inputsAt(1)
                layer.removeAttribute(_SOURCE)
                if (name := value.debugName()) != source:
                    weight = params[source].detach()
                    like = torch.empty_like(weight)  # whose pages are never touched
                    value.inferTypeFrom(like.requires_grad_(result[name].requires_grad))
                    # NaN equals nothing, so no pass takes two placeholders for the same weight.
                    placeholder = weight.new_full((), math.nan).expand(weight.shape)
                    self._by_id[id(placeholder)] = (
                        placeholder,
                        Scaled(weight, result[name].detach()),
                    )
                    result[name] = placeholder
        return result

    def with_twins_computed(self, params: Params) -> Params:
        """Stock later merges equal weights, so it needs the values of those that may be equal."""
        shapes = {placeholder.shape for placeholder, _ in self._by_id.values()}
        samples = {
            name: _sample(*(self.behind(value) or [value]))
            for name, value in params.items()
            if _is_plain(value) and value.shape in shapes
        }
        counts = collections.Counter(samples.values())
        return params | {
            name: scaled.whole()
            for name, sample in samples.items()
            if counts[sample] > 1 and (scaled := self.behind(params[name]))
        }
