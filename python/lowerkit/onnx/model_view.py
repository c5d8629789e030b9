"""`helper.model`: a ModelProto with the methods of onnxruntime's OnnxModel."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from onnx import ModelProto

from lowerkit.onnx import protos
from lowerkit.onnx.storage import weights

# OnnxModel's attributes that an edit puts out of date.
_CACHES = ("all_graphs", "shape_infer_helper", "_dtype_dict", "_shape_dict")
_READ_ALL_WEIGHTS = (
    "convert_float_to_float16",
    "infer_runtime_shape",
    "remove_duplicated_initializer",
    "save_model_to_file",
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
    """It becomes an OnnxModel when it is first used as one, so onnxruntime is optional."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.origin: weights.Origin | None = None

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


def _after_loading(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: ModelView, *args: Any, **kwargs: Any) -> Any:
        if self.origin:
            weights.load_all(self.model)
        return method(self, *args, **kwargs)

    return wrapper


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

    methods = {n: _after_loading(getattr(base, n)) for n in _READ_ALL_WEIGHTS if hasattr(base, n)}
    methods |= {"get_initializer": get_initializer, "get_constant_value": get_constant_value}
    return type("OnnxModel", (ModelView, base), methods)
