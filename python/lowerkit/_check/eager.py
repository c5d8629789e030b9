"""The reference of `check`: the model itself, run by eager PyTorch."""

import contextlib
import linecache
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from lowerkit._check import closeness, locating, model_state, nesting
from lowerkit._check.nesting import Inputs
from lowerkit._check.outcomes import RefusedError, in_brief
from lowerkit._check.report import Fault
from lowerkit._frames import PACKAGE
from lowerkit._weights.tensor import to_numpy

# So many runs with other seeds must agree, before a model that draws numbers counts as steady.
_SEEDS = 16
_LIBRARIES = PACKAGE, os.path.dirname(torch.__file__) + os.sep
_REARRANGING = ("contiguous", "clone", "reshape", "expand", "repeat", "flatten", "to", "cat")

# A name, and an array or a Python number.
Results = list[tuple[str, Any]]


def as_array(tensor: Any) -> NDArray[Any]:
    """A copy of the values, as ONNX holds them: a complex number is a pair."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    # torch makes the copy: a storage that NumPy has viewed can never be resized again.
    return to_numpy(tensor.dequantize() if tensor.is_quantized else tensor.detach().clone())


def results_in(returned: Any) -> Results:
    return [
        (name or "output", leaf if isinstance(leaf, nesting.SCALARS) else as_array(leaf))
        for name, leaf in nesting.leaves(returned)
        if isinstance(leaf, (torch.Tensor, *nesting.SCALARS))
    ]


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Notes each result of a run, with the module and the line that made it."""

    def __init__(self, model: Any, inputs: list[Any]) -> None:
        super().__init__()
        self._model = model
        self._names = {id(module): name for name, module in model_state.modules_of(model)}
        self.steps: list[locating.Step] = []
        self.makers = WeakIdKeyDictionary()
        self._fed: set[int] = set()  # the steps that depend on an input's values
        for tensor in inputs:
            self._add(tensor, [], self._place("an input"), is_fed=True, computes=False)

    def _place(self, operation: str) -> Fault:
        frame: FrameType | None = sys._getframe(1)
        module, line = None, None
        while frame is not None and frame.f_code is not Eager._calling.__code__:
            if line is None and not frame.f_code.co_filename.startswith(_LIBRARIES):
                line = frame.f_code.co_filename, frame.f_lineno
            if module is None and id(frame.f_locals.get("self")) in self._names:
                module = frame.f_locals["self"]
                if line is None:  # a layer of torch's, which may have no caller but torch's
                    inner = frame.f_code.co_filename, frame.f_lineno
            if module is not None and line is not None:
                break
            frame = frame.f_back
        line = line or (inner if module is not None else None)
        module = self._model if module is None else module
        source = (f"{line[0]}:{line[1]}", linecache.getline(*line).strip()) if line else ("", "")
        return Fault(self._names.get(id(module), ""), type(module).__name__, operation, *source)

    def _add(
        self, tensor: Any, sources: list[int], place: Fault, *, is_fed: bool, computes: bool
    ) -> None:
        self.makers[tensor] = len(self.steps)
        if is_fed:
            self._fed.add(len(self.steps))
        result = None
        with contextlib.suppress(Exception):  # it has no values of its own, as under vmap
            result = locating.sketch(as_array(tensor))
        self.steps.append(locating.Step(sources, result, place, computes))

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors((args, kwargs))
        sources = [self.makers[tensor] for tensor in given if tensor in self.makers]
        returned = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", str(func))
        is_fed = not self._fed.isdisjoint(sources)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        writes |= name.startswith("__i") or bool(kwargs and kwargs.get("inplace"))
        for tensor in given[:1] if name == "__setitem__" else _tensors(returned):
            if not writes and any(tensor is each for each in given):
                continue
            moves = not writes and (name in _REARRANGING or tensor._base in _Same(given))
            place = self._place(name.strip("_"))
            self._add(tensor, sources, place, is_fed=is_fed, computes=is_fed and not moves)
            if writes and (base := tensor._base) is not None:
                earlier = [self.makers[x] for x in (tensor, base) if x in self.makers]
                self._add(base, earlier, place, is_fed=is_fed, computes=False)
        return returned


class _Same:
    """Holds the tensors that these are, or are views of."""

    def __init__(self, tensors: list[Any]) -> None:
        self._ids = {id(x if x._base is None else x._base) for x in tensors}

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._ids


class Eager:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.as_eval = True
        self.has_drawn = False
        modules = [module for _, module in model_state.modules_of(model)]
        self.is_training = any(getattr(module, "training", False) for module in modules)
        types = {str(x.dtype).removeprefix("torch.") for m in modules[:1] for x in m.parameters()}
        self.precision = closeness.coarsest([*types, *map(_precision_of, modules)])

    def _calling(self, call: tuple[Any, Any]) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.model(*call[0], **call[1])
        except Exception as error:
            raise RefusedError(f"eager PyTorch fails with {in_brief(error)}") from None

    @contextlib.contextmanager
    def _running(self, seed: int = 0) -> Iterator[None]:
        with model_state.left_as_it_was(self.model, as_eval=self.as_eval, seed=seed):
            before = model_state.random_state()
            yield
            self.has_drawn |= model_state.random_state() != before

    def run(self, inputs: Inputs, changes: Mapping[str, Any], seed: int = 0) -> Results:
        with self._running(seed):
            return results_in(self._calling(inputs.call(changes)))

    def is_steady(self, inputs: Inputs, changes: Mapping[str, Any], results: Results) -> bool:
        """Whether more runs give these results again."""
        for seed in range(1, _SEEDS if self.has_drawn else 2):
            again = self.run(inputs, changes, seed)
            if _contents(again) != _contents(results):
                return False
        return True

    def record(self, inputs: Inputs, changes: Mapping[str, Any]) -> locating.Run:
        call = inputs.call(changes)
        with self._running():
            recorder = _Recorder(self.model, _tensors([x for _, x in nesting.leaves(call)]))
            with recorder:
                returned = self._calling(call)
        leaves = [leaf for _, leaf in nesting.leaves(returned)]
        outputs = [recorder.makers.get(tensor) for tensor in _tensors(leaves)]
        return locating.Run(recorder.steps, outputs)


def _contents(results: Results) -> list[bytes]:
    return [np.asarray(value).tobytes() for _, value in results]


def _precision_of(module: Any) -> str:
    homes = [type(module).__module__]
    if isinstance(module, torch.jit.ScriptModule):
        homes.append(module._c.qualified_name.removeprefix("__torch__."))
    # Other packages use the word for float layers too, such as a vector quantizer.
    words = [home for home in homes if home.startswith(("torch.", "torchao.", "executorch."))]
    if isinstance(module, torch.fx.GraphModule):
        words += (str(node.target) for node in module.graph.nodes if node.op == "call_function")
    return closeness.QUANTIZED if any("quantize" in word for word in words) else ""
