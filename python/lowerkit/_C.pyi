from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowerkit._weights.stream import Segment

CPU_TIER: str

def copy(
    array: NDArray[Any],
    destination: NDArray[Any] | np.dtype[Any],
    cast: int | None,
    threads: int,
    /,
) -> NDArray[Any]:
    """Copy into C order: into a contiguous array, or into a new one of the given type."""

def permute_small(
    capsule: object,
    order: object,
    dtype: np.dtype[Any],
    storage: object,
    storage_bytes: int,
    storage_offset: int,
    /,
) -> NDArray[Any] | None:
    """A view or a small copy of a DLPack tensor, or None. A view has `storage` for its base."""

def reach(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, /) -> int:
    """How many elements of its storage a torch tensor needs."""

def checksum(array: NDArray[Any], seed: int, /) -> int:
    """Of a contiguous array's bytes. The result can be the seed for the next array."""

def segment_size(segment: Segment, /) -> int: ...
def write(
    sink: int | Callable[[bytes], object],
    segments: Iterable[Segment],
    progress: Callable[[int], object] | None,
    threads: int,
    /,
) -> int:
    """Stream to a file descriptor or a function. Returns the bytes written."""

class Lender:
    """Its buffer is that of its `memory`."""

    memory: memoryview
    def __buffer__(self, flags: int, /) -> memoryview: ...

def reserve(descriptor: int, size: int, /) -> None: ...
def join(segments: Iterable[Segment], size: int, threads: int, /) -> bytes: ...
def onnx_splice(
    skeleton: bytes,
    marker: bytes,
    fills: tuple[tuple[bytes | None, int, bytes | None, int, int], ...],
    /,
) -> tuple[bytes, list[tuple[int, int]]]:
    """Turn stubs into tensors. A fill is (dims as int64s, size, location, offset, field).

    Returns the model without its raw data, and the (offset, fill index) of each hole.
    """

def tosa_splice(
    skeleton: bytes, marker: bytes, sizes: tuple[int, ...], /
) -> tuple[bytes, list[tuple[int, int, int]]]:
    """The skeleton with offsets that suit these sizes, and each stub's (start, end, index)."""

def onnx_scan(
    descriptor: int, size: int, marker: bytes, smallest: int, largest: int = -1, /
) -> bytes:
    """The model in a file, with a stub for all numbers that take `smallest` bytes or more.

    A stub's raw_data is the marker, then its field's number, offset and size as uint64s.
    With `largest`, it is an OverflowError to keep more bytes than that, and a ValueError if a
    parser might read the skeleton in another way than the file.
    """

def opset_host(parts: Mapping[str, object], /) -> object:
    """The `host` of the two functions below, from the parts in csrc/python/opset/lowering.h."""

def opset_add_node(
    host: object,
    g: object,
    name: str,
    inputs: tuple[Any, ...],
    outputs: int,
    attributes: dict[str, Any],
    /,
) -> Any:
    """Stock's g.op."""

def opset_lower(
    host: object,
    g: object,
    operator: str,
    arguments: tuple[Any, ...],
    fired: list[tuple[str, str]] = ...,
    /,
) -> Any:
    """Run an operator's rules. `fired` takes the procedure and the title of each that matched."""

def opset_find(versions: dict[int, Any], opset: int, base_opset: int, /) -> Any:
    """The function that serves an opset, of those registered by version, or None."""

def opset_tables() -> tuple[list[Any], list[Any], int]:
    """The operators, the procedures, and the most names that a rule may bind."""

def fix_list() -> list[tuple[str, str, str]]:
    """The name, the operators and stock's fault of each fix of the default exporter, in order."""

def fix_apply(
    number: int, emitter: object, arguments: dict[str, Any], fired: list[tuple[str, str]] = ..., /
) -> Any:
    """The results of this fix for a call, or None if its guard does not hold."""

def fix_tables() -> tuple[list[Any], list[Any]]:
    """The body and the guard of each fix, and the procedures that they use."""

def nnapi_lower(
    values: tuple[object, ...],
    inputs: tuple[tuple[tuple[int, ...], int, float, int, bool], ...],
    nodes: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...],
    result: int,
    threads: int,
    /,
) -> tuple[
    tuple[tuple[int, int, str], ...],
    tuple[
        bytes,
        tuple[Any, ...],
        str,
        tuple[tuple[tuple[str, ...], int, float, int, int], ...],
    ]
    | None,
]:
    """Lower the records of lowerkit.nnapi._convert.records, whose result is in the slot `result`.

    Returns the problems, each as (input 0, node 1 or output 2; its index; the cause). If there are
    none, it also returns the blob, the weights, the script, and the outputs as (sizes, type, scale,
    zero point, dim order). A weight is a record's own tensor, or else (a new array or that tensor,
    shape, strides, type, scale, zero point).
    """

def ir_host(parts: Mapping[str, object], /) -> object:
    """The `host` of the four functions below, from the parts in csrc/python/ir/encoder.h.

    They read only plain objects of onnx_ir, and give None for the others.
    """

def ir_value_key(host: object, value: Any, /) -> bytes | None:
    """The type and shape of a value that is no constant."""

def ir_node_key(host: object, most: int, node: Any, symbols: dict[Any, Any], /) -> bytes | None:
    """The operator, the attributes, and each operand's type, shape and entry in `symbols`.

    It has the data of each constant input of up to `most` elements, and no names.
    """

def ir_initializer(host: object, value: Any, array: Any, is_input: bool, /) -> bytes | None:
    """The fields of a GraphProto for an initializer that has this array's values."""

def ir_value_info(host: object, value: Any, /) -> bytes | None:
    """A ValueInfoProto."""

def ir_graph_nodes(host: object, nodes: tuple[Any, ...], start: int, /) -> tuple[bytes, int]:
    """A GraphProto of some nodes from `start` on, and the index of the first that it lacks."""

def map_host(parts: Mapping[str, object], /) -> object:
    """The `host` of the three functions below, from the parts in csrc/python/map/host.h."""

def map_rows(
    host: object,
    f: Callable[..., Any],
    xs: Any,
    args: tuple[Any, ...],
    spread: bool,
    count: int,
    /,
) -> Any:
    """The stacked `f(row, *args)`, or `f(*row, *args)` with `spread`.

    With a count of 0, NotImplemented unless xs holds plain tensors of one leading size above 0.
    """

def map_stack(host: object, trees: tuple[Any, ...], /) -> Any: ...
def map_flatten(host: object, tree: Any, /) -> tuple[list[Any], tuple[Any, ...]]:
    """The leaves and the layout."""

def size_host(parts: Mapping[str, object], /) -> object:
    """The `host` of a SizeMethod, from the parts in csrc/python/tracing/sizes.c."""

class SizeMethod:
    """A method of SymNode that remembers what `stock` gave, for as long as an export lasts.

    `kind` is a `Kind` of lowerkit._tracing.sizes. `operation` is what the tracer records for
    arithmetic, or `bool` for a question whose answer is yes or no.
    """

    def __new__(
        cls, host: object, stock: Callable[..., Any], kind: int, operation: object, /
    ) -> SizeMethod: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def key_host(parts: Mapping[str, object], /) -> object:
    """The `host` of call_key, from the parts in csrc/python/tracing/keys.c."""

def call_key(
    host: object,
    interned: dict[Any, Any],
    arguments: object,
    env: Mapping[Any, Any] | None,
    tracked: dict[Any, Any] | None,
    /,
) -> tuple[bytes | None, list[Any]]:
    """The key of these nested arguments, and their operands, each once.

    With `env`, nodes stand for their values in it. Without, the tensors are fake ones. If an
    argument can have no key, the result is None and a list of that argument.
    """

def argument_host(parts: Mapping[str, object], /) -> object:
    """The `host` of the next two, from the parts in csrc/python/tracing/arguments.c."""

def are_plain(host: object, args: object, kwargs: object, /) -> bool:
    """Whether these hold only nodes and plain values."""

def split_values(host: object, value_type: type, proxy_name: str, arguments: object, /) -> Any:
    """The arguments with each value's data, and with its node; or None if they are not plain."""

def take_name(
    reserved: dict[str, Any], used: set[str], counts: dict[str, int], candidate: object, /
) -> str | None:
    """Takes a name in an FX namespace's tables, or gives None if it is no plain identifier."""

def take_names(
    namespace: object, used: set[str], counts: dict[str, int], bases: tuple[str, ...], /
) -> Any:
    """Takes the next name for each base in an FX namespace, and returns the last."""
