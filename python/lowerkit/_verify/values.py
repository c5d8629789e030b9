"""Reads the values in an exported program into facts, without changing them.

Symbolic sizes are only read as expressions: comparing them would add guards, and even printing one
lets its `ShapeEnv` rewrite its replacements.
"""

import dataclasses
import enum
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, safe_expand
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lowerkit._verify.facts import Facts

_PLAIN = (type(None), bool, int, float, complex, bytes, enum.Enum, torch.dtype, torch.device)
_MOST_BYTES_SHOWN = 64
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TENSOR_ATTRIBUTES = ("dtype", "device", "layout", "requires_grad", "is_leaf")
_TENSOR_FLAGS = ("is_conj", "is_neg", "is_inference")
# Addresses, and the count of all the code that FX has generated in this process.
_ACCIDENTS = re.compile(r"(?<= at 0x)[0-9a-fA-F]+|(?<=<eval_with_key>\.)\d+")


def name_of(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}.{definition.__qualname__}"


def resolved(expression: Any, shape_env: Any) -> Any:
    """The expression with the replacements that its `ShapeEnv` knows."""
    replacements, first = getattr(shape_env, "replacements", None), expression
    if not replacements or not isinstance(expression, sympy.Basic):
        return expression
    while (replaced := expression.xreplace(replacements)) != expression:
        expression = replaced
    return expression if expression is first else safe_expand(expression)


def _digest(tensor: torch.Tensor) -> str:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()[:16]


class Reader:
    """Reads the values of one program. What several places share is named by the first of them."""

    def __init__(self, *, is_lowered: bool = False) -> None:
        self.is_lowered = is_lowered  # by ExecuTorch
        self.shape_envs: dict[int, Any] = {}
        self._firsts: dict[object, tuple[str, object]] = {}
        self._sources: dict[int, Facts] = {}
        self._printed: dict[Any, str] = {}

    def first_place(self, value: object, place: str, key: object = None) -> str:
        # The entry keeps the value alive, so that no other gets its id.
        return self._firsts.setdefault(key or id(value), (place, value))[0]

    def read(self, value: Any, place: str) -> Facts:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, place)
        if isinstance(value, torch.fx.traceback.NodeSource):
            return self._source(value)
        if isinstance(value, torch.Size) or not isinstance(value, Mapping | list | tuple):
            return self._other(value, place)
        if isinstance(value, Mapping):
            parts = {f"[{self.text(key)}]": part for key, part in value.items()}
        else:
            names = getattr(value, "_fields", None) or [f"[{at}]" for at in range(len(value))]
            parts = dict(zip(names, value, strict=True))
        return self._parts(value, parts, place)

    def text(self, value: Any) -> str:
        """A small value in one line."""
        if isinstance(value, bytes) and len(value) > _MOST_BYTES_SHOWN:
            return f"{len(value):,} bytes with hash {hashlib.sha256(value).hexdigest()[:16]}"
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, torch.fx.Node):
            return f"%{value.name}"
        if isinstance(value, _SYMBOLIC):
            return self._symbolic(value)
        if isinstance(value, sympy.Basic):
            if value not in self._printed:
                self._printed[value] = str(value)
            return self._printed[value]
        if isinstance(value, torch.Size):
            return f"Size{self.text(tuple(value))}"
        if type(value) is tuple:
            return f"({', '.join(map(self.text, value))})"
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(self.text, value)))}}}"
        if isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        if isinstance(value, torch._ops.OperatorBase):
            return str(value)
        if isinstance(value, torch.nn.Module | torch.ScriptObject | ShapeEnv):
            return f"a {type(value).__name__}"
        if hasattr(value, "__qualname__"):
            return name_of(value)
        return _ACCIDENTS.sub("", repr(value))

    def _parts(self, value: object, parts: dict[str, Any], place: str) -> dict[str, Facts]:
        facts: dict[str, Facts] = {"type": name_of(type(value))}
        return facts | {name: self.read(part, f"{place} {name}") for name, part in parts.items()}

    def _other(self, value: Any, place: str) -> Facts:
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if not is_record or type(value).__module__.startswith("torch.utils."):  # these print well
            return self.text(value)
        fields = dataclasses.fields(value)
        return self._parts(value, {f.name: getattr(value, f.name, None) for f in fields}, place)

    def _symbolic(self, value: Any) -> str:
        node = value.node
        if not hasattr(node, "_expr"):  # the ragged size of a nested tensor, numbered by process
            return type(node).__name__
        if node.shape_env is not None:
            self.shape_envs.setdefault(id(node.shape_env), node.shape_env)
        expression = self.text(resolved(node._expr, node.shape_env))
        return f"{type(value).__name__}({expression}, hint {node._hint})"

    def _source(self, source: Any) -> Facts:
        """An entry of `from_node`, without the id of its graph, which is an address."""
        if id(source) not in self._sources:
            self.first_place(source, "")
            actions = "+".join(action.name for action in source.action)
            target = _ACCIDENTS.sub("", source.target)
            facts: dict[str, Facts] = {
                "node": f"{source.name} = {target}",
                "pass": f"{source.pass_name} ({actions})",
            }
            for at, ancestor in enumerate(source.from_node):
                facts[f"from_node[{at}]"] = self._source(ancestor)
            self._sources[id(source)] = facts
        return self._sources[id(source)]

    def _tensor(self, tensor: Any, place: str) -> Facts:
        facts: dict[str, Facts] = {"type": name_of(type(tensor))}
        facts["same object as"] = self.first_place(tensor, place)
        facts |= {name: str(getattr(tensor, name)) for name in _TENSOR_ATTRIBUTES}
        facts |= {name: str(getattr(tensor, name)()) for name in _TENSOR_FLAGS}
        facts["grad_fn"] = type(tensor.grad_fn).__name__
        if is_traceable_wrapper_subclass(tensor):
            facts["size"] = self.text(tensor.size())
            for name in tensor.__tensor_flatten__()[0]:
                facts[name] = self.read(getattr(tensor, name), f"{place} {name}")
            return facts
        if _functorch.is_functorch_wrapped_tensor(tensor):  # inside `vmap`, it has no storage
            facts["size"] = self.text(tensor.size())
            facts["wraps"] = self.read(_functorch.get_unwrapped(tensor), f"{place} wraps")
            return facts
        if tensor.is_nested:
            return facts
        facts["size"] = self.text(tensor.size())
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            facts["stride"] = self.text(tensor.stride())
            facts["offset"] = self.text(tensor.storage_offset())
            facts["storage size"] = self.text(storage.nbytes())
            facts["same storage as"] = self.first_place(storage, place, ("storage", storage._cdata))
            base = tensor._base
            facts["view of"] = "" if base is None else self.first_place(base, f"{place} base")
        if isinstance(tensor, FakeTensor):
            facts["same fake mode as"] = self.first_place(tensor.fake_mode, place)
            facts["constant"] = "" if tensor.constant is None else _digest(tensor.constant)
            if (shape_env := tensor.fake_mode.shape_env) is not None:
                self.shape_envs.setdefault(id(shape_env), shape_env)
        elif not tensor.is_meta:
            facts["elements"] = _digest(tensor)
        return facts
