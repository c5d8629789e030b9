"""The samples that torch ships for its own tests, each called several times so that replay runs."""

import itertools

import pytest
import torch
from torch.utils import _pytree

from support.programs import IS_SWEEP, Function, all_axes, like_stock, needs_replay, sample
from support.samples import samples_of

pytestmark = needs_replay

# Importing the samples takes seconds, so each test finds its own by number.
SHARES = 120


def repeated(calls, **members):
    """A model that makes each call four times on copies of its tensors, and those tensors."""
    leaves, layout = _pytree.tree_flatten([(args, kwargs) for _, args, kwargs in calls])
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def compute(_, *tensors):
        results = []
        for _ in range(4):
            for at, tensor in zip(places, tensors, strict=True):
                leaves[at] = tensor.clone()
            arguments = _pytree.tree_unflatten(leaves, layout)
            for (function, _, _), (args, kwargs) in zip(calls, arguments, strict=True):
                made = _pytree.tree_leaves(function(*args, **kwargs))
                results += [x.clone() for x in made if isinstance(x, torch.Tensor)]
        return results

    return Function(compute, **members), tuple(leaves[at] for at in places)


def check(model, args, *, is_dynamic):
    shapes = (all_axes(args),) if is_dynamic and args else None
    return like_stock(model, args, dynamic_shapes=shapes, may_fail=True, repeats=True)


def first_samples(info):
    dtypes = info.supported_dtypes("cpu")
    dtype = next((t for t in (torch.float32, torch.int64) if t in dtypes), None)
    return list(itertools.islice(info.sample_inputs("cpu", dtype), 1, 6, 2)) if dtype else []


@pytest.mark.parametrize("share", sample(range(SHARES), 2))
def test_operators(share):
    replayed = 0
    for at, info in enumerate(samples_of("operators")[share::SHARES][: None if IS_SWEEP else 2]):
        calls = [(info.op, (s.input, *s.args), s.kwargs) for s in first_samples(info)]
        if info.inplace_variant is not None:
            calls += [
                (info.inplace_variant, (s.input, *s.args), s.kwargs)
                for s in first_samples(info)[:1]
                if not s.broadcasts_input
            ]
        print(info.name)
        replayed += check(*repeated(calls), is_dynamic=(at + share) % 2).replayed
    assert replayed


@pytest.mark.parametrize("share", sample(range(SHARES // 4), 2))
def test_modules(share):
    replayed = 0
    for at, info in enumerate(
        samples_of("modules")[share :: SHARES // 4][: None if IS_SWEEP else 2]
    ):
        is_training = at % 3 == 2
        case = info.module_inputs_func(info, "cpu", torch.float32, False, is_training)[0]
        module = info.module_cls(*case.constructor_input.args, **case.constructor_input.kwargs)
        calls = [(module, case.forward_input.args, case.forward_input.kwargs)]
        print(info.name)
        model, args = repeated(calls, module=module.train(is_training))
        replayed += check(model, args, is_dynamic=(at + share) % 2).replayed
    assert replayed


@pytest.mark.parametrize("share", sample(range(4), 1))
def test_higher_order_operators(share):
    replayed = 0
    for info in samples_of("higher-order")[share::4][: None if IS_SWEEP else 1]:
        for case in itertools.islice(info.sample_inputs("cpu", torch.float32), 1):
            inputs = case.input if isinstance(case.input, tuple) else (case.input,)
            print(info.name)
            replayed += check(
                *repeated([(info.op, (*inputs, *case.args), case.kwargs)]), is_dynamic=False
            ).replayed
    assert replayed


@pytest.mark.parametrize("share", sample(range(12), 1))
def test_export_examples(share):
    from torch._export.db.examples import all_examples

    cases = [case for _, case in sorted(all_examples().items())][share::12]
    outcomes = [
        like_stock(
            case.model,
            case.example_args,
            case.example_kwargs,
            dynamic_shapes=case.dynamic_shapes,
            may_fail=True,
        )
        for case in cases
    ]
    assert any(outcome.left for outcome in outcomes)
