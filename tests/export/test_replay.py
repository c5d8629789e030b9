"""Which calls are replayed, which go to stock and why, and that the programs are stock's."""

import copy
import functools
import io
import itertools
import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import lowerkit
from lowerkit._hooks.contract import export_scope
from lowerkit._tracing.settings import unusual_setting
from lowerkit._verify.programs import differences
from support.programs import Function, all_axes, like_stock, needs_replay

pytestmark = needs_replay

LAYERS = 6
FIRST = "the first of its kind"


def stack(layer, **members):
    def compute(m, x):
        for _ in range(LAYERS):
            x = layer(m, x.sin())
        return x + 1

    return Function(compute, **members).eval()


def check(model, *, shape=(2, 5, 4), is_dynamic=False, **options):
    args = (torch.ones(shape),)
    return like_stock(
        model, args, dynamic_shapes=(all_axes(args),) if is_dynamic else None, **options
    )


@torch.library.custom_op("lowerkit_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)

REPLAYED = {
    "views": lambda m, x: x.view(-1, x.shape[2]).t().contiguous().t().reshape(x.shape).cos(),
    "in place": lambda m, x: (x * 2).add_(x).relu_(),
    "a layer after a write": lambda m, x: m.linear(x.relu_()),
    "several results": lambda m, x: torch.cat(x.split(2, -1)[::-1], -1) + x.max(1, True)[0],
    "a decomposition that annotates": lambda m, x: functional.mish(x),
    "sizes as numbers": lambda m, x: x * x.shape[1] / x.numel(),
}


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", REPLAYED)
def test_common_calls_are_replayed(name, is_dynamic):
    outcome = check(stack(REPLAYED[name], linear=torch.nn.Linear(4, 4)), is_dynamic=is_dynamic)
    assert outcome.left.keys() <= {FIRST, "a result that is no tensor"}
    assert outcome.replayed > outcome.left[FIRST]


def write_through_a_view(_, x):
    x[:, 0].mul_(2)
    return x


def fill_through_views(_, x):
    padded = functional.pad(x, (1, 1), "circular").cos()
    square = padded[0, :, 1:].clone()
    square[0].zero_()
    return padded[..., 2:] + square.fill_diagonal_(1).sum()


STAGES = itertools.cycle(range(LAYERS))


def annotated(_, x):
    with (
        torch.fx.traceback.preserve_node_meta(),
        torch.fx.traceback.annotate({"stage": next(STAGES)}),
    ):
        return functional.mish(x)


LEFT = {
    "a tensor that has yet to see a write": fill_through_views,
    "an annotation inside another": annotated,
    "a size depends on data": lambda _, x: x + x.nonzero().sum(),
    "a custom operator": lambda _, x: halve(x),
    "a higher-order operator": lambda _, x: torch.cond(x.sum() > 0, torch.cos, torch.exp, (x,)),
    "a write to shared memory": write_through_a_view,
    "a tensor whose shape is changed in place": lambda _, x: x.unsqueeze_(0).squeeze_(0).add_(1),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_may_not_repeat_goes_to_stock_for_that_node_alone(reason):
    layer = LEFT[reason]
    outcome = check(stack(lambda m, x: layer(m, x).cos().tanh().exp()))
    assert outcome.left.get(reason, 0) >= LAYERS - 2, outcome.left
    assert outcome.replayed >= 2 * LAYERS


def test_new_strides_in_place_on_a_symbolic_tensor():
    def compute(_, x):
        return [x.cos().sin().as_strided_((2, 2), (1, 2), 3).tan() for _ in range(4)]

    assert check(Function(compute), shape=(20,), is_dynamic=True).replayed


def test_reading_a_tensor_counts_as_in_stock():
    """A size's node is named after the last read before it, and after how many there have been."""
    reads = ["shape", "layout", "dtype", "device", "requires_grad", "is_nested", "is_quantized"]
    reads += [
        "stride",
        "numel",
        "storage_offset",
        "size",
        "dim",
        "is_contiguous",
        "untyped_storage",
    ]

    def compute(_, x):
        rows, results = x.shape[0], []
        for at, name in enumerate(reads):
            if callable(member := getattr(x, name)):
                member()
            results.append((rows + at + 1) * x)
        return results

    captured = check(Function(compute), is_dynamic=True).programs[0]
    named = {node.meta.get("torch_fn", "  ")[1] for node in captured.graph.nodes}
    assert {"method-wrapper.__get__", "method_descriptor.numel"} <= named


def test_effects_keep_their_order():
    def layer(_, x):
        torch.ops.aten._print("layer")
        return x.cos()

    outcome = check(stack(layer))
    assert str(outcome.programs[1].graph).count("with_effects]") == LAYERS
    assert outcome.replayed > LAYERS


def test_a_tensor_subclass_goes_to_stock():
    pair = torch.nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4)))
    outcome = check(stack(lambda m, x: (x * m.pair).a.cos(), pair=pair))
    assert outcome.left["a tensor subclass or a constant"] >= LAYERS


def computes_like_eager(model, program):
    x = torch.arange(40.0).view(2, 5, 4)
    torch.testing.assert_close(program.module()(x), model(x))


def view_from_vmap(_, x):
    return torch.vmap(lambda rows: rows[0])(x), x


def two_views_from_vmap(_, x):
    return torch.vmap(lambda rows: ((base := rows.cos())[:2], base[1:]))(x)


def part_of_a_subclass(m, x):
    pair = x * m.pair
    return pair.a, pair


@pytest.mark.parametrize("relatives", [view_from_vmap, two_views_from_vmap, part_of_a_subclass])
def test_a_write_reaches_a_view_that_was_taken_through_another_kind_of_tensor(relatives):
    def layer(m, x):
        view, written = relatives(m, x.cos())
        before = view.cos().sum()
        written.add_(1)
        return x + before - view.cos().sum()

    model = stack(layer, pair=torch.nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4))))
    outcome = check(model)
    assert outcome.replayed > LAYERS
    if relatives is not part_of_a_subclass:  # whose program takes the parts as its weights
        computes_like_eager(model, outcome.programs[1])


def test_a_result_of_vmap_that_nothing_writes_to_is_replayed():
    def compute(_, x):
        mask = torch.vmap(lambda rows: rows > 0)(x)[:1]
        for _ in range(LAYERS):
            x = x.sin().relu_() * mask
        return x

    assert check(Function(compute)).left["a tensor subclass or a constant"] == 2  # for the input


def test_each_row_of_a_vmap_draws_its_own_numbers():
    def compute(_, x):
        outside = [torch.rand(4) for _ in range(LAYERS)]
        inside = torch.vmap(lambda rows: rows + torch.rand(4), randomness="different")(x)
        return inside, *outside

    outcome = check(Function(compute))
    assert outcome.left["vmap"]
    assert outcome.replayed
    first, second = outcome.programs[1].module()(torch.ones(2, 5, 4))[0]
    assert not torch.equal(first, second)


def by_dual_tensors(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (x.cos(),))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("differentiate", [by_dual_tensors, by_jvp])
def test_tangents_are_computed_for_calls_that_have_been_seen_without(differentiate):
    sines = stack(lambda _, x: x)
    model = Function(lambda m, x: differentiate(m.sines, m.sines(x)), sines=sines)
    model(torch.ones(1))  # torch loads its rules at the first call, and warns
    outcome = check(model)
    assert outcome.left == {"forward-mode differentiation": 2}
    computes_like_eager(model, outcome.programs[1])


class Alternating(torch.nn.Module):
    """Its calls repeat, so that torch's own cache answers them."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.cycle([1, 2])

    def forward(self, x):
        return x + next(self.numbers)


def in_torchs_name(function):
    stock = torch._decomp.decomposition_table[torch.ops.aten.silu.default]
    return functools.wraps(stock)(lambda x: function(x))


DISGUISES = {
    "a wrapper of torch's function": in_torchs_name,
    "under torch's decorator": lambda function: torch.no_grad()(in_torchs_name(function)),
    "in torch's container": torch.nn.Sequential,
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_users_decomposition_is_not_taken_for_torchs(disguise):
    def table():
        return {torch.ops.aten.silu.default: DISGUISES[disguise](Alternating())}

    outcome = check(stack(lambda _, x: functional.silu(x)), table=table)
    assert outcome.left["a decomposition that is not torch's"] == LAYERS


def test_each_of_torchs_decompositions_is_known_as_that():
    from lowerkit._hooks.torch_export.replay import _is_torchs

    table = torch.export.default_decompositions().materialize()
    assert [op for op, how in table.items() if op.namespace == "aten" and not _is_torchs(how)] == []


@pytest.mark.parametrize("operator", [torch.ops.aten.cos.default, torch.ops.aten.square.default])
def test_a_users_decomposition_runs_for_each_call(operator):
    def table():
        count = iter(range(1000))
        return {operator: lambda x: x + next(count)}

    outcome = check(stack(lambda _, x: operator(x)), table=table)
    assert outcome.left["a decomposition that is not torch's"] >= LAYERS
    added = outcome.programs[1].graph.find_nodes(
        op="call_function", target=torch.ops.aten.add.Tensor
    )
    assert len({node.args[1] for node in added}) >= LAYERS


def test_an_error_in_a_late_call_is_stocks():
    def table():
        count = iter(range(LAYERS - 1))
        return {torch.ops.aten.cos.default: lambda x: x + 1 / (next(count, -1) + 1)}

    assert (
        "ZeroDivisionError" in check(stack(lambda _, x: x.cos()), table=table, may_fail=True).error
    )


def test_each_call_gives_its_warning():
    outcome = check(stack(lambda _, x: torch.ops.aten.chain_matmul([x, x]).cos()), shape=(2, 2))
    assert outcome.replayed


def test_zeros_of_either_sign_and_numbers_of_each_type_are_told_apart():
    def layer(_, x):
        return sum(x.long() * number for number in (0.0, -0.0, 1, 1.0, True))

    assert check(stack(layer)).replayed


def test_tied_weights_and_updated_buffers():
    def layer(m, x):
        row = m.first[0]
        m.second.add_(1)
        return x + row

    shared = torch.ones(2, 4)
    assert check(stack(layer, first=shared, second=shared), may_fail=True).programs


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_autocast_for_any_device_sends_calls_to_stock(device):
    torch.set_autocast_enabled(device, True)
    try:
        with torch.no_grad():
            assert unusual_setting() == "autocast"
    finally:
        torch.set_autocast_enabled(device, False)


def test_a_mode_of_the_users_sees_every_call():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func is torch.ops.aten.cos.default
            return func(*args, **(kwargs or {}))

    program = torch.export.export(stack(lambda _, x: x.cos()), (torch.ones(2),))
    with Counting() as by_stock:
        program.run_decompositions()
    with lowerkit.patched("export"), Counting() as ours:
        program.run_decompositions()
        assert lowerkit.status()["export"].fallback_reasons["a mode of the user's"]
    assert ours.calls == by_stock.calls >= LAYERS


def test_the_program_is_an_ordinary_one():
    model, args = (
        stack(lambda m, x: m.linear(x).relu_(), linear=torch.nn.Linear(4, 4)),
        (torch.ones(3, 6, 4),),
    )
    program = check(model, is_dynamic=True).programs[1]
    torch.testing.assert_close(program.module()(*args), model(*args))
    assert "forward" in vars(type(program.graph_module))
    assert "def forward" in vars(program.graph_module)["_code"]
    stock = torch.export.export(model, (torch.ones(2, 5, 4),), dynamic_shapes=(all_axes(args),))
    loaded = []
    for each in program, stock.run_decompositions():
        torch.export.save(copy.deepcopy(each), file := io.BytesIO())
        loaded.append(torch.export.load(file))
    assert not [line for line in differences(*loaded) if "stack_trace" not in line]


def test_other_threads_and_torch_compile_meet_stock():
    def compile_something():
        torch.compile(lambda x: x.cos() * x.shape[0], backend="aot_eager", dynamic=True)(
            torch.ones(3)
        )

    def compute_with_sizes():
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            x = mode.from_tensor(real, static_shapes=False)
            results.extend(x.view(-1).cos() for _ in range(3))

    def counts():
        return {name: hook.calls for name, hook in lowerkit.status()["export"].hooks.items()}

    real, results = torch.ones(2, 3), []
    lowerkit.patch("export")
    torch.export.export(torch.nn.Tanh(), (real,))
    before = counts()
    with export_scope():
        thread = threading.Thread(target=compute_with_sizes)
        thread.start()
        thread.join()
    assert len(results) == 3
    compile_something()
    assert counts() == before
