"""Hashes each of XNNPACK's weights where it is, and keeps no copy for the file."""

import hashlib
import inspect
import logging
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._weights import lazy_copies, tensor, torch_memory
from lowerkit._weights.lent_bytes import LentBytes


def _in_file_order(array: NDArray[Any], groups: int | None, *, to_nhwc: bool) -> NDArray[Any]:
    """A view. With `groups`, the first two axes change places within each group."""
    if groups is None:
        return np.moveaxis(array, 1, -1) if to_nhwc else array
    grouped = array.reshape(groups, -1, *array.shape[1:])
    return np.moveaxis(grouped, 1, -1) if to_nhwc else grouped.swapaxes(1, 2)


def _lasting_bytes(weight: torch.Tensor, groups: int | None, *, to_nhwc: bool) -> Any:
    """No later write to the weight changes them."""
    copy = lazy_copies.of_storage(weight)
    source = weight if copy is None else lazy_copies.upon(copy, weight)
    view = _in_file_order(torch_memory.as_array(source, pin=False), groups, to_nhwc=to_nhwc)
    array = tensor.to_numpy(view)
    if copy is None and np.may_share_memory(array, view):
        return array.tobytes()
    return LentBytes(array) if array.nbytes >= lazy_copies.MIN_BYTES else array.tobytes()


def _why_stock(weight: Any, quantization: Any, groups: int | None, *, to_nhwc: bool) -> str | None:
    is_plain = type(weight) in torch_memory.PLAIN_CLASSES and torch_memory.is_viewable(weight)
    if not is_plain or torch_memory.why_unreadable(weight) or not weight.numel():
        return "a weight that is no plain tensor"
    if quantization is not None and quantization.is_qc4w:
        return "a weight of 4 bits"
    fits_groups = groups is None or (weight.ndim > 1 and groups > 0 and not len(weight) % groups)
    if not fits_groups or (to_nhwc and weight.ndim != 4):
        return "a shape that stock refuses"
    if not weight.storage_offset() and weight.nbytes < weight.untyped_storage().nbytes():
        return "a weight at the start of a larger storage"  # which stock may write whole
    return None


def install(host: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        host,
        ["NodeVisitor.get_serialized_buffer_index"],
        {
            "256d3a823e": "executorch 1.4",
            "5273d78391": "executorch 1.5",
            "0d677f2cee": "executorch 1.6",
        },
    )
    names = inspect.unwrap(host.NodeVisitor.get_serialized_buffer_index).__code__.co_names
    kept_types = [getattr(torch, name) for name in ("float16", "bfloat16") if name in names]
    # Before executorch 1.6, stock writes from the start of a weight's storage.
    ignores_offset = "clone" not in names

    def store(visitor: Any, node: Any, graph: Any, data: bytes) -> int:
        key, index = hashlib.sha256(data).hexdigest(), len(graph.constant_data)
        graph.constant_data.append(host.ConstantDataOffset(host.UINT64_MAX, len(data), key))
        tag = (node.meta.get("custom") or {}).get("delegate_constant_tag")
        if tag is not None:
            note = "Adding constant data with name %s, key %s and external_tag %s to %s"
            logging.info(note, node.name, key, tag, "named_data_store")
        alignment = host.CONSTANT_TENSOR_ALIGNMENT
        visitor._named_data_store.add_named_data(key, data, alignment=alignment, external_tag=tag)
        return index

    def add(
        stock: Stock,
        visitor: Any,
        tensor: Any,
        xnn_graph: Any,
        vals_to_ids: Any,
        convert_to_nhwc: bool,
        swap_in_out_for_weights: bool,
        quant_params: Any,
        force_fp32: bool = False,
        groups: int = 1,
    ) -> Any:
        forms = convert_to_nhwc, swap_in_out_for_weights, quant_params, force_fp32, groups
        program, swapped = visitor.exported_program, groups if swap_in_out_for_weights else None
        node = tensor if quant_params is None else quant_params.q_input
        if not host.is_param_node(program, node) or (swapped is None and groups != 1):
            return stock(visitor, tensor, xnn_graph, vals_to_ids, *forms)
        weight = given = host.get_param_tensor(program, node)
        if reason := _why_stock(weight, quant_params, swapped, to_nhwc=convert_to_nhwc):
            patch.count_skipped_step(reason)
            return stock(visitor, tensor, xnn_graph, vals_to_ids, *forms)
        if quant_params is not None and not quant_params.is_dynamic:
            weight = quant_params.quantize_tensor(weight.contiguous())
        elif force_fp32 or weight.dtype not in kept_types:
            weight = weight.to(torch.float32)
        data = _lasting_bytes(weight, swapped, to_nhwc=convert_to_nhwc)
        is_as_stored = weight is given and weight.is_contiguous() and swapped is None
        if convert_to_nhwc:
            is_as_stored &= weight.is_contiguous(memory_format=torch.channels_last)
        if ignores_offset and is_as_stored and weight.storage_offset():
            patch.count_fix("xnnpack_offset")
        else:
            patch.count_step()
        return store(visitor, tensor, xnn_graph, data)

    patch.wrap(host.NodeVisitor, "get_serialized_buffer_index", add)
