"""`helper.model`: a ModelProto with the methods of onnxruntime's OnnxModel."""

import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

from onnx import ModelProto, TensorProto

from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import protos

# OnnxModel's attributes that an edit puts out of date.
_CACHES = ("all_graphs", "shape_infer_helper", "_dtype_dict", "_shape_dict")
# Its methods that read every weight of their model, or the protos that they are given.
_READERS = (
    "convert_float_to_float16",
    "has_same_value",
    "infer_runtime_shape",
    "remove_duplicated_initializer",
    "save",
    "save_model_to_file",
    "to_data_hash",
)


class _FieldAndMethod:
    """OnnxModel has `graph()` and `functions()`, but Phi2PreProcessor reads them as fields."""

    _field: Any
    _result: Any

    def __init__(self, field: Any, result: Any) -> None:
        vars(self).update(_field=field, _result=result)

    def __call__(self) -> Any:
        return self._result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._field, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._field, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._field

    def __len__(self) -> int:
        return len(self._field)

    def __bool__(self) -> bool:
        return bool(self._field)

    def __getitem__(self, index: Any) -> Any:
        return self._field[index]


class ModelView:
    """Holds a ModelProto, and becomes an OnnxModel when it is first used as one.

    So onnxruntime is needed only by those who call its methods.
    """

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.origin = weights.origin_of(model)

    @property
    def graph(self) -> Any:
        return _FieldAndMethod(self.model.graph, self.model.graph)

    @property
    def functions(self) -> Any:
        return _FieldAndMethod(self.model.functions, [self.model.functions[:]])

    def become(self, onnx_model: type) -> None:
        self.__class__ = _joined(onnx_model)
        onnx_model.__init__(self, self.model)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        if type(self) is not ModelView or name.startswith("__") or name in ("model", "origin"):
            raise AttributeError(f"'OnnxModel' object has no attribute {name!r}")
        try:
            host = importlib.import_module("onnxruntime.transformers.onnx_model")
        except ImportError as error:
            raise AttributeError(f"helper.model.{name} needs onnxruntime: {error}") from None
        self.become(host.OnnxModel)
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelView, (self.model,)


def forget_caches(view: object) -> None:
    vars(view).update(dict.fromkeys(vars(view).keys() & _CACHES))


def _after_loading(base: type, name: str) -> object:
    method = getattr(base, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for given in (*args, *kwargs.values()):
            if isinstance(given, TensorProto):
                weights.load_tensor(given)
            elif isinstance(given, ModelProto | ModelView):
                weights.load_all(given.model if isinstance(given, ModelView) else given)
        return method(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(base, name), staticmethod)
    return staticmethod(wrapper) if is_static else wrapper


@functools.cache
def _joined(base: Any) -> type[ModelView]:
    """OnnxModel knows nothing of weights on disk, so each is fetched before it can be read."""

    def get_initializer(self: ModelView, name: str) -> Any:
        if (tensor := base.get_initializer(self, name)) is not None and self.origin:
            weights.load_tensor(tensor)
        return tensor

    def get_constant_value(self: ModelView, output_name: str) -> Any:
        for node in protos.nodes_under(self.model.graph) if self.origin else ():
            for attribute in node.attribute if output_name in node.output else ():
                weights.load_tensor(attribute.t)
        return base.get_constant_value(self, output_name)

    methods = {name: _after_loading(base, name) for name in _READERS if hasattr(base, name)}
    methods |= {"get_initializer": get_initializer, "get_constant_value": get_constant_value}
    return type("OnnxModel", (ModelView, base), methods)
