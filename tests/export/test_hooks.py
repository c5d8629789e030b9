"""The hooks beside replay: each serves, alone and with the others, and gives stock's results."""

import copy
import importlib
import operator
import pickle
import random

import pytest
import torch
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument
from torch.fx.experimental import symbolic_shapes
from torch.fx.graph import _Namespace

import lowerkit
from lowerkit import _C
from lowerkit._hooks.contract import export_scope
from support.programs import Function, all_axes, like_stock, needs_replay

pytestmark = needs_replay


def export_layers():
    def compute(m, x):
        for _ in range(4):
            x = m.linear(x).view(x.shape[0], -1).relu().view(x.shape)
        return x

    args = (torch.ones(2, 3, 4),)
    model = Function(compute, linear=torch.nn.Linear(4, 4))
    return like_stock(model, args, dynamic_shapes=(all_axes(args),))


def counts():
    return {name: hook.calls for name, hook in lowerkit.status()["export"].hooks.items()}


def test_every_hook_serves():
    before = counts()
    export_layers()
    idle = {name for name, calls in counts().items() if calls == before[name]}
    idle.remove("quantized_calls")  # it only fills a table, and `replay` counts its work
    assert idle <= ({"node_sources"} if torch.__version__ >= "2.15" else set())  # it copies no more


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_quantizing_calls_are_repeats_whatever_their_scales(is_dynamic):
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def compute(_, x):
        for step in range(8):
            small = ops.quantize_per_tensor.default(x.sin(), 0.1 + step, step - 3, *limits)
            x = ops.dequantize_per_tensor.default(small, 0.2 + step, step, *limits)
        return x

    args = (torch.ones(2, 3),)
    shapes = (all_axes(args),) if is_dynamic else None
    outcome = like_stock(Function(compute), args, dynamic_shapes=shapes)
    assert list(outcome.left) == ["the first of its kind"]
    assert outcome.replayed >= 2 * 3 * 5


@pytest.mark.parametrize("hook", ["sizes", "size_nodes", "fake_results", "snapshots"])
def test_the_others_work_without_a_hook(hook, monkeypatch):
    monkeypatch.setenv("LOWERKIT_SKIP", hook)
    outcome = export_layers()
    assert outcome.replayed or "the hook on sizes is off" in outcome.left


def test_a_view_that_is_made_again_at_the_end_has_stocks_count_of_questions():
    def compute(m, x):
        base = m.linear(x)
        view = base[:1].expand(3, 4)
        base.add_(1)
        return view

    outcome = like_stock(Function(compute, linear=torch.nn.Linear(4, 4)), (torch.ones(3, 4),))
    assert outcome.programs[1].graph.output_node().args[0][0].meta["torch_fn"]


OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, torch.sym_max, torch.sym_min),
    lambda a, b: a // (b * b + 1),
    lambda a, b: a % (b * b + 1),
    lambda a, b: a + 1 if a == b else b,
    lambda a, b: a if (a < b) | (a >= 2 * b) else b,
    lambda a, b: a if symbolic_shapes.statically_known_true(a > b) else b + 1,
    lambda a, b: a if symbolic_shapes.guard_or_false(a != b) else int(b),
]


def compute_with_sizes(seed):
    rng, env = random.Random(seed), symbolic_shapes.ShapeEnv(duck_shape=False)
    mode = torch._subclasses.FakeTensorMode(shape_env=env)
    sizes = [*mode.from_tensor(torch.ones(2, 4, 4), static_shapes=False).shape, 1, 3]
    steps = [[rng.choice(among) for among in (OPERATIONS,) * 2 + (sizes,) * 3] for _ in range(8)]
    results = [outer(inner(a, b), c) for outer, inner, a, b, c in steps * 3]
    return [str(result) for result in results], [str(guard.expr) for guard in env.guards]


@pytest.mark.parametrize("seed", range(8))
def test_sizes_give_stocks_results_and_guards(seed):
    import torch.export._trace  # noqa: F401

    expected = compute_with_sizes(seed)
    with lowerkit.patched("export"), export_scope() as scope:
        assert compute_with_sizes(seed) == expected
        assert any(getattr(table, "results", None) for table in scope.values())


def test_names_are_taken_as_a_graph_takes_them():
    rng = random.Random(0)
    ours, stock = _Namespace(), _Namespace()
    for _ in range(300):
        base = rng.choice(["mul", "max", "and_", "sym_size_int"])
        if rng.random() < 0.2:
            name = f"{base}_{rng.randrange(60)}"
            assert ours.create_name(name, None) == stock.create_name(name, None)
        taken = _C.take_names(ours, ours._used_names, ours._base_count, (base,))
        assert taken == stock.create_name(base, None)
    assert vars(ours) == vars(stock)


READERS = {
    "call": lambda module: module(torch.zeros(1)).tolist(),
    "code": lambda module: module.code,
    "str": str,
    "signature": lambda module: type(module).forward.__code__.co_varnames,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)).code,
    "copy": lambda module: copy.deepcopy(module).code,
}


@pytest.mark.parametrize("reader", READERS)
def test_code_that_was_put_off_is_there_for_each_reader_even_after_unpatch(reader):
    import torch.export._trace

    def trace():
        return torch.fx.experimental.proxy_tensor.make_fx(lambda x: x.cos())(torch.ones(1))

    expected = READERS[reader](trace())
    with lowerkit.patched("export"), export_scope():
        module = trace()
    assert "_code" not in vars(module)
    assert READERS[reader](module) == expected


def test_generated_code_has_stocks_numbers():
    loader = torch.fx.graph_module._loader

    def numbers():
        first = loader.next_id
        program = torch.export.export(torch.nn.Tanh(), (torch.ones(1),)).run_decompositions()
        name = program.graph_module.forward.__code__.co_filename
        return int(name.split()[0].rpartition(".")[2]) - first, loader.next_id - first

    expected = numbers()
    with lowerkit.patched("export"):
        assert numbers() == expected


def test_a_signatures_maps_follow_each_change():
    def spec(name):
        return InputSpec(InputKind.PARAMETER, TensorArgument(name), name.upper())

    signature = ExportGraphSignature([spec("a")], [])
    with lowerkit.patched("export"), export_scope():
        assert signature.inputs_to_parameters is signature.inputs_to_parameters
        signature.input_specs.append(spec("b"))
        assert signature.inputs_to_parameters == {"a": "A", "b": "B"}
        signature.input_specs[0].arg.name = "c"
        assert signature.inputs_to_parameters == {"c": "A", "b": "B"}
        signature.input_specs[1].kind = InputKind.BUFFER
        assert signature.inputs_to_parameters == {"c": "A"}
        assert ExportGraphSignature([spec("d")], []).inputs_to_parameters == {"d": "D"}


def test_keys_tell_arguments_apart_and_refuse_what_they_cannot():
    from lowerkit._tracing.keys import key_writer

    key_of = key_writer()
    unlike = [0, False, 0.0, -0.0, None, "0", [0], (0,), [[0]], [[], 0], {"a": 0}, 2**64, 2**65]
    unlike += [torch.int8, torch.uint8, torch.device("cpu"), torch.device("meta"), [0] * 999]
    keys = [key_of(argument, None, None)[0] for argument in unlike]
    assert len(set(keys)) == len(unlike)
    assert keys == [key_of(copy.deepcopy(argument), None, None)[0] for argument in unlike]
    circle = []
    circle.append(circle)
    for argument in 1j, torch.ones(1), circle:
        key, (refused,) = key_of(argument, None, None)
        assert key is None
        assert refused is argument


def test_a_key_says_which_of_many_tensors_are_the_same():
    from lowerkit._tracing.keys import key_writer

    key_of = key_writer()
    with torch._subclasses.FakeTensorMode():
        many = [torch.empty(1) for _ in range(100)]
    key, operands = key_of([*many, many[70]], None, None)
    assert list(map(id, operands)) == list(map(id, many))
    assert key != key_of([*many, many[71]], None, None)[0]
    assert key == key_of([*many[::-1], many[29]], None, None)[0]
