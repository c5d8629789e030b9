"""Has `infer_shapes` and `infer_shapes_path` work on a skeleton."""

from types import ModuleType

from lowerkit._hooks.contract import Patch, require_parameters
from lowerkit._hooks.onnx_io import require_protobuf, serve


def install(host: ModuleType, patch: Patch) -> None:
    require_protobuf()
    inference = host.shape_inference
    require_parameters(inference.infer_shapes, "model")
    require_parameters(inference.infer_shapes_path, "model_path", "output_path")
    serve(patch, inference, "infer_shapes", "inference.infer")
    serve(patch, inference, "infer_shapes_path", "inference.infer_path")
