"""Finds the matches of onnxscript's rewrite rules that would change a result.

Each guard gets a match that stock's rule has accepted, and says whether the rewrite is unsound.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

_RULES = "onnxscript.rewriter.rules."


def _array(value: Any) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _static(value: Any) -> tuple[int, ...] | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def _is_only_near_neutral(match: Any) -> bool:
    """Stock takes anything within 1e-8 of 0, or within 1e-5 of 1, for that number."""
    node = match.nodes[0]
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(node.op_type)
    others = [value for value in node.inputs if value is not match.bindings["x"]] or node.inputs
    return neutral is not None and _array(others[0]).item() != neutral


def _pairing(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[Any, ...]:
    """For each row of a product, the row and the matrix that it comes from."""
    left, right = left if len(left) > 1 else (1, *left), right if len(right) > 1 else (*right, 1)
    rows = np.arange(math.prod(left[:-1])).reshape(left[:-1])
    matrices = np.arange(math.prod(right[:-2])).reshape(*right[:-2], 1)
    return left[-1], right[-2:], *(x.tobytes() for x in np.broadcast_arrays(rows, matrices))


def _regroups_a_product(match: Any) -> bool:
    """Stock drops the reshapes around a MatMul if only the first and the last shapes fit."""
    product = match.nodes[0].inputs[0].producer()
    inner = [_static(value) for value in product.inputs]
    outer = [_static(match.bindings[name]) for name in ("input_a", "input_b")]
    try:
        return None in inner or _pairing(*inner) != _pairing(*outer)  # type: ignore[arg-type]
    except ValueError:  # the operands do not broadcast without their reshapes
        return True


def _cannot_hold_the_constant(match: Any) -> bool:
    number = match.bindings["scalar"].value.numpy().item()
    dtype = ir.DataType(match.bindings["dtype"].as_int())
    return bool(dtype.is_integer() and not dtype.min <= number <= dtype.max)


def _has_a_constant(match: Any) -> bool:
    """The rule for the default of zero also matches a node that states another number."""
    return "value" in match.nodes[1].attributes


def _infers_a_size_beside_zero(match: Any) -> bool:
    sizes = match.outputs[0].shape.dims
    return 0 in sizes and not all(isinstance(size, int) for size in sizes)


def _flattens_to_zero(match: Any) -> bool:
    """A Reshape copies a size where it is given 0."""
    shape = match.bindings["x"].shape
    return shape is not None and 0 in shape.dims


def _bounds(match: Any) -> list[Any]:
    arrays = (_array(value) for node in match.nodes for value in node.inputs[1:])
    return [array for array in arrays if array is not None]


def _has_nan(arrays: list[Any]) -> bool:
    return any((array != array).any() for array in arrays)


def _bounds_broadcast(match: Any) -> bool:
    """Unlike Clip, Min and Max give the rank of their bounds, and pass on a NaN among them."""
    shape, bounds = match.bindings["x"].shape, _bounds(match)
    return _has_nan(bounds) or max(bound.ndim for bound in bounds) > len(shape or ())


def _limits(node: Any) -> tuple[Any, Any]:
    if node.op_type == "Relu":
        return 0, math.inf
    low, high = (_array(value) for value in (*node.inputs[1:], None, None)[:2])
    return -math.inf if low is None else low.item(), math.inf if high is None else high.item()


def _ranges_are_apart(match: Any) -> bool:
    """In one Clip the upper bound wins, but of two the later lower bound does."""
    second, first = match.nodes
    (low, high), (first_low, first_high) = _limits(second), _limits(first)
    is_rounded = any(type(x) is int and abs(x) > 2**53 for x in (low, first_low))
    is_untyped = any(node.op_type == "Clip" and not node.inputs[0].dtype for node in match.nodes)
    return is_untyped or is_rounded or _has_nan(_bounds(match)) or first_high < min(low, high)


def _accumulates(match: Any) -> bool:
    return bool(match.nodes[0].attributes.get_string("reduction", "none") != "none")


def _halves_are_uneven(match: Any) -> bool:
    """Split gives the odd element to the first half, and the slices give it to the second."""
    size = match.bindings["x"].shape[-1]
    return bool(size % 2 or not size) or _is_read_too_early(match)


def _is_read_too_early(match: Any) -> bool:
    """The replacement goes after the first matched node, and a result may be read before that."""
    root = match.nodes[0]
    readers = {reader for value in match.outputs for reader in value.consumers()}
    readers.difference_update(match.nodes)
    return not readers.isdisjoint(itertools.takewhile(lambda node: node is not root, root.graph))


def _ignores_dilation(match: Any) -> bool:
    attributes = match.nodes[0].attributes
    is_same = attributes.get_string("auto_pad", "").startswith("SAME")
    return bool(is_same and any(step > 1 for step in attributes.get_ints("dilations", ())))


def _pads_with_another_zero(match: Any) -> bool:
    inputs = match.nodes[0].inputs
    if len(inputs) < 3 or inputs[2] is None:
        return False
    return (zero := _array(inputs[2])) is None or bool(zero.any())


def _is_unfit_batch_norm(match: Any) -> bool:
    """It uses the batch's statistics, or the fused weights would have another type."""
    norm, layer = match.nodes
    types = {value.const_value.dtype for value in (*norm.inputs[1:], *layer.inputs[1:])}
    is_training = norm.attributes.get_int("training_mode", 0)
    return bool(is_training) or len(types) > 1 or types == {ir.DataType.BFLOAT16}


def _broadcasts_to(value: Any, shape: Any) -> bool:
    if value.shape is None or shape is None or len(value.shape) > len(shape):
        return False
    pairs = zip(reversed(value.shape.dims), reversed(shape.dims), strict=False)
    return all(size in (1, whole) for size, whole in pairs)


def _is_no_rms_norm(match: Any) -> bool:
    shape = match.bindings["x"].shape
    [power] = [node for node in match.nodes if node.op_type == "Pow"]
    fits = all(_broadcasts_to(match.bindings[name], shape) for name in ("scale", "epsilon"))
    return not fits or _array(power.inputs[1]).item() != 2


def _angles_broadcast(match: Any) -> bool:
    """RotaryEmbedding needs an angle for each batch and position."""
    batch, _, length, width = match.bindings["x"].shape.dims
    angles = match.bindings["freqs"].shape
    return angles is None or angles.dims != (batch, length, width / 2)


def _moves_the_causal_mask(match: Any) -> bool:
    """With a cache among its inputs, Attention aligns the mask to the cache's end."""
    return bool(match.nodes[0].attributes.get_int("is_causal", 0)) or _is_read_too_early(match)


# By the class or function that writes a rule's replacement: the fix's name, and its guard.
GUARDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    name: (fix, guard)
    for names, fix, guard in [
        ("identity", "small_constant", _is_only_near_neutral),
        ("_matmul", "matmul_reshapes", _regroups_a_product),
        ("fused_cast_constant_of_shape", "cast_of_filled", _cannot_hold_the_constant),
        ("fused_cast_constant_of_shape_without_value", "cast_of_filled", _has_a_constant),
        ("MaterializeReshapeShape", "empty_reshape", _infers_a_size_beside_zero),
        ("Flatten2Reshape", "empty_reshape", _flattens_to_zero),
        ("FuseMaxMinToClip FuseMinMaxToClip", "min_max_fusion", _bounds_broadcast),
        (
            "FuseSuccessiveClip FuseSuccessiveClipRelu FuseSuccessiveReluClip",
            "clip_fusion",
            _ranges_are_apart,
        ),
        ("ScatterAllStatic", "scatter_accumulates", _accumulates),
        ("SlicesSplit", "slices_fusion", _halves_are_uneven),
        ("NormalizePadFormatConv NormalizePadFormatConvInteger", "conv_padding", _ignores_dilation),
        ("FuseConvIntegerPad", "conv_padding", _pads_with_another_zero),
        (
            "FuseBatchNormIntoConv FuseBatchNormIntoConvTranspose FuseBatchNormIntoGemm",
            "batch_norm_fusion",
            _is_unfit_batch_norm,
        ),
        ("RmsNormFusion", "rms_norm_fusion", _is_no_rms_norm),
        ("RotaryEmbedding23Fusion", "rotary_fusion", _angles_broadcast),
        ("OnnxGroupQueryAttention", "attention_fusion", _moves_the_causal_mask),
    ]
    for name in names.split()
}


def name_of(rule: Any) -> str | None:
    """None for a rule that is not onnxscript's."""
    function: Any = getattr(getattr(rule, "_replacement_pattern", None), "_function", None)
    owner = type(function.__self__) if hasattr(function, "__self__") else function
    is_stocks = getattr(owner, "__module__", "").startswith(_RULES)
    return owner.__name__ if is_stocks else None


def fix_against(rule: Any, match: Any) -> str | None:
    """The name of the fix that forbids this rewrite, if one does."""
    fix, guard = GUARDS.get(name_of(rule) or "", ("", None))
    return fix if guard is not None and guard(match) else None


def rename_clashes(rule: Any, graph: Any, replacement: Any) -> bool:
    """Stock lets a new initializer push out one of the same name, whoever else still reads that."""
    removed = set(replacement.match.nodes if rule.remove_nodes else ())
    initializers, has_renamed = getattr(graph, "initializers", {}), False
    for new in replacement.new_initializers:
        old = initializers.get(new.name)
        if old is not None and (old.is_graph_output() or not removed.issuperset(old.consumers())):
            names = (f"{new.name}_{number}" for number in itertools.count(1))
            new.name = next(name for name in names if name not in initializers)
            has_renamed = True
    return has_renamed
