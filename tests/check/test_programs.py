"""`lowerkit.check` on ExecuTorch's programs, on exported ones and on NNAPI's models."""

import pytest
import torch
from torch import nn

import lowerkit
from support.hosts import needs
from support.onnx_files import Computed

X = torch.linspace(-1, 1, 32).reshape(4, 8)
ROWS = (({0: torch.export.Dim("rows", min=3, max=6)},),)
needs_executorch = needs("executorch>=1.4", "it is the host")


def network():
    return Computed(lambda m, x: m.linear(x).relu().cumsum(1), linear=nn.Linear(8, 8))


def spoiled(model):
    with torch.no_grad():
        model.linear.bias += 0.1
    return model


def outcomes(report):
    return [(trial.sizes, trial.verdict) for trial in report.trials]


def test_an_exported_program():
    model = network()
    program = torch.export.export(model, (X,), dynamic_shapes=ROWS)
    assert outcomes(lowerkit.check(model, program, X)) == [(f"[{n}, 8]", "right") for n in "435"]
    assert lowerkit.check(network(), program, X).verdict == "wrong"


@needs_executorch
def test_a_pte_as_a_program_and_as_files(tmp_path):
    from executorch import exir

    from support import lowerings

    lowerkit.patch()
    model, config = network(), exir.ExecutorchBackendConfig(external_constants=True)
    program = torch.export.export(model, (X,), dynamic_shapes=ROWS)
    edge, manager = lowerings.whole(program, list, config)
    assert outcomes(lowerkit.check(model, manager, X)) == [(f"[{n}, 8]", "right") for n in "435"]
    manager.save(path := str(tmp_path / "model.pte"))
    manager.write_tensor_data_to_file(str(tmp_path))
    assert outcomes(lowerkit.check(spoiled(model), path, X))[-1] == ("[5, 8]", "wrong")
    with pytest.raises(TypeError, match="to_executorch"):
        lowerkit.check(model, edge, X)


@needs_executorch
@pytest.mark.sweep
def test_a_pte_with_a_missing_kernel_or_data_file_is_not_checked():
    from executorch import exir

    from support import lowerings

    model = network()
    for config in exir.ExecutorchBackendConfig(external_constants=True), None:
        _, manager = lowerings.whole(torch.export.export(model, (X,)), list, config)
        renamed = manager.buffer.replace(b"aten::cumsum", b"aten::absent")
        report = lowerkit.check(model, manager.buffer if config else renamed, X)
        assert report.verdict == "not checked"
        assert config or "aten::absent" in report.reason


@needs_executorch
def test_tosa_delegates_run_on_the_reference_model_with_the_operators_between_them():
    from support import tosa_graphs

    def function(m, x):
        return m.linear(m.conv(x).flatten(1).topk(8).values)

    lowerkit.patch()
    model = Computed(function, conv=nn.Conv2d(3, 2, 3), linear=nn.Linear(8, 8))
    image = torch.randn(1, 3, 5, 5)
    parts, pte = tosa_graphs.lowered(torch.export.export(model, (image,)), "TOSA-1.0+FP")
    report = lowerkit.check(model, pte, image, more_inputs=[-image])
    assert (len(parts), report.reason) == (
        2,
        "the TOSA reference model agrees with eager PyTorch on 2 sets of inputs",
    )


@needs("torch<2.16", "it has NNAPI")
def test_an_nnapi_model_with_a_flexible_size(tmp_path):
    from torch.backends._nnapi import prepare

    lowerkit.patch("nnapi")
    model = Computed(lambda m, x: m.linear(x).relu(), linear=nn.Linear(8, 8))
    converted = prepare.convert_model_to_nnapi(torch.jit.trace(model, X), [torch.zeros(0, 8)])
    assert outcomes(lowerkit.check(model, converted, X))[-1] == ("[5, 8]", "right")
    converted.save(path := str(tmp_path / "model.pt"))
    assert lowerkit.check(model, path, X).ok
    assert lowerkit.check(network(), converted, X).verdict == "wrong"
