import pytest
import torch

from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit

TRACE = 'File "/home/someone/net.py", line 3'


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for entry in [value] if hasattr(value, "ListFields") else value:
                yield from messages_in(entry)


def test_every_message_is_cleared():
    model = kit.weighty_model()
    model.graph.value_info.add(name="a").type.tensor_type.elem_type = 1
    model.functions[0].value_info.add(name="own").type.tensor_type.elem_type = 1
    model.functions[0].attribute_proto.add(name="unused", type=2, i=1)
    clean = model.SerializeToString()
    for message in list(messages_in(model)):
        if hasattr(message, "doc_string"):
            message.doc_string = TRACE
        if hasattr(message, "metadata_props"):
            message.metadata_props.add(key="origin", value=TRACE)
    assert kit.edited(model, "clear_metadata").SerializeToString() == clean


@pytest.mark.parametrize(
    ("value", "stays"),
    [
        ("Apache-2.0", True),
        ("https://example.com/models/net", True),
        ("google-bert/bert-base-uncased", True),
        ('{"0": "cat/dog", "eos": "</s>", "rate": "1 / 2"}', True),
        ("/home/someone/data", False),
        ("trained from /weights.pt", False),
        ('{"source":"/srv/runs/7"}', False),
        ("~/runs", False),
        ("C:\\Users\\someone", False),
        ("D:/runs", False),
        ("\\\\server\\share", False),
        ("file:///srv/runs", False),
        ("train.py(12): forward", False),
        ("Traceback (most recent call last):", False),
    ],
)
def test_the_models_own_entries_stay_unless_they_are_local(value, stays):
    model = kit.model_of("(float x) => (float y) { y = Abs(x) }")
    model.doc_string = value
    model.metadata_props.add(key="note", value=value)
    DynamoOnnxHelper(model).clear_metadata()
    assert (model.doc_string == value, len(model.metadata_props)) == (stays, stays)


class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


def test_an_export_no_longer_names_this_file(tmp_path):
    path = tmp_path / "net.onnx"
    torch.onnx.export(Net(4, 4).eval(), (torch.ones(1, 4),), path, dynamo=True, verbose=False)
    assert __file__.encode() in path.read_bytes()
    expected, editor = kit.results(path), DynamoOnnxHelper.load(path)
    editor.clear_metadata()
    editor.save(path)
    assert b".py" not in path.read_bytes()
    kit.assert_same(kit.results(path), expected)
