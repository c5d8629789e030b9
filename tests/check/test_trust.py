"""No false alarm on real networks, and no miss among the faults that lowerkit mends."""

import pytest
import torch
from benchmarks import jobs, models

import lowerkit
from check import kit
from onnx_fixes import judge
from onnx_fixes.examples import EXAMPLES
from opset13 import examples, oracle
from support.hosts import needs

pytestmark = [pytest.mark.sweep, needs("torch==2.13.0", "later releases mend some faults")]


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", jobs.NETWORKS)
def test_a_real_network_is_right(name, dynamo, tmp_path):
    lowerkit.patch()
    job = jobs.NETWORKS[name](None)
    jobs.export(job, tmp_path / "model.onnx", dynamo=dynamo)
    report = lowerkit.check(job.model, tmp_path / "model.onnx", job.inputs())
    assert (report.ok, len(report.trials) > 2) == (True, True), report


@pytest.mark.parametrize("dynamo", [True, False])
def test_one_wrong_weight_in_bert_is_found(dynamo, tmp_path):
    lowerkit.patch()
    job = jobs.NETWORKS["BERT-base"](None)
    jobs.export(job, tmp_path / "model.onnx", dynamo=dynamo)
    name = "model.encoder.layer.8.attention.self.key"
    job.model.get_submodule(name).weight.data[5] *= -1
    assert lowerkit.check(job.model, tmp_path / "model.onnx", job.inputs()).fault.module == name


def test_a_model_above_2_gb(tmp_path):
    lowerkit.patch()
    model, inputs = models.linear_stack(34)
    torch.onnx.export(model, inputs, tmp_path / "model.onnx", dynamo=False)
    assert lowerkit.check(model, tmp_path / "model.onnx", inputs).ok
    model[30].bias.data += 1
    assert lowerkit.check(model, tmp_path / "model.onnx", inputs).fault.module == "30"


# These are off by 1, in an output that also holds 1e9.
BELOW_THE_TOLERANCE = ("small_argument 0", "small_argument 1")


@pytest.mark.parametrize("fix", EXAMPLES)
def test_what_stocks_default_exporter_gets_wrong_is_never_right(fix):
    lowerkit.patch("onnx")
    for case in EXAMPLES[fix]:
        if judge.judge([case])[0].verdict is judge.Verdict.WRONG:
            model = kit.of(case.function, layer=case.layer)
            axes = (tuple(judge._axes(case)),) if case.dynamic_axes else None
            inputs = tuple(x.clone() for x in case.inputs)
            program = torch.onnx.export(model, inputs, dynamic_shapes=axes, verbose=False)
            more = map(tuple, case.more_inputs.values())
            report = lowerkit.check(model, program, case.inputs, more_inputs=more)
            if case.label in BELOW_THE_TOLERANCE:
                report = lowerkit.check(model, program, case.inputs, rtol=1e-3, atol=1e-3)
            is_excused = "random" in report.reason or "not find an implementation" in report.reason
            assert report.verdict == "wrong" or (is_excused and not report.ok), (case.label, report)


@pytest.mark.parametrize("case", examples.MENDED, ids=str)
def test_what_stocks_torchscript_exporter_gets_wrong_is_never_right(case):
    function = oracle.function_of(case.code, len(case.inputs))
    model = function if case.scripted else oracle.Probed(function, case.probed)
    try:
        exported = oracle.export(case)
        runner = oracle.load(exported)
    except Exception:  # stock refuses it, or is not silent
        return
    for feed, expected in oracle.runs(case):
        try:
            oracle.assert_computes(runner, feed, expected, tolerance=0.01)
        except Exception:
            example, more = case.arguments(case.traced_sizes), [tuple(feed.values())]
            # A fraction of one quantization step is within the default tolerance.
            limits = {"rtol": 0.01, "atol": 0.01} if "fake_quantize" in case.code else {}
            report = lowerkit.check(model, exported, example, more_inputs=more, **limits)
            assert report.verdict == "wrong"
            return
