"""onnxruntime's own class under `patch`, its subclasses, and `helper.model`."""

import copy
import gc
import importlib
import inspect
import pickle

import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.transformers import dynamo_onnx_helper as host
from onnxruntime.transformers import onnx_model_phi

import lowerkit
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from support import output_of, served_by

MODULES = ["onnxruntime.transformers.dynamo_onnx_helper", "dynamo_onnx_helper"]


def test_the_signatures_are_stocks():
    for name, stock in inspect.getmembers(host.DynamoOnnxHelper, inspect.isfunction):
        found = inspect.signature(getattr(DynamoOnnxHelper, name)).parameters.values()
        wanted = inspect.signature(stock).parameters.values()
        assert [(p.name, p.default) for p in found] == [(p.name, p.default) for p in wanted]


@pytest.mark.parametrize(
    "edit",
    [
        ("update_edges", {"x": "in", "d": "dropped"}),
        ("unroll_function", "F"),
        ("remove_dropout_layer",),
        ("remove_function", "Neg", 0, 0),
        ("convert_constants_to_initializers",),
        ("add_initializer", "w", 10, [2], [1.5, 2.5]),
        ("add_initializer", "w", 6, [2], [1, -2], False),
        ("clear_metadata",),
    ],
    ids=lambda edit: edit[0],
)
def test_the_same_bytes_where_stock_is_right(edit):
    models = []
    for kind in (host.DynamoOnnxHelper, DynamoOnnxHelper):
        model = kit.model_of(
            """(float[2] x) => (float[2] y) { k = Constant<value = float[2] {1, 2}>()
                s = Mul(x, k)  d = Dropout(s)  n = Neg(d)  y = lib.F(n) }""",
            "F (a) => (b) { [square] c = Mul(a, a)  b = Abs(c) }",
        )
        model.graph.node[1].metadata_props.add(key="namespace", value="net")
        kit.apply(kind(model), *edit)
        models.append(model)
    assert models[0] == models[1]
    assert models[0].SerializeToString() == models[1].SerializeToString()


@pytest.mark.parametrize("name", MODULES)
def test_both_module_names_are_served_and_restored(name, tmp_path):
    module = importlib.import_module(name)
    stock = module.DynamoOnnxHelper
    before, model = dict(vars(stock)), kit.weighty_model()
    hook = "helper_methods" if "." in name else "helper_by_short_name"
    with served_by(hook, calls=3):
        editor = stock.load(kit.write(model, tmp_path / "in.onnx"))
        assert isinstance(editor, stock)
        assert isinstance(editor.model, module.OnnxModel)
        editor.unroll_function("F")
        editor.convert_constants_to_initializers()
        stock.fold_transpose_initializers(editor.model.model)
        editor.save(tmp_path / "out.onnx")
    assert dict(vars(stock)) == before
    kit.assert_same(kit.results(tmp_path / "out.onnx"), kit.results(model))


def test_a_changed_signature_declines(monkeypatch):
    monkeypatch.setattr(host.DynamoOnnxHelper, "clear_metadata", lambda self, deep: None)
    before = dict(vars(host.DynamoOnnxHelper))
    with pytest.warns(RuntimeWarning, match="clear_metadata takes other parameters"):
        lowerkit.patch("onnx_helper")
    assert dict(vars(host.DynamoOnnxHelper)) == before


@pytest.mark.parametrize("attention", ["MultiHeadAttention", "PagedAttention"])
def test_phi2_is_preprocessed(attention):
    model = kit.model_of(
        """(float[2] arg0, float[2] arg1) => (float[2] lm_head_1, float[2] out1, float[2] out2) {
            hidden, out1, out2 = lib.x_modeling_phi_PhiModel_model_1(arg0, arg1)
            lm_head_1 = lib.nn_Linear_lm_head_1(out1, out2, hidden) }""",
        """x_modeling_phi_PhiModel_model_1 (l_input_ids_, key_states)
            => (final, model_layers_0_1, model_layers_0_1_1) {
            e = Abs(l_input_ids_)  logits = lib.nn_Dropout_1(e)
            model_layers_0_1, model_layers_0_1_1, final =
                lib.x_modeling_phi_PhiDecoderLayer_model_layers_0_1(logits, key_states) }""",
        "nn_Dropout_1 (a) => (b) { b = Identity(a) }",
        "nn_Linear_lm_head_1 (a, b, c) => (d) { d = Neg(c) }",
    )
    with served_by("helper_by_short_name"):
        processor = onnx_model_phi.Phi2PreProcessor(model, 2, 8)
        processor.preprocess_onnx(getattr(onnx_model_phi.AttentionOpType, attention))
    layer, is_paged = "modeling_phi_PhiDecoderLayer_model_layers_0_1", attention == "PagedAttention"
    assert kit.ops(model.graph) == ["Abs", layer] + ["nn_Linear_lm_head_1"] * (not is_paged)
    inputs, outputs = kit.interface(model)
    assert (inputs[0], inputs[-1]) == ("input_ids", "past_key_0")
    assert outputs == ["logits"] + ["present_key_0", "present_value_0"] * (not is_paged)


def test_the_model_has_onnxruntimes_methods_and_no_stale_caches():
    model = kit.model_of(
        "(float x, bool c) => (float y) { y = lib.F(x, c) }",
        """F (x, c) => (y) { y = If(c) <then_branch = a () => (float p) { p = Abs(x) },
                                        else_branch = b () => (float q) { q = Neg(x) }> }""",
    )
    editor = DynamoOnnxHelper(model)
    assert editor.model.graph() is model.graph
    assert editor.model.functions() == [list(editor.model.functions)]
    assert len(editor.model.nodes()) == 1
    editor.unroll_function("F")
    assert len(editor.model.nodes()) == 3
    assert copy.deepcopy(editor).model.model == model
    with pytest.raises(AttributeError, match="no attribute 'nonsense'"):
        _ = editor.model.nonsense


def test_onnxruntimes_methods_get_the_weights_that_are_on_disk(tmp_path):
    model = kit.weighty_model()
    view = DynamoOnnxHelper.load(kit.write(model, tmp_path / "in.onnx")).model
    assert view.get_initializer("w") == model.graph.initializer[0]
    constant = numpy_helper.to_array(model.graph.node[1].attribute[0].t)
    kit.assert_same([view.get_constant_value("k")], [constant])
    view.save_model_to_file(str(tmp_path / "out.onnx"))
    assert onnx.load(tmp_path / "out.onnx") == model


def test_its_static_methods_get_them_too(tmp_path):
    model = kit.weighty_model()
    view = DynamoOnnxHelper.load(kit.write(model, tmp_path / "in.onnx")).model
    assert view.has_same_value(model.graph.initializer[0], tensor2=view.model.graph.initializer[0])
    view.save(view.model, str(tmp_path / "out.onnx"))
    assert onnx.load(tmp_path / "out.onnx") == model


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda editor: host.DynamoOnnxHelper(editor.model.model)]
)
def test_another_helper_keeps_the_weights_of_the_first(duplicate, tmp_path):
    model = kit.weighty_model()
    path = kit.write(model, tmp_path / "m.onnx")
    with served_by("helper_methods"):
        editor = duplicate(host.DynamoOnnxHelper.load(path))
        gc.collect()
        editor.clear_metadata()
        editor.save(tmp_path / "out.onnx")
        editor.model.save_model_to_file(str(path))
    for each in (path, tmp_path / "out.onnx"):
        kit.assert_same(kit.results(each), kit.results(model))


def test_a_helper_that_has_lost_its_weights_writes_nothing(tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx")
    before, pickled = kit.tree(tmp_path), pickle.dumps(DynamoOnnxHelper.load(path))
    gc.collect()
    with pytest.raises(ValueError, match="a helper that no longer exists"):
        pickle.loads(pickled).model.save_model_to_file(str(path))
    assert kit.tree(tmp_path) == before


def test_editing_imports_neither_torch_nor_onnxruntime(tmp_path):
    code = """
        import sys
        from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
        editor = DynamoOnnxHelper.load(sys.argv[1])
        editor.fold_transpose_initializers(editor.model.model)
        editor.save(sys.argv[1])
        print(sorted({"torch", "onnxruntime", "onnx_ir"} & set(sys.modules)))
    """
    assert output_of(code, kit.write(kit.weighty_model(), tmp_path / "in.onnx")) == "[]"
