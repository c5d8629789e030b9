"""What the opset-13 rules learn of a value from the nodes that it comes from."""

import contextvars
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.onnx._internal.torchscript_exporter import symbolic_helper

from lowerkit.onnx._opset13.control_flow import Context, Value
from lowerkit.onnx._torchscript.graph_walks import flood, inputs_of, prove

_RUN_TIME_SOURCES = ("prim::Param", "onnx::If", "onnx::Loop")
_DRAWS = (
    "onnx::Bernoulli",
    "onnx::Multinomial",
    *(f"onnx::Random{law}{form}" for law in ("Normal", "Uniform") for form in ("", "Like")),
)
_SEARCHES = ("onnx::Compress", "onnx::NonMaxSuppression", "onnx::NonZero", "onnx::Unique")
_SIZES = ("aten::size", "aten::numel")
_CONSTANTS = ("prim::Constant", "onnx::Constant")
_ARITHMETIC = tuple(
    f"aten::{name}"
    for name in ("add", "sub", "rsub", "neg", "mul", "div", "floor_divide", "remainder")
)

# Of the export that this thread is in, by name. Stock's context has a field for them, left empty.
weights: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar(
    "weights", default=None
)

# Of that export too: each claim that has been settled, by its key.
verdicts: contextvars.ContextVar[dict[Hashable, bool] | None] = contextvars.ContextVar(
    "verdicts", default=None
)


class _Claim(NamedTuple):
    """That a value, or its shape alone, is the same in every run of the model."""

    value: Value
    is_of_shape: bool

    def key(self) -> Hashable:
        return self.value.unique(), self.is_of_shape


def may_fold_to_zero(g: Context, value: Value) -> bool:
    """Whether no input of the model reaches the value, and it is not known to be free of zeros."""
    known = weights.get() or {}
    if value.node().kind() == "onnx::Constant":
        return not value.node().t("value").all()
    if value.debugName() in known:
        return not known[value.debugName()].all()
    return not any(
        source.node().kind() in _RUN_TIME_SOURCES and source.debugName() not in known
        for _, source in flood([value], lambda each: inputs_of(each.node()))
    )


def _holds_a_tensor(node: Any) -> bool:
    is_constant = node.kind() == "onnx::Constant" and node.hasAttribute("value")
    return bool(is_constant and node.kindOf("value") == "t")


def _reads_static_sizes(node: Any) -> bool:
    """Whether it is how the exporter lowers `x.size(dim)`, for a size that inference knows."""
    if node.kind() not in ("onnx::Gather", "onnx::Slice"):
        return False
    shape, *bounds = (each.node() for each in inputs_of(node))
    if shape.kind() != "onnx::Shape" or shape.hasAttributes():
        return False
    sizes = symbolic_helper._get_tensor_sizes(shape.input())
    if sizes is None or not all(map(_holds_a_tensor, bounds)):
        return False
    match node.kind(), [each.t("value").flatten().tolist() for each in bounds]:
        case "onnx::Gather", [[dim]]:
            return -len(sizes) <= dim < len(sizes) and sizes[dim] is not None
        case "onnx::Slice", [[start], [stop], *rest] if rest[1:] in ([], [[1]]):
            return None not in sizes[start:stop]
    return False


def _premises(claim: _Claim) -> list[_Claim] | None:
    """The claims that prove this one, or None if there is no proof."""
    value, node = claim.value, claim.value.node()
    is_static = claim.is_of_shape and value.isCompleteTensor()
    if is_static or value.debugName() in (weights.get() or {}) or _reads_static_sizes(node):
        return []
    kind = node.kind()
    is_understood = kind.startswith("onnx::") or kind in ("prim::Constant", "prim::ListConstruct")
    if not is_understood or kind in _RUN_TIME_SOURCES or kind in _DRAWS:
        return None
    if kind in ("onnx::Shape", "onnx::Size"):
        return [_Claim(node.input(), is_of_shape=True)]
    # Shapes, scales and bounds are scalars or vectors. Only a search looks into anything larger.
    is_blind = claim.is_of_shape and kind not in _SEARCHES
    return [
        _Claim(each, is_blind and (symbolic_helper._get_tensor_rank(each) or 0) > 1)
        for each in inputs_of(node)
    ]


def _memory() -> dict[Hashable, bool]:
    return {} if (memory := verdicts.get()) is None else memory


def _holds(claim: _Claim) -> bool:
    return isinstance(claim.value, torch.Value) and prove(claim, _premises, _Claim.key, _memory())


def is_fixed(g: Context, value: Value) -> bool:
    return _holds(_Claim(value, is_of_shape=False))


def has_fixed_shape(g: Context, value: Value) -> bool:
    """Inference loses track of sizes even without a dynamic axis, as it does at a padding."""
    return _holds(_Claim(value, is_of_shape=True))


def _operands_of_number(value: Value) -> Iterable[Value] | None:
    node = value.node()
    if node.kind() in (*_SIZES, *_CONSTANTS):
        return []
    return inputs_of(node) if node.kind() in _ARITHMETIC else None


def is_made_of_sizes(g: Context, source: Value | None) -> bool:
    """Whether a value of the source graph is a size, or what arithmetic makes of sizes."""
    if source is None or source.node().kind() in _CONSTANTS:
        return False
    return prove(source, _operands_of_number, lambda each: (each.unique(), "number"), _memory())
