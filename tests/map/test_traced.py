"""In a graph, map is torch's own map_impl, and gives the loop's values and gradients."""

import contextlib
import importlib
import io

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import lowerkit
from lowerkit.higher_order_ops.map import RandomBodyWarning
from lowerkit.higher_order_ops.map import map as map_
from support import maps, served_by
from support.hosts import needs
from support.maps import ANY_COUNT, Model, counts, loop, loss

DYNAMIC = ({0: torch.export.Dim("rows", min=0)},) if maps.HAS_ANY_COUNT else None
UNTRACKED = needs("torch>=2.10", "until then, every output of map_impl must need a gradient")
stock_map = importlib.import_module("torch._higher_order_ops.map").map


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def rows(count):
    signs = torch.tensor([1.0, -1.0]).repeat(count)[:count, None]
    return ((torch.rand(count, 2) + 0.1) * signs).requires_grad_()


def maps_in(module):
    return len(module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.map_impl))


def outcome(function, model, x):
    torch.manual_seed(1)
    result = function(x)
    inputs = [x, *model.parameters()]
    return result, torch.autograd.grad(loss(result), inputs, materialize_grads=True)


def assert_like_the_loop(function, model, sizes):
    reference = Model(model.scenario, loop)
    for x in map(rows, sizes):
        assert_close(outcome(function, model, x), outcome(reference, reference, x))


SCENARIOS = [maps.trees, maps.aliases, maps.nested, maps.random]


@pytest.mark.parametrize(
    ("scenario", "strict"),
    [
        *((each, False) for each in SCENARIOS),
        (maps.trees, True),
        (maps.objects, False),
        (maps.objects, True),
        pytest.param(maps.filtered, False, marks=ANY_COUNT),
    ],
)
def test_export(scenario, strict):
    model = Model(scenario, map_)
    with served_by("map_loop"):
        program = torch.export.export(model, (rows(3),), dynamic_shapes=DYNAMIC, strict=strict)
        assert maps_in(program) == 1
        assert_like_the_loop(program.module(), model, counts(1, 6))


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(maps.trees, marks=UNTRACKED),
        pytest.param(maps.objects, marks=UNTRACKED),
        *SCENARIOS[1:],
        pytest.param(maps.filtered, marks=ANY_COUNT),
    ],
)
def test_compile(scenario):
    model, backend = Model(scenario, map_), AotEagerAndRecordGraphs()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    assert_like_the_loop(compiled, model, counts(4, 7))
    (forward,), (backward,) = backend.fw_graphs, backend.bw_graphs
    assert (maps_in(forward), maps_in(backward)) == (2 if scenario is maps.random else 1, 1)


@UNTRACKED
@pytest.mark.sweep
def test_inductor_uses_the_forward_mask():
    def forward(x):
        return map_(lambda row: (torch.dropout(row, 0.5, True), row.argmax(), None), x)

    ones = torch.ones(6, 32, requires_grad=True)
    kept, first, nothing = torch.compile(forward, fullgraph=True)(ones)
    kept.sum().backward()
    assert torch.equal(ones.grad, kept)
    assert (len(kept.unique(dim=0)), first.tolist(), nothing) == (6, [0] * 6, None)


@pytest.mark.parametrize(
    ("mode", "wrap", "sizes"),
    [
        ("real", lambda f: f, [3]),
        ("fake", lambda f: f, [3]),
        ("symbolic", lambda f: f, counts(3, 6)),
        ("symbolic", torch.func.functionalize, counts(3, 6)),
    ],
    ids=["real", "fake", "symbolic", "functionalized"],
)
def test_make_fx(mode, wrap, sizes):
    def forward(run, x, weight):
        return run(lambda row: (row * weight).add_(1).sin(), x)

    weight = torch.randn(2, requires_grad=True)
    graph = make_fx(wrap(lambda *args: forward(map_, *args)), tracing_mode=mode)(rows(3), weight)
    assert maps_in(graph) == 1
    mutates = "aten.add_" in graph.print_readable(print_output=False)
    assert mutates == (wrap is not torch.func.functionalize)
    for x in map(rows, sizes):
        found, expected = graph(x, weight), forward(loop, x, weight)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (found, expected)))


@ANY_COUNT
def test_make_fx_of_a_backward_with_dropout():
    def step(x):
        kept = map_(lambda row: torch.dropout(row, 0.5, True), x)
        return kept, *torch.autograd.grad(kept.sum(), x)

    graph = make_fx(step, tracing_mode="symbolic")(torch.ones(3, 16, requires_grad=True))
    kept, slope = graph(torch.ones(5, 16))
    assert maps_in(graph) == 3
    assert torch.equal(kept, slope)
    assert set(kept.flatten().tolist()) == {0, 2}


def test_a_draw_inside_cond_is_refused_under_autograd():
    def body(row):
        return torch.cond(row.sum() > 0, lambda: torch.dropout(row, 0.5, True), lambda: row * 2)

    with pytest.raises(RuntimeError, match="draws random numbers inside cond"):
        torch.compile(lambda x: map_(body, x), backend="eager", fullgraph=True)(rows(3))


@ANY_COUNT
def test_fake_tensors_are_not_looped_over():
    with FakeTensorMode() as mode:
        x, layer = torch.ones(10**9, 2, requires_grad=True), torch.nn.Linear(2, 5)
        result = map_(layer, x)
        slopes = torch.autograd.grad(result.sum(), (x, layer.weight))
    assert [each.shape for each in (result, *slopes)] == [(10**9, 5), (10**9, 2), (5, 2)]
    outside = map_(torch.sum, x)
    assert (outside.shape, outside.fake_mode) == ((10**9,), mode)


def test_the_graph_is_stocks_wherever_stock_has_one():
    def code(run):
        program = torch.export.export(Model(maps.plain, run), (rows(3),), dynamic_shapes=DYNAMIC)
        return [module.code for module in program.graph_module.modules()]

    assert code(map_) == code(stock_map)


@ANY_COUNT
def test_zero_rows():
    model = Model(maps.plain, map_)
    dynamic = torch.export.export(model, (rows(3),), dynamic_shapes=DYNAMIC).module()
    with served_by("map_loop", calls=1):
        assert dynamic(torch.ones(0, 2)).shape == (0, 2)
    static = torch.export.export(model, (rows(0),))
    assert (maps_in(static), static.module()(rows(0)).shape) == (1, (0, 2))
    none_left = torch.export.export(Model(maps.filtered, map_), (rows(3),)).module()
    assert none_left(-torch.ones(3, 2)).shape == (0, 2)


@pytest.mark.parametrize(
    ("is_filtered", "values"), [(False, []), (True, [1.0]), (True, [1.0, 4.0])]
)
@ANY_COUNT
def test_a_padding_row_adds_nothing_to_the_gradients(is_filtered, values):
    def forward(x, gain):
        chosen = x[x > 2] if is_filtered else x
        return map_(lambda row, given: (row - 1).log() * given * captured, chosen, gain).sum()

    inputs = x, gain, captured = [torch.tensor(v, requires_grad=True) for v in (values, 2.0, 3.0)]
    found = torch.compile(forward, backend="aot_eager", fullgraph=True)(x, gain)
    expected = ((x[x > 2] - 1).log() * gain * captured).sum()
    assert_close(*(torch.autograd.grad(y, inputs) for y in (found, expected)))


@pytest.mark.parametrize("strict", [False, True])
@ANY_COUNT
def test_an_exported_padding_row_adds_nothing_to_the_gradients(strict):
    def scenario(run, model, x):
        return run(
            lambda row, whole: (row - 1).log() * model.scale * whole.sum(), x[x[:, 0] > 2], x
        )

    model = Model(scenario, map_)
    program = torch.export.export(model, (torch.ones(3, 2),), strict=strict)
    module = program.module()
    slopes = outcome(module, model, torch.ones(3, 2, requires_grad=True))[1]
    assert not any(slope.any() for slope in slopes)
    x, reference = torch.arange(2.0, 8.0).view(3, 2).requires_grad_(), Model(scenario, loop)
    assert_close(outcome(module, model, x), outcome(reference, reference, x))


def test_a_kept_graph_of_a_random_body_needs_the_target():
    model = Model(lambda run, _, x: run(lambda row: torch.dropout(row, 0.5, True), x), map_)
    ones = torch.ones(6, 32)
    for trace in (
        lambda: torch.export.export(model, (ones,)).module(),
        lambda: make_fx(model)(ones),
    ):
        with pytest.warns(RandomBodyWarning, match="patch"):
            graph = trace()
        with served_by("map_loop", calls=1):
            kept = graph(x := ones.clone().requires_grad_())
        assert torch.equal(torch.autograd.grad(kept.sum(), x)[0], kept)


@ANY_COUNT
def test_a_write_to_a_padded_row_is_not_lost():
    def forward(x):
        chosen = x[x > 0]
        return map_(lambda row: row.add_(1) * 2, chosen), chosen

    with torch.no_grad(), pytest.raises(RuntimeError, match=r"writes to its row|mutat"):
        torch.compile(forward, backend="aot_eager", fullgraph=True)(torch.ones(3))


@pytest.mark.parametrize("run", [map_, stock_map], ids=["ours", "stock's"])
def test_a_compiled_export_uses_the_forward_mask(run):
    model = Model(lambda run, _, x: run(lambda row: torch.dropout(row, 0.5, True), x), run)
    ones = torch.ones(6, 32, requires_grad=True)
    with lowerkit.patched("map") if run is map_ else contextlib.nullcontext():
        program = torch.export.export(model, (ones.detach(),)).module()
    with lowerkit.patched("map"):
        kept = torch.compile(program, backend="aot_eager", fullgraph=True)(ones)
        kept.sum().backward()
    assert torch.equal(ones.grad, kept)
    assert len(kept.unique(dim=0)) == 6


@UNTRACKED
def test_a_compiled_export_with_integer_results():
    def scenario(run, model, x):
        return run(lambda row: (torch.dropout(row, 0.5, True) * model.scale, row.argmax()), x)

    model = Model(scenario, map_)
    with lowerkit.patched("map"):
        program = torch.export.export(model, (rows(3),)).module()
        assert_like_the_loop(torch.compile(program, backend="aot_eager"), model, [3])


def test_a_saved_program_needs_no_lowerkit():
    def scenario(run, model, x):
        return run(lambda row, whole: (row, None, (whole @ model.layer(row)).sum()), x, x)

    program = torch.export.export(Model(scenario, map_), (rows(3),), dynamic_shapes=DYNAMIC)
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    file.seek(0)
    x = rows(*counts(5))
    assert_close(torch.export.load(file).module()(x), Model(scenario, loop)(x))


@pytest.mark.parametrize("strict", [False, True])
def test_a_body_with_literal_tensors_can_be_saved(strict):
    model = Model(maps.literals, map_)
    program = torch.export.export(model, (rows(3),), dynamic_shapes=DYNAMIC, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    x = rows(*counts(5)).detach()
    with torch.no_grad():
        assert_close(torch.export.load(file).module()(x), Model(maps.literals, loop)(x))


@needs("executorch", "it runs the program")
def test_executorch_runs_it():
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    def scenario(run, model, x):
        return run(lambda row, gain: model.layer(row) * gain, x, 0.5)

    x = rows(4).detach()
    edge = to_edge(torch.export.export(Model(scenario, map_), (x,)))
    assert maps_in(edge.exported_program()) == 1
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    assert_close(program.load_method("forward").execute([x])[0], Model(scenario, loop)(x))


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda x: {"a": x, "b": x[1:]}, r"xs\['b'\] has 2 rows, but xs\['a'\] has 3"),
        (lambda x: [x, x.sum()], r"xs\[1\] is a 0-d tensor"),
    ],
)
def test_bad_input_is_explained_in_a_graph_too(choose, message):
    model = Model(lambda run, model, x: run(lambda row: row, choose(x)), map_)
    with pytest.raises(lowerkit.MapError, match=message):
        torch.export.export(model, (rows(3),))
    with pytest.raises(lowerkit.MapError, match=message):
        torch.compile(model, backend="eager")(rows(3))


@pytest.mark.sweep
def test_compile_with_no_options():
    def forward(run, x):
        return run(lambda row: row.sin() * 2, x)

    x = rows(5)
    found, expected = torch.compile(lambda x: forward(map_, x))(x), forward(loop, x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


def test_a_captured_float_that_changes_between_traces():
    def scaled_by(factor):
        return make_fx(lambda x: map_(lambda row: row * factor, x))

    x = torch.randn(3, 2)
    for factor in (2.0, 3.0):
        assert_close(scaled_by(factor)(x)(x), x * factor)


def _with_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def _with_duals_after_a_plain_call(function, x):
    compiled = torch.compile(function, backend="eager")
    compiled(x)
    return _with_duals(compiled, x)


@pytest.mark.parametrize(
    "tangent",
    [
        lambda f, x: torch.func.linearize(f, x)[1](x.cos()),
        lambda f, x: torch.compile(_with_duals, backend="aot_eager", fullgraph=True)(f, x),
        _with_duals_after_a_plain_call,
    ],
)
def test_forward_mode_keeps_its_tangents_in_a_graph(tangent):
    def forward(run, x):
        weight = x.sum(0)
        return run(lambda row: {"y": (row * weight).sin(), "n": 1, "none": None}, x)["y"] + x

    x = torch.randn(3, 2)
    expected = _with_duals(lambda x: (x * x.sum(0)).sin() + x, x)
    assert_close(tangent(lambda x: forward(map_, x), x), expected)


def test_an_exported_program_can_be_linearized():
    model, x = Model(lambda run, _, x: run(lambda r: r.sin(), x) + x, map_), torch.randn(3, 2)
    with served_by("map_loop"):
        program = torch.export.export(model, (x,)).module()
        assert_close(torch.func.linearize(program, x)[1](x), x * (x.cos() + 1))
