"""The results of operators on fake tensors, for calls that torch's own cache has answered.

That cache spends most of a hit on its key, and on checking the sizes of the result again. This
table stands in front of it, and learns only from its hits, so it gives what a hit gives.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from lowerkit._tracing import layouts
from lowerkit._tracing.fakes import FakeMaker, Storage, copy_of_size
from lowerkit._tracing.keys import key_writer
from lowerkit._tracing.layouts import Geometry
from lowerkit._tracing.operators import QUANTIZING, without_scaling
from lowerkit._tracing.plans import Register
from lowerkit._tracing.premises import Premises
from lowerkit._tracing.sizes import SizeTable, proxy_mode
from lowerkit._tracing.unrepeatable import UnrepeatableError

# torch's cache passes over this operator, which ends each `linear` on a batch. It only views its
# argument, so we learn it too. What that argument has computed is then part of the key.
_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


class _NewTensor(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    dims: tuple[Any, ...]  # numbers, registers of operands, and the fields of new sizes
    storage_size: Any
    view_of: int | None
    geometry: Geometry
    yes: Any  # a true SymNode, if the tensor knows that it is contiguous


class _Result(NamedTuple):
    items: tuple[_NewTensor | Register | None, ...]
    is_tuple: bool


def _cache_counts() -> tuple[int, int, int]:
    mode = FakeTensorMode
    return mode.cache_hits, mode.cache_misses, sum(mode.cache_bypasses.values())


class FakeResults:
    """One export's table, for one fake mode."""

    def __init__(self, mode: Any, sizes: SizeTable, count: Callable[[], None]) -> None:
        self._mode, self._sizes, self._count = mode, sizes, count
        self._maker = FakeMaker(mode, sizes)
        self._key_of = key_writer()
        self._premises = Premises(mode.shape_env, sizes)
        # With each result, the objects that its key names by address.
        self._results: dict[tuple[Any, ...], tuple[_Result | None, Any, Any]] = {}

    def dispatch(self, stock: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        mode, call = self._mode, (without_scaling(func, args), kwargs)
        arguments, operands = self._key_of(call, None, None)
        if arguments is None or proxy_mode() is not None:
            return stock(mode, func, types, args, kwargs)
        surroundings = self._surroundings(func, args)
        premises = self._premises.of(arguments, operands)
        key = arguments, id(func), premises, surroundings
        if (known := self._results.get(key)) is not None:
            if known[0] is None:
                return stock(mode, func, types, args, kwargs)
            self._count()
            return self._give(known[0], operands)
        (hits, misses, bypasses), before = _cache_counts(), (self._state(), surroundings)
        result = stock(mode, func, types, args, kwargs)
        counts = _cache_counts()
        if counts[1] == misses and before == (self._state(), self._surroundings(func, args)):
            repeats = counts == (hits + 1, misses, bypasses)
            repeats |= func is _UNSAFE_VIEW or id(func) in QUANTIZING
            # A view can enlarge its argument's storage.
            repeats &= self._key_of(call, None, None)[0] == arguments
            settings = mode.shape_env and mode.shape_env.settings
            self._results[key] = self._learn(result, operands) if repeats else None, func, settings
        return result

    def _state(self) -> Any:
        return self._mode.shape_env and self._sizes.state(self._mode.shape_env)

    def _surroundings(self, func: Any, args: Any) -> tuple[Any, ...]:
        """All else that a result depends on."""
        shape_env, computed = self._mode.shape_env, None
        if func is _UNSAFE_VIEW:
            args[0].numel()  # each view begins with this
            computed = layouts.read_geometry(args[0], [], self._sizes).answered
        return (
            shape_env and id(shape_env.settings),
            torch.get_default_dtype(),
            torch._C._get_default_device(),
            torch.is_inference_mode_enabled(),
            computed,
        )

    def _give(self, result: _Result, operands: list[Any]) -> Any:
        with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
            made = [
                self._build(item, operands)
                if isinstance(item, _NewTensor)
                else (None if item is None else operands[item])
                for item in result.items
            ]
        return tuple(made) if result.is_tuple else made[0]

    def _build(self, plan: _NewTensor, operands: list[Any]) -> torch.Tensor:
        dims = [
            dim
            if type(dim) is int
            else torch.SymInt(operands[dim] if type(dim) is Register else copy_of_size(dim))
            for dim in plan.dims
        ]
        holder = None if plan.view_of is None else operands[plan.view_of]
        meta = self._maker.meta(Storage(plan.storage_size, holder), plan.dtype, dims)
        if plan.yes is not None:
            # torch first asks whether the tensor is empty, and a yes spares it all other questions.
            self._sizes.script = {operator.eq: plan.yes}.get
            try:
                meta.is_contiguous()
            finally:
                self._sizes.script = None
        if plan.geometry.answered:
            with self._mode.shape_env.suppress_guards():
                layouts.answer(meta, plan.geometry, None, self._sizes)
        return self._maker.wrap(meta, plan.device)

    def _learn(self, result: Any, operands: list[Any]) -> _Result | None:
        registers = {id(operand): Register(at) for at, operand in enumerate(operands)}
        items = result if type(result) is tuple else (result,)
        try:
            with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
                plans = [
                    registers.get(id(item))
                    if item is None or id(item) in registers
                    else self._describe(item, operands, registers)
                    for item in items
                ]
        except UnrepeatableError:
            return None
        return _Result(tuple(plans), items is result)

    def _describe(
        self, fake: Any, operands: list[Any], registers: dict[int, Register]
    ) -> _NewTensor:
        layouts.require_plain_fake(fake)
        storage = torch._C._storage_id(fake)
        viewed = [
            at
            for at, operand in enumerate(operands)
            if type(operand) is FakeTensor and torch._C._storage_id(operand) == storage
        ]
        if len(viewed) > 1:
            raise UnrepeatableError("a view of one of several tensors")
        layouts.count_if_contiguous(fake, self._sizes)
        dims, shown = layouts.dims_of(fake), self._shown(fake)
        sizes = [dim.node for dim in dims if type(dim) is not int]
        is_contiguous = sizes and shown[0].answered & layouts.CONTIGUITY and fake.is_contiguous()
        plan = _NewTensor(
            fake.dtype,
            fake.fake_device,
            tuple(
                d if type(d) is int else registers.get(id(d.node), dict(vars(d.node))) for d in dims
            ),
            layouts.storage_size(fake),
            viewed[0] if viewed else None,
            shown[0],
            sizes[0].wrap_bool(True) if is_contiguous else None,
        )
        trial = self._build(plan, operands)
        if self._shown(trial) != shown or (is_contiguous and not trial.is_contiguous()):
            raise UnrepeatableError("an unusual layout")
        return plan

    def _shown(self, fake: torch.Tensor) -> tuple[Geometry, Any]:
        storage = layouts.size_key(layouts.storage_size(fake))
        return layouts.read_geometry(fake, [], self._sizes), storage
