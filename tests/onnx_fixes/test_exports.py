"""What a user's export does with the fixes on, beyond the result of one call."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset18
from torch import nn

import lowerkit
from support import python
from support.hosts import needs
from support.onnx_files import Computed

pytestmark = [
    needs("torch>=2.13", "the fixes stay off with older releases"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def patched():
    lowerkit.patch()


def export(model, *inputs, **options):
    return torch.onnx.export(model.eval(), inputs, verbose=False, **options).model_proto


def run(proto, *inputs):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = {x.name: y.numpy() for x, y in zip(proto.graph.input, inputs, strict=True)}
    return session.run(None, feeds)


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def fixes(target="onnx_fixes"):
    return lowerkit.status()[target].fixes


def test_a_users_lowering_wins():
    model, x = Computed(lambda _, x: x.sign()), torch.ones(2)
    before = fixes()

    def negate(self):
        return opset18.Neg(self)

    proto = export(model, x, custom_translation_table={torch.ops.aten.sign.default: negate})
    assert operators(proto) == ["Neg"]
    assert fixes() == before


@pytest.mark.parametrize("opset", [18, 23])
def test_a_query_that_sees_no_key_gets_zeros_only_on_request(opset):
    model = Computed(lambda _, x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    inputs = torch.randn(1, 1, 2, 4), torch.tensor([[True, True], [False, False]])
    usual = export(model, *inputs, opset_version=opset)
    lowerkit.unpatch()
    assert usual == export(model, *inputs, opset_version=opset)
    lowerkit.patch("exact_attention")
    [found] = run(export(model, *inputs, opset_version=opset), *inputs)
    np.testing.assert_allclose(found, model(*inputs), atol=1e-5)
    assert fixes("exact_attention")["exact_attention"]


def test_a_refusal_names_the_node_its_line_and_the_cause():
    class Pool(nn.Module):
        def forward(self, x):
            return F.adaptive_max_pool2d(x, 3, return_indices=True)

    shapes = ({2: torch.export.Dim.DYNAMIC},)
    with pytest.raises(torch.onnx.OnnxExporterError) as raised:
        export(Pool(), torch.ones(1, 1, 6, 6), dynamic_shapes=shapes)
    line = Pool.forward.__code__.co_firstlineno + 1
    raised.match(rf"node 'adaptive_max_pool2d'.*indices.* from .*test_exports.py:{line}: return F")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"proj_size": 3}])
def test_a_recurrent_layer_keeps_its_length_dynamic_in_every_export(mode, options):
    layer, longer = nn.LSTM(2, 4, **options), torch.randn(9, 1, 2)
    for length in 4, 5:
        with mode():
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            proto = export(layer, torch.randn(length, 1, 2), dynamic_shapes=shapes)
        np.testing.assert_allclose(run(proto, longer)[0], layer(longer)[0].detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16])
def test_numbers_in_a_function_that_stock_gets_right_are_no_fault(dtype):
    model = Computed(lambda _, x: x[0].addmv(x, x[0], beta=2.5, alpha=1.5))
    ours = export(model, torch.ones(2, 2, dtype=dtype))
    lowerkit.unpatch()
    assert operators(ours) == operators(export(model, torch.ones(2, 2, dtype=dtype)))


def test_as_strided_is_refused_only_if_it_reads_across_a_gap():
    def windows(_, x):
        views = x[x.size(0) // 2 :], x[:1].expand(3, 4), x[:, :3], x[x.size(0) // 2 :].t()
        return [view.as_strided((2, 2), (1, 1)) for view in views]

    model, shapes = Computed(windows), (({0: torch.export.Dim.DYNAMIC},),)
    proto = export(model, torch.ones(6, 4), dynamic_shapes=shapes)
    x = torch.arange(32.0).reshape(8, 4)
    np.testing.assert_array_equal(run(proto, x), model(x))
    with pytest.raises(torch.onnx.OnnxExporterError, match="one stretch of memory"):
        export(Computed(lambda _, x: x[:, :3].as_strided((2, 2), (2, 1))), x)


def test_a_float_that_is_read_twice_is_widened_once():
    def doubled(_, x):
        factor = x.size(0) * 0.1
        for _ in range(8):
            factor = factor + factor
        return x * factor

    shapes = (({0: torch.export.Dim.DYNAMIC},),)
    proto = export(Computed(doubled), torch.ones(3), dynamic_shapes=shapes, optimize=False)
    assert operators(proto).count("Add") == 8


def test_a_fix_applies_inside_a_branch():
    def choose(_, x, y):
        return torch.cond(x.sum() > 0, lambda x, y: x.atan2(y), lambda x, y: x // y, (x, y))

    model, y = Computed(choose), torch.tensor([-1.0, 0.1])
    proto = export(model, y, y + 1)
    for x in torch.tensor([0.0, 1.0]), torch.tensor([-9.0, 1.0]):
        np.testing.assert_allclose(run(proto, x, y)[0], model(x, y), 1e-6)


def test_random_numbers_are_drawn_apart_and_in_each_run():
    def draw(_, x):
        half = torch.full((999,), 0.5)
        return x.bernoulli(), x.bernoulli(), half.bernoulli(), F.dropout(x, 0.5), F.dropout(x, 0.5)

    x = torch.full((999,), 0.5)
    proto = export(Computed(draw), x)
    drawn = run(proto, x)
    assert len({each.tobytes() for each in drawn}) == len(drawn)
    assert all(0.4 < each.mean() < 0.6 for each in drawn)
    assert all(
        tensor.dims != [999] or len(set(tensor.raw_data)) < 3 for tensor in proto.graph.initializer
    )


def test_each_element_has_a_draw_of_its_own():
    x = torch.ones(50)
    model = Computed(lambda _, x: (torch.normal(0.0, x), torch.multinomial(x, 50)))
    assert [len(set(drawn)) for drawn in run(export(model, x), x)] == [50, 50]


@pytest.mark.sweep
def test_the_command_names_what_it_mended(tmp_path):
    script = tmp_path / "export.py"
    script.write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x + 1e-8\n"
        "torch.onnx.export(Model().eval(), (torch.ones(2),), 'model.onnx')\n"
    )
    *earlier, last = python(
        "-m", "lowerkit", "run", "--verify", script, cwd=tmp_path
    ).stderr.splitlines()
    assert "mended small_constant (1)" in "".join([*earlier[-1:], last])
    assert "lowerkit has mended small_constant" in "".join(earlier)
