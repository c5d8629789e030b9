"""Runs a model and then puts back all that the run has changed."""

import collections
import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lowerkit._check.nesting import DEEPEST_OBJECT, is_holder
from lowerkit._tracing.operators import written_arguments

_CONTAINERS = dict, list, set, collections.deque


def _storage_of(value: object) -> Any:
    is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.untyped_storage() if is_plain and torch._C._has_storage(value) else None  # type: ignore[attr-defined]


class _WriteGuard(TorchDispatchMode):  # type: ignore[misc]
    """Copies a storage that is older than the run before the first write to it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._new: set[int] = set()
        self.saved: dict[int, tuple[Any, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take seconds to import it

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        for at, name in written_arguments(func) if schema else ():
            for tensor in pytree.tree_leaves(args[at] if at < len(args) else kwargs.get(name)):
                storage = _storage_of(tensor)
                if storage is not None and storage._cdata not in self._new:
                    self._new.add(storage._cdata)
                    self.saved[storage._cdata] = storage, storage.clone()
        result = func(*args, **kwargs)
        if (storage := _storage_of(result)) is not None:
            given = map(_storage_of, pytree.tree_leaves((args, kwargs)))
            if all(other is None or other._cdata != storage._cdata for other in given):
                self._new.add(storage._cdata)
        return result


class _Attributes:
    """The containers, tensors and generators that a model holds, as they were."""

    def __init__(self, model: Any) -> None:
        self._undo: list[Callable[[], object]] = []
        seen, pending = set(), [(model, 0)]
        while pending:
            value, depth = pending.pop()
            if not isinstance(value, str | int | float) and id(value) not in seen:
                seen.add(id(value))
                pending += self._note(value, depth)

    def _note(self, value: Any, depth: int) -> list[tuple[Any, int]]:
        if isinstance(value, torch.Generator):
            state = value.get_state()
            self._undo.append(lambda: value.set_state(state))
        elif _storage_of(value) is not None:
            data = value.data
            self._undo.append(lambda: _point_back(value, data))
        elif isinstance(value, torch.nn.Module):
            return [(vars(value), 0)]
        elif isinstance(value, (*_CONTAINERS, tuple)):
            items = list(value.items() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self._undo.append(lambda: _refill(value, items))
            return [(x, depth) for x in (value.values() if isinstance(value, dict) else items)]
        elif depth < DEEPEST_OBJECT and is_holder(value):
            return [(vars(value), depth + 1)]
        return []

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def _point_back(tensor: Any, data: Any) -> None:
    def layout(x: Any) -> tuple[Any, ...]:
        return x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride(), x.dtype

    if layout(tensor) != layout(data):
        tensor.data = data


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        now, old = [*container, *container.values()], [x[at] for at in (0, 1) for x in items]
    else:
        now, old = list(container), items
    if list(map(id, now)) != list(map(id, old)):
        container.clear()
        if isinstance(container, dict):
            for key, value in items:  # not `update`, with which a Counter would count the pairs
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


def _generators() -> list[Any]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


def random_state() -> list[Any]:
    """That of torch, NumPy and Python, in a form that can be compared."""
    of_numpy = [np.asarray(part).tobytes() for part in np.random.get_state()]
    return [*(x.get_state().tolist() for x in _generators()), of_numpy, random.getstate()]


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in _generators():
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        yield


def modules_of(model: Any) -> list[tuple[str, Any]]:
    return list(model.named_modules()) if isinstance(model, torch.nn.Module) else []


@contextlib.contextmanager
def left_as_it_was(model: Any, *, as_eval: bool, seed: int) -> Iterator[None]:
    """A block in which to call the model, with no gradients and with seeded random numbers."""
    guard = _WriteGuard()
    with contextlib.ExitStack() as stack:
        stack.callback(_Attributes(model).restore)
        stack.enter_context(_seeded(seed))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fused encoder gives zeros for padding, and no exporter traces it.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        # Not `eval()`, in which some layers change their weights.
        for _, module in modules_of(model) if as_eval else ():
            if getattr(module, "training", False):
                stack.callback(setattr, module, "training", True)
                module.training = False
        try:
            with guard:
                yield
        finally:
            for storage, saved in guard.saved.values():
                if storage.size() == saved.size():
                    storage.copy_(saved)
                else:
                    storage[: saved.size()].copy_(saved)
