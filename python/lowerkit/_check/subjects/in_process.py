"""The exports that Python itself runs: an ExportedProgram, and an NNAPI model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from lowerkit._check import closeness, eager, model_state, nesting
from lowerkit._check.outcomes import RefusedError, SubjectError, UncheckableError, in_brief
from lowerkit._check.sizes import UNBOUNDED, Ranges
from lowerkit._check.subjects import Slot, Subject


def interface_of(program: Any) -> tuple[list[Slot], Ranges]:
    """The user's inputs of an ExportedProgram, and the ranges of their sizes."""
    nodes = program.graph.find_nodes(op="placeholder")
    slots = []
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        value = node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT and isinstance(value, torch.Tensor):
            dims = [int(text) if text.isdigit() else text for text in map(str, value.shape)]
            slots.append(Slot(node.name, str(value.dtype).removeprefix("torch."), dims))
        elif spec.kind is InputKind.USER_INPUT:
            slots.append(Slot(node.name, "", None))
    ranges = {}
    for symbol, bounds in program.range_constraints.items():
        # torch traces each size as if it were 2 or more, and still takes 1.
        low = int(bounds.lower) if bounds.lower > 2 else 1
        ranges[str(symbol)] = low, int(min(bounds.upper, UNBOUNDED[1]))
    return slots, ranges


class ProgramSubject(Subject):
    def __init__(self, program: Any) -> None:
        slots, ranges = interface_of(program)
        super().__init__("the exported program", slots)
        self.ranges, self._spec = ranges, program.call_spec.in_spec
        self._module = program.module()

    def run(self, values: Sequence[Any]) -> list[tuple[str, Any]]:
        args, kwargs = pytree.tree_unflatten(list(map(nesting.copied, values)), self._spec)
        try:
            with model_state.left_as_it_was(self._module, as_eval=False, seed=0):
                return [("", x) for _, x in eager.results_in(self._module(*args, **kwargs))]
        except Exception as error:
            if str(error).startswith(("Guard failed", "Expected input at", "Runtime assertion")):
                raise RefusedError(f"the program refuses them: {error}") from None
            raise SubjectError(f"the program fails with {in_brief(error)}") from None


class NnapiSubject(Subject):
    def __init__(self, model: Any) -> None:
        from lowerkit.nnapi._simulator import device

        self._model, self._run = model, device.run
        slots = []
        for at, (dtype, shape) in enumerate(device.inputs_of(model)):
            dims = [size or f"flexible_{at}_{axis}" for axis, size in enumerate(shape)]
            slots.append(Slot(f"input_{at}", str(dtype).removeprefix("torch."), dims))
        precision = closeness.QUANTIZED if device.is_quantized(model) else ""
        super().__init__("lowerkit's NNAPI evaluator", slots, precision)

    def run(self, values: Sequence[Any]) -> list[tuple[str, Any]]:
        try:
            return [("", x) for _, x in eager.results_in(self._run(self._model, *values))]
        except (ValueError, TypeError) as error:
            if str(error).startswith("the model does not take"):
                raise RefusedError(str(error)) from None
            kind = UncheckableError if str(error).startswith("input ") else SubjectError
            raise kind(f"{self.runtime} fails: {error}") from None
