"""The default exporter warns as stock does: the same words, class, file and line."""

import io
import warnings

import torch

from support import served_by


def warnings_of_an_export():
    model = torch.nn.Linear(2, 2).train()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "verbose": False}
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.onnx.export(model, (torch.ones(2, 2),), io.BytesIO(), dynamo=True, **options)
    return {(str(each.message), each.category, each.filename, each.lineno) for each in caught}


def test_warnings_are_stocks():
    first = warnings_of_an_export()
    with served_by("onnx_export"):
        ours = warnings_of_an_export()
    # A first export also has the warnings of the modules that it imports.
    assert warnings_of_an_export() <= ours <= first
    assert any(filename == __file__ for _, _, filename, _ in ours)
