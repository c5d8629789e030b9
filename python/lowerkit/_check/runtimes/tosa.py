"""A `.pte` with TOSA delegates, for which ExecuTorch's runtime has no backend.

The reference model runs each delegate, and torch runs the operators between them.
"""

import functools
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lowerkit._check.outcomes import SubjectError, UncheckableError
from lowerkit._check.runtimes.process import last_words
from lowerkit._weights.tensor import to_numpy

_BACKEND = "TOSABackend"


def _kind(message: object) -> str:
    return type(message).__name__


def _in_memory_order(tensor: Any) -> Any:
    array = to_numpy(tensor, tensor.dim_order())
    return array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array


class Method:
    def __init__(self, program: Any, plan: Any) -> None:
        self._program, self._plan = program, plan

    @classmethod
    def if_delegated(cls, path: str, name: str) -> Self | None:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            # The header gives the size of the program's own tables, which name its backends.
            end = int.from_bytes(data[16:24], "little") if data[8:10] == b"eh" else len(data)
            if data.find(_BACKEND.encode(), 0, end) < 0:
                return None
        from executorch.exir._serialize._program import deserialize_pte_binary

        program = deserialize_pte_binary(Path(path).read_bytes()).program
        plan = next(plan for plan in program.execution_plan if plan.name == name)
        return cls(program, plan) if any(x.id == _BACKEND for x in plan.delegates) else None

    def _tensor(self, spec: Any) -> Any:
        from executorch.exir.tensor import get_scalar_type

        tensor = torch.empty_permuted(
            spec.sizes, spec.dim_order, dtype=get_scalar_type(spec.scalar_type)
        )
        if spec.extra_tensor_info and spec.extra_tensor_info.location:
            raise UncheckableError("it has TOSA delegates, and weights in a data file")
        if spec.data_buffer_idx and spec.allocation_info:
            raise UncheckableError("it has TOSA delegates, and a buffer that it writes to")
        if spec.data_buffer_idx:
            _fill(
                tensor, self._program.constant_buffer[spec.data_buffer_idx].storage[: tensor.nbytes]
            )
        return tensor if spec.data_buffer_idx else tensor.zero_()

    def _value(self, index: int, values: dict[int, Any]) -> Any:
        if index not in values and index >= 0:
            entry = self._plan.values[index].val
            if _kind(entry) == "Tensor":
                values[index] = self._tensor(entry)
            elif _kind(entry) in ("IntList", "TensorList", "OptionalTensorList"):
                return [self._value(item, values) for item in entry.items]
            else:
                value = next(iter(vars(entry).values()), None)
                values[index] = float(value) if _kind(entry) == "Double" else value  # type: ignore[arg-type]
        return values.get(index)

    def _call_kernel(self, call: Any, arguments: list[Any]) -> None:
        from executorch.exir.tensor import get_scalar_type

        entry = self._plan.operators[call.op_index]
        name = [*entry.name.split("::"), entry.overload or "default"]
        if entry.name == "executorch_prim::et_view":
            arguments[2].copy_(arguments[0].reshape(arguments[1]))
            return
        kernel = functools.reduce(getattr, name, torch.ops)
        named = {}
        for parameter, value in zip(kernel._schema.arguments, arguments, strict=False):
            is_dtype = "ScalarType" in str(parameter.real_type) and value is not None
            named[parameter.name] = get_scalar_type(value) if is_dtype else value
        kernel(**named)

    def _call_delegate(self, call: Any, arguments: list[Any]) -> None:
        import tosa_reference_model
        from tosa.TosaGraph import TosaGraph

        delegate = self._plan.delegates[call.delegate_index]
        if delegate.id != _BACKEND:
            raise UncheckableError(f"it has delegates for both TOSA and {delegate.id}")
        graph = bytes(self._program.backend_delegate_data[delegate.processed.index].data)
        count = TosaGraph.GetRootAs(graph, 0).Regions(0).Blocks(0).InputsLength()
        inputs = list(map(_in_memory_order, arguments[:count]))
        results, status = tosa_reference_model.run(
            graph, inputs, initialize_variable_tensor_from_numpy=1
        )
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise SubjectError(f"the TOSA reference model gives {status.name}. {last_words()}")
        for result, tensor in zip(results, arguments[count:], strict=True):
            _fill(tensor, result.tobytes())

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._plan.inputs, inputs, strict=True))
        for index, given in values.items():
            if list(getattr(given, "shape", ())) != getattr(
                self._plan.values[index].val, "sizes", []
            ):
                raise UncheckableError("the TOSA reference model runs only static sizes")
        runners = {"KernelCall": self._call_kernel, "DelegateCall": self._call_delegate}
        for instruction in self._plan.chains[0].instructions:
            call = instruction.instr_args
            if _kind(call) in runners:
                runners[_kind(call)](call, [self._value(index, values) for index in call.args])
            elif _kind(call) != "FreeCall":
                raise UncheckableError("it has control flow outside its TOSA delegates")
        return [self._value(index, values) for index in self._plan.outputs]


def _fill(tensor: Any, raw: bytes) -> None:
    if len(raw) != tensor.nbytes:
        raise SubjectError(f"a TOSA delegate gives {len(raw):,} bytes for {tensor.nbytes:,}")
    if raw:
        flat = tensor.permute(tensor.dim_order()).reshape(-1).view(torch.uint8)
        flat.numpy()[:] = np.frombuffer(raw, np.uint8)
