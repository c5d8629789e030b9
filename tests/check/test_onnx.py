"""`lowerkit.check` on ONNX models."""

import collections
import copy
import inspect
import pickle
import random
import signal

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import lowerkit
from check import kit
from check.kit import LENGTH, of, traced
from lowerkit._check import nesting
from lowerkit._check.runtimes import process
from support.hosts import needs
from support.onnx_files import Computed

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def verdicts(report):
    return [(trial.label, trial.verdict) for trial in report.trials]


def test_a_right_model_is_right_at_each_size():
    model, inputs = kit.deep(2)
    more = [torch.randn(5, 2, 16), {"input": torch.randn(1, 1, 16)}, (torch.ones(1, 2, 3),)]
    report = lowerkit.check(model, traced(model, inputs, LENGTH), inputs, more_inputs=more)
    assert [(trial.sizes, trial.verdict) for trial in report.trials] == [
        *((f"{shape}", "right") for shape in ([2, 4, 16], [1, 1, 16], [3, 9, 16])),
        *((f"{shape}", "right") for shape in ([5, 2, 16], [1, 1, 16])),
        ("[1, 2, 3]", "not tried"),
    ]
    assert (report.ok, bool(report), report.fault) == (True, True, None)
    assert str(report).startswith("Right: onnxruntime agrees with eager PyTorch on 5 sets")
    report.raise_if_not_ok()


def test_a_frozen_size_is_found_at_other_sizes_with_its_module_line_and_node():
    model, inputs = kit.deep(frozen=7)
    report = lowerkit.check(model, traced(model, inputs, LENGTH), inputs)
    assert verdicts(report) == [("example", "right"), ("smaller", "wrong"), ("larger", "wrong")]
    line = inspect.getsourcelines(kit.Mean.forward)[1] + 2
    code = "mean = x.sum(1, keepdim=True) / length"
    place = "7.mean", "Mean", "div", f"{kit.__file__}:{line}", code, "/7/mean/Div", "Div"
    assert (report.only_at_other_sizes, report.fault) == (True, place)
    with pytest.raises(lowerkit.CheckError, match="only at other sizes") as caught:
        report.raise_if_not_ok()
    assert pickle.loads(pickle.dumps(caught.value)).report == report


@pytest.mark.parametrize(
    ("dynamo", "replacement"), [(False, "Sigmoid"), (False, "Identity"), (True, "Sigmoid")]
)
def test_a_planted_fault_is_found_in_its_module(dynamo, replacement):
    model, inputs = kit.deep()
    if dynamo:
        lowerkit.patch()
        whole = torch.onnx.export(model, inputs, verbose=False).model_proto.SerializeToString()
    faulty, node = kit.with_fault(
        whole if dynamo else traced(model, inputs), "Tanh", 5, replacement
    )
    report = lowerkit.check(model, faulty, inputs)
    assert (report.verdict, report.only_at_other_sizes) == ("wrong", False)
    assert report.fault[:3] == ("5.feed.1", "Tanh", "tanh")
    assert report.fault.code == "return self.last(x + self.feed(x) + self.mean(x))"
    assert report.fault.node == node or replacement == "Identity"


def test_a_model_that_fails_at_another_size_is_wrong_at_that_node():
    model = Computed(lambda m, x: m.last(x.view(len(x), 2, 2)) + 1, last=nn.Linear(2, 2))
    report = lowerkit.check(model, traced(model, (X,), {0: "batch"}), X)
    assert (report.verdict, report.only_at_other_sizes) == ("wrong", True)
    assert "onnxruntime fails" in report.reason
    assert (report.fault.operation, report.fault.node_type) == ("view", "Reshape")


class Named(nn.Module):
    def forward(self, unused, pair, scale=2.0, *, rest=None):
        first, second = pair
        return {"sum": first * scale - second, "none": None, "parts": [first.argmax(1), -second]}


def test_nested_dropped_and_default_inputs_of_the_torchscript_exporter():
    class Positional(Named):
        def forward(self, unused, pair, scale=2.0):
            result = super().forward(unused, pair, scale)
            return result["sum"], result["parts"]

    model, inputs = Positional(), (X + 5, (X, X.flip(1)))
    assert lowerkit.check(model, traced(model, inputs), inputs).ok


def test_keywords_in_any_order_and_a_program_that_was_never_saved():
    model, kwargs = Named().eval(), {"scale": 3, "pair": (X, X.flip(1)), "unused": X + 5}
    lowerkit.patch()
    program = torch.onnx.export(model, (), kwargs=kwargs, verbose=False)
    assert lowerkit.check(model, program, (), dict(reversed(kwargs.items()))).ok


def test_inputs_with_each_others_names_are_wrong_for_a_caller_who_uses_names():
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    swapped = kit.traced_bytes(Difference(), (X, -X), input_names=["b", "a"])
    assert lowerkit.check(Difference(), swapped, (X, -X)).ok
    assert lowerkit.check(Difference(), swapped, (), {"a": X, "b": -X}).verdict == "wrong"


@needs("transformers", "it has the cache")
def test_a_cache_object_goes_in_and_comes_out():
    from transformers import DynamicCache

    def step(x, cache):
        keys, values = cache.update(x, -x, 0)
        return (keys * values).sum(2), cache

    def flat(x, keys, values):
        y, cache = step(x, DynamicCache([(keys, values)]))
        return y, cache.layers[0].keys, cache.layers[0].values

    x, keys, values = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 5, 8), torch.randn(2, 3, 5, 8)
    exported = traced(of(flat), (x, keys, values), {2: "new"}, {2: "past"}, {2: "past"})
    cache = DynamicCache([(keys, values)])
    report = lowerkit.check(step, exported, (x, cache))
    assert (report.ok, len(report.trials), len(report.trials[0].outputs)) == (True, 4, 3)
    assert torch.equal(cache.layers[0].keys, keys)


def test_declared_ranges_complex_numbers_and_control_flow():
    def function(x, z):
        assert 4 <= x.shape[1] <= 6
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), z * z

    model, inputs = of(function), (torch.ones(2, 5), torch.tensor([1 + 2j]))
    lowerkit.patch()
    axes = (({1: torch.export.Dim("n", min=4, max=6)}, None),)
    program = torch.onnx.export(model, inputs, dynamic_shapes=axes, verbose=False)
    report = lowerkit.check(model, program.model_proto, inputs)
    assert [(x.sizes[:6], x.verdict) for x in report.trials] == [
        (f"[2, {n}]", "right") for n in "546"
    ]


class Restless(nn.Module):
    """Changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.BatchNorm1d(4), nn.Embedding(3, 4, max_norm=0.1)
        self.register_buffer("count", torch.zeros(()))
        self.calls, self.seen, self.weight = 0, [], nn.Parameter(torch.full((4,), 3.0))
        self.generator, self.notes = torch.Generator(), collections.OrderedDict(a=1)
        self.tally = collections.Counter(a=1)

    def forward(self, x):
        self.calls += 1
        self.tally["a"] += 1
        self.seen.append(x)
        self.notes["b"] = self.lazy = torch.ones(1)
        self.count += 1
        self.weight.data.clamp_(max=1)
        self.norm.weight.data = self.norm.weight * 2
        torch.rand(1, generator=self.generator), torch.rand(1), np.random.rand(), random.random()
        return self.norm(x.mul_(2)) + self.table(torch.tensor([1]))


def test_the_model_its_mode_its_inputs_and_the_random_state_are_left_as_they_were():
    def state():
        draws = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
        weights = {name: (x.data_ptr(), x.tolist()) for name, x in model.state_dict().items()}
        modes = [module.training for module in model.modules()]
        own = (
            model.calls,
            model.seen,
            model.notes,
            model.tally,
            [x.untyped_storage().resizable() for x in model.state_dict().values()],
            list(vars(model)),
            model.generator.get_state().tolist(),
        )
        return repr((draws[0].tolist(), draws[1:], weights, modes, own, x, torch.is_grad_enabled()))

    model, x = Restless(), X.clone()
    model.table.eval()
    exported = traced(nn.Linear(4, 4), (X,), {0: "batch"})
    before = state()
    report = lowerkit.check(model, exported, (x,))
    assert (report.verdict, bool(report.fault), state()) == ("wrong", True, before)


def test_a_model_in_training_mode_is_checked_in_the_mode_that_was_exported():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    assert lowerkit.check(model, traced(model, (X,)), X).ok
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    report = lowerkit.check(model[0], traced(copy.deepcopy(model[0]), (X,), **training), X)
    assert (report.ok, "training mode" in str(report)) == (True, True)
    report = lowerkit.check(model, traced(copy.deepcopy(model), (X,), **training), X)
    assert report.reason == "it draws random numbers in a Dropout node"


def parsed(body, signature="(float[2,4] x) => (float[2,4] y)"):
    header = '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
    return onnx.parser.parse_model(f"{header} main {signature} {{ {body} }}")


@pytest.mark.parametrize(
    ("function", "exported", "verdict", "reason"),
    [
        (lambda x: x + torch.rand(()) * 1e-6, parsed("y = Identity(x)"), "not checked", "random"),
        (lambda x: x + random.random(), parsed("y = Identity(x)"), "not checked", "random"),
        (
            lambda x: x + random.SystemRandom().random(),
            parsed("y = Neg(x)"),
            "not checked",
            "random",
        ),
        (torch.neg, parsed("y = RandomNormalLike(x)"), "not checked", "RandomNormalLike"),
        (torch.neg, parsed("y = own.Neg(x)"), "not checked", "own:Neg"),
        (lambda x: x @ x, parsed("y = Neg(x)"), "not checked", "eager PyTorch fails"),
        (
            torch.neg,
            parsed("y = Neg(x)", "(float[3] x) => (float[3] y)"),
            "not checked",
            "do not fit",
        ),
        (torch.neg, parsed("y = Not(x)"), "wrong", "not valid ONNX"),
        (lambda x: (-x, x), parsed("y = Neg(x)"), "wrong", "it has 1 output, and the model 2"),
        (torch.Tensor.double, parsed("y = Identity(x)"), "wrong", "should be float64[2, 4]"),
        (torch.log, parsed("y = Log(x)"), "right", "agrees"),
        (lambda x: x.abs().log(), parsed("y = Log(x)"), "wrong", "nan for"),
    ],
)
def test_verdicts(function, exported, verdict, reason):
    report = lowerkit.check(function, exported, (X,))
    assert (report.verdict, report.ok) == (verdict, verdict == "right")
    assert reason in report.reason


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (lambda batch, **_: None, False),
        (lambda batch, x=None: None, False),
        (lambda x, **_: None, True),
        (lambda **_: None, True),
    ],
)
def test_a_last_dict_holds_the_keywords_only_if_the_call_then_fits(function, keywords):
    args, kwargs = nesting.Inputs(function, ({"x": 1},), None).call({})
    assert (args, kwargs) == (([], {"x": 1}) if keywords else ([{"x": 1}], {}))


def test_names_do_not_make_a_model_quantized_or_a_file_a_pte():
    codebook = type("Codebook", (nn.Identity,), {"__module__": "vector_quantize"})()
    exported = parsed("k = Constant<value_float = 1.1>()  y = Mul(x, k)")
    exported.producer_name = "ET12"
    assert lowerkit.check(codebook, exported, (X,)).verdict == "wrong"


def test_bfloat16_runs_where_it_can_and_otherwise_gets_advice():
    x = X.bfloat16()
    moved = parsed("y = Transpose(x)", "(bfloat16[2,4] x) => (bfloat16[4,2] y)")
    assert lowerkit.check(torch.t, moved, x).ok
    model = nn.Linear(4, 4).bfloat16()
    report = lowerkit.check(model, traced(model, (x,)), x)
    assert (report.verdict, "--to float32" in report.reason) == ("not checked", True)


def test_a_missing_runtime_names_its_extra(monkeypatch):
    monkeypatch.setattr(process, "_START", process._START + "; sys.modules['onnxruntime'] = None")
    report = lowerkit.check(torch.neg, parsed("y = Neg(x)"), X)
    advice = "onnxruntime is missing; install it with `pip install 'lowerkit[check]'`"
    assert (report.verdict, report.reason) == ("not checked", advice)


def test_a_runtime_that_crashes_leaves_the_caller_and_the_file(tmp_path, monkeypatch):
    start, children = process.Runtime._start, []

    def noting(runtime):
        start(runtime)
        children.append(runtime._child)

    def crashing(x):
        if len(x) == 1:
            children[0].send_signal(signal.SIGSEGV)
        return -x

    monkeypatch.setattr(process.Runtime, "_start", noting)
    onnx.save(parsed("y = Neg(x)", "(float[n,4] x) => (float[n,4] y)"), path := tmp_path / "m.onnx")
    report = lowerkit.check(crashing, path, X)
    assert [trial.verdict for trial in report.trials] == ["right", "not checked", "right"]
    assert (report.ok, "crashed with signal 11" in report.reason) == (False, True)
    assert path.exists()
    assert all(child.returncode is not None for child in children)


def test_names_from_a_model_are_escaped():
    name = "<script>\x1b[2J\n&"
    exported = parsed("y = Neg(x)")
    exported.graph.node[0].name = exported.graph.node[0].output[0] = name
    exported.graph.output[0].name = name
    report = lowerkit.check(nn.Sequential(collections.OrderedDict({name: nn.Tanh()})), exported, X)
    assert report.fault.module == report.fault.node == name
    assert "\x1b" not in str(report) + report._repr_html_()
    assert "<script" not in report._repr_html_()
    assert "<td>&lt;script&gt;\\x1b[2J\\n&amp;</td>" in report._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"exported": "absent.onnx"}, FileNotFoundError, "absent.onnx"),
        ({"exported": __file__}, ValueError, "not ONNX"),
        ({"exported": b""}, ValueError, "empty"),
        ({"exported": None}, TypeError, "cannot check a NoneType"),
        ({"model": "m.onnx"}, TypeError, "model must be"),
        ({"rtol": -1}, ValueError, "rtol must be"),
        ({"atol": float("nan")}, ValueError, "atol must be"),
        ({"more_inputs": X}, TypeError, "list of calls"),
        ({"more_inputs": [()]}, ValueError, "lacks the example's"),
    ],
)
def test_bad_arguments(arguments, error, message):
    given = {"model": torch.neg, "exported": parsed("y = Neg(x)"), "args": X} | arguments
    with pytest.raises(error, match=message):
        lowerkit.check(**given)
