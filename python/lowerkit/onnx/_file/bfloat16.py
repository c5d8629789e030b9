"""onnxruntime's CPU kernels move and cast bfloat16, but do no arithmetic in it."""

from onnx import ModelProto, TensorProto

from lowerkit.onnx._file import protos

_HAS_A_KERNEL = frozenset(
    "Cast CastLike Concat Constant Flatten Gather Identity Reshape Shape Size Slice Split Squeeze "  # noqa: SIM905
    "Transpose Unsqueeze".split()
)


def is_beyond_cpu_kernels(model: ModelProto) -> bool:
    """Whether another operator reads bfloat16, directly or through those."""
    wanted, graph = TensorProto.BFLOAT16, model.graph
    names = {tensor.name for tensor in graph.initializer if tensor.data_type == wanted}
    names.update(x.name for x in graph.input if x.type.tensor_type.elem_type == wanted)
    for node in protos.nodes_under(graph):
        if node.op_type in ("Cast", "Constant"):
            gives = any(wanted in (x.i, x.t.data_type) for x in node.attribute)
        elif node.op_type not in _HAS_A_KERNEL and not names.isdisjoint(node.input):
            return True
        else:
            read = node.input[1:2] if node.op_type == "CastLike" else node.input[:1]
            gives = node.op_type not in ("Shape", "Size") and not names.isdisjoint(read)
        names.update(node.output if gives else ())
    return False


def advice(path: str) -> str:
    return (
        "onnxruntime cannot compute in bfloat16 on a CPU; "
        f"`lowerkit edit {path} OUT.onnx --to float32` converts the model"
    )
