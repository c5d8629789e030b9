"""Cutting a model: keep_outputs, and a language model's head found by its structure."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from benchmarks import jobs, models
from onnx import numpy_helper

import lowerkit
from lowerkit import _cli
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from onnx_edit.floats import copy_of
from onnx_edit.kit import model_of, names

BODY = "a = MatMul(x, w)  b = lib.F(a)  d = Add(b, z)  e = lib.G(d)  y = MatMul(e, v)"


def chain(ir=10, outputs="float[N,2] y", body=BODY):
    listed = ", float[2,2] w, float[2,2] v" * (ir < 4)
    return model_of(
        f"""(float[N,2] x, float[2] z{listed}) => ({outputs})
            <float[2,2] w = {{1, 2, 3, 4}}, float[2,2] v = {{0, 1, 1, 0}}> {{ {body} }}""",
        "F (p) => (q) { q = lib.H(p) }",
        "G (p) => (q) { q = Neg(p) }",
        "H (p) => (q) { q = Abs(p) }",
        ir=ir,
    )


def shape_of(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def cut(model, wanted):
    DynamoOnnxHelper(model).keep_outputs(wanted)
    kit.assert_valid(model)
    return model


@pytest.mark.parametrize("ir", [3, 10])
@pytest.mark.parametrize("wanted", [["b", "a"], ("b", "a", "b")])
def test_what_the_outputs_do_not_need_is_dropped(ir, wanted):
    model = chain(ir)
    DynamoOnnxHelper(model).keep_outputs(wanted)
    assert kit.interface(model) == (["x"], ["b", "a"])
    assert (names(model.graph.initializer), names(model.functions)) == (["w"], ["F", "H"])
    assert names(model.graph.input) == ["x"] + ["w"] * (ir < 4)
    if ir >= 8:
        kit.assert_valid(model)
        assert list(map(shape_of, model.graph.output)) == [["N", 2]] * 2
        whole = kit.results(chain(outputs="float[N,2] b, float[N,2] a"))
        kit.assert_same(kit.results(model)[:2], whole[:2])


@pytest.mark.parametrize("name", ["y", "x", "w"])
def test_an_output_an_input_or_a_weight_may_be_kept(name):
    model = cut(onnx.shape_inference.infer_shapes(chain()), name)
    assert names(model.graph.output) == [name]
    assert len(model.graph.node) == 5 * (name == "y")
    assert name not in names(model.graph.value_info)


def test_a_branch_loses_the_results_that_nobody_reads():
    model = model_of(
        """(float[2] x, float[2] z, bool c) => (float[2] y, float[2] other) <float[2] w = {1, 2}> {
            a = Neg(x)  b = Neg(z)
            y, other = If(c) <
                then_branch = t () => (float[2] p, float[2] q) { p = Abs(a)  q = Mul(b, w) },
                else_branch = e () => (float[2] p, float[2] q) { q = Abs(b)  p = Neg(a) }> }"""
    )
    cut(model, ["y"])
    assert (names(model.graph.input), names(model.graph.initializer)) == (["x", "c"], [])
    assert sorted(kit.ops(model.graph)) == ["Abs", "If", "Neg", "Neg"]


def test_a_value_of_unknown_rank_gives_a_warning():
    model = chain(body="a = lib.Unknown(x)  y = Abs(a)")
    with pytest.warns(UserWarning, match="the rank of 'a' could not be inferred"):
        DynamoOnnxHelper(model).keep_outputs(["a"])
    assert kit.ops(model.graph) == ["Unknown"]


@pytest.mark.parametrize(
    ("wanted", "error", "message"),
    [
        (["a", "yy"], LookupError, "no value named 'yy'; near names: 'y'"),
        (["p"], ValueError, "'p' is inside a subgraph"),
        ([], ValueError, "at least one output"),
    ],
)
def test_a_refusal_changes_nothing(wanted, error, message):
    before = copy_of(model := kit.weighty_model())
    with pytest.raises(error, match=message):
        DynamoOnnxHelper(model).keep_outputs(wanted)
    assert model == before


def test_the_command_leaves_the_dropped_weights_out_of_the_data_file(tmp_path, capsys):
    path = str(kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file"))
    assert _cli.main(["edit", path, path, "--outputs", "a", "--outputs", "t"]) == 0
    line = "kept 2 outputs; dropped 6 nodes, 1 weight, 1 input, 1 function"
    assert capsys.readouterr().out.startswith(line)
    assert (tmp_path / "m.onnx.data").stat().st_size == 48 * 48 * 4
    kit.assert_valid(path_model := onnx.load(path))
    assert names(path_model.graph.output) == ["a", "t"]


def language_model(head, outputs="float[N,7] y"):
    """Seven words of width three. `h` has the hidden states."""
    model = model_of(
        f"""(int64[N] ids, bool c) => ({outputs}, float[N,3] cache)
            <float k = {{2}}, int64[2] flat = {{-1, 3}}, int64[2] full = {{-1, 7}}>
            {{ cache = Gather(table, ids)  h = MatMul(cache, square)  {head} }}"""
    )
    shapes = {"table": (7, 3), "square": (3, 3), "rows": (7, 3), "columns": (3, 7), "bias": (7,)}
    for name, shape in shapes.items():
        if name in head or name in ("table", "square"):
            values = np.random.default_rng(0).normal(size=shape).astype("f4")
            model.graph.initializer.append(numpy_helper.from_array(values, name))
    model.graph.initializer.append(numpy_helper.from_array(np.ones((3, 7), "u1"), "codes"))
    return model


def branch(name, weight):
    return f"{name}_branch = g () => (float[N,7] r) {{ r = MatMul(h, {weight}) }}"


@pytest.mark.parametrize(
    "head",
    [
        "y = MatMul(h, columns)",
        "t = Transpose(table)  y = MatMul(h, t)",
        "m = MatMul(h, columns)  y = Add(bias, m)",
        "f = Reshape(h, flat)  g = Gemm<transB = 1>(f, rows, bias)  y = Reshape(g, full)",
        "m = MatMul(h, columns)  d = Div(m, k)  t = Tanh(d)  s = Mul(t, k)  y = Cast<to = 1>(s)",
        """q, s, z = DynamicQuantizeLinear(h)  m = MatMulInteger(q, codes, z)  f = Cast<to = 1>(m)
           both = Mul(s, k)  y = Mul(f, both)""",
        f"t = Transpose(table)  y = If(c) <{branch('then', 't')}, {branch('else', 'columns')}>",
    ],
)
def test_a_head_is_found_by_its_structure(head):
    DynamoOnnxHelper(model := language_model(head)).remove_lm_head_layer()
    kit.assert_valid(model)
    assert (kit.interface(model), shape_of(model.graph.output[0])) == (
        (["ids", "c"], ["y", "cache"]),
        ["N", 3],
    )
    assert names(model.graph.initializer) == ["table", "square"]
    plain = language_model("y = Identity(h)", "float[N,3] y")
    for condition in True, False:
        feed = {"ids": np.array([1, 6]), "c": np.array(condition)}
        found, expected = (
            onnxruntime.InferenceSession(m.SerializeToString()) for m in (model, plain)
        )
        kit.assert_same(found.run(None, feed), expected.run(None, feed))


@pytest.mark.parametrize(
    ("head", "output"),
    [
        ("y = MatMul(h, square)", "float[N,3] y"),
        ("m = MatMul(h, columns)  y = Softmax(m)", "float[N,7] y"),
    ],
)
def test_another_last_layer_is_no_head(head, output):
    before = copy_of(model := language_model(head, output))
    with pytest.warns(UserWarning, match="no output with a column for each row of an embedding"):
        DynamoOnnxHelper(model).remove_lm_head_layer()
    assert model == before


@pytest.mark.filterwarnings("ignore")
def test_the_tied_head_of_an_export(tmp_path):
    job = jobs.built_in_decoder(1, width=192, words=100)
    jobs.export(job, path := tmp_path / "model.onnx", dynamo=False)
    assert _cli.main(["edit", str(path), str(path), "--remove-lm-head"]) == 0
    onnx.checker.check_model(path, full_check=True)
    hidden, inputs = [], job.inputs_of(3, 7)
    job.model.norm.register_forward_hook(lambda *call: hidden.append(call[-1].detach()))
    job.model(*inputs)
    feed = {f"input_{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(path).run(None, feed), hidden, atol=1e-4
    )


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", [models.GPT2, models.SMOLLM])
def test_the_head_of_a_real_language_model(name, dynamo, tmp_path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1, vocab_size=300)
    config.bos_token_id = config.eos_token_id = config.pad_token_id = 0
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    named = models.hub_inputs(network, 2, 5)
    job = jobs.Job(
        models.FirstOutput(network, list(named)).eval(),
        lambda *_: tuple(named.values()),
        ((jobs.TEXT, jobs.TEXT),),
    )
    with lowerkit.patched():
        jobs.export(job, path := tmp_path / "model.onnx", dynamo=dynamo)
    assert _cli.main(["edit", str(path), str(path), "--remove-lm-head"]) == 0
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    feed = zip(names(session.get_inputs()), map(torch.Tensor.numpy, named.values()), strict=True)
    expected = network.base_model(**named)[0].detach().numpy()
    np.testing.assert_allclose(session.run(None, dict(feed))[0], expected, atol=1e-4)
    assert session.get_outputs()[0].shape[-1] == config.hidden_size
