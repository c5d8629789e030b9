"""Faults, large models and weights that are not in RAM."""

import io
import os
import signal
import tempfile

import onnx
import pytest
import safetensors.torch
import torch
from torch.onnx._internal.exporter import _core

import lowerkit
from lowerkit._weights import torch_memory
from lowerkit.onnx._file import skeleton
from support import file_size_limit, listing, output_of, served_by
from support.onnx_files import Computed, assert_computes, layers, traced_bytes


@pytest.fixture(params=["traced", "traced, large", "embedded", "external"])
def save(request, monkeypatch):
    """Writes a good model to a path, in each of the ways that there are."""
    example = layers()
    if request.param == "traced, large":
        monkeypatch.setattr(skeleton, "LARGEST_MODEL", 10_000)
    if request.param.startswith("traced"):
        return lambda path: torch.onnx.export(*example, path, dynamo=False)
    with lowerkit.patched("onnx"):
        program = torch.onnx.export(*example, verbose=False)
    return lambda path: program.save(path, external_data=request.param == "external")


def test_a_fault_leaves_the_old_files_and_the_next_export_works(
    tmp_path, save, monkeypatch, request
):
    is_traced = request.node.callspec.params["save"].startswith("traced")
    hook = "torchscript_export" if is_traced else "onnx_save"
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old model")
    (tmp_path / "model.onnx.data").write_bytes(b"old data")
    before = listing(tmp_path)
    lowerkit.patch("onnx")
    with file_size_limit(20_000), pytest.raises(OSError, match=r"too large: '.*model\.onnx"):
        save(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        save(tmp_path / "absent" / "model.onnx")
    with monkeypatch.context() as change:
        read = torch_memory.in_pieces
        change.setattr(
            torch_memory, "in_pieces", lambda t: os.kill(os.getpid(), signal.SIGINT) or read(t)
        )
        with pytest.raises(KeyboardInterrupt):
            save(path)
    assert listing(tmp_path) == before
    with served_by(hook, calls=1):
        save(path)
    onnx.checker.check_model(path)


@pytest.mark.parametrize("save", ["traced, large", "external"], indirect=True)
def test_a_data_file_that_is_a_link_into_another_folder_is_refused(tmp_path, save):
    (folder := tmp_path / "new").mkdir()
    (tmp_path / "weights").write_bytes(b"another model's")
    (folder / "model.onnx.data").symlink_to(tmp_path / "weights")
    lowerkit.patch("onnx")
    with pytest.raises(ValueError, match=r"model\.onnx\.data' is a link"):
        save(folder / "model.onnx")
    assert listing(folder) == {"model.onnx.data": b"another model's"}

    (folder / "model.onnx.data").unlink()
    (tmp_path / "alias").symlink_to(folder)
    save(tmp_path / "alias" / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx")


@pytest.mark.parametrize("save", ["traced, large", "external"], indirect=True)
def test_a_model_is_not_parted_from_its_data_and_no_other_file_suffers(tmp_path, save):
    (tmp_path / "v1").mkdir()
    (tmp_path / "latest.onnx").symlink_to("v1/model.onnx")
    (tmp_path / "weights").write_bytes(b"another model's")
    (tmp_path / "model.onnx.data").symlink_to("weights")
    lowerkit.patch("onnx")
    with pytest.raises(ValueError, match="link out of its folder, which would part"):
        save(tmp_path / "latest.onnx")
    save(tmp_path / "model.onnx")
    onnx.load(tmp_path / "model.onnx")
    assert (tmp_path / "weights").read_bytes() == b"another model's"
    save(os.devnull)
    assert not os.path.exists(f"{os.devnull}.data")


def test_a_save_needs_no_temporary_folder_and_reaches_an_open_file(tmp_path, save, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    (path := tmp_path / "model.onnx").write_bytes(b"old model")
    lowerkit.patch("onnx")
    with open(path, "rb") as file:
        save(path)
        assert file.read() == path.read_bytes()
    onnx.checker.check_model(path)
    assert listing(tmp_path).keys() <= {"model.onnx", "model.onnx.data"}


def test_the_next_export_works_after_one_that_raised(tmp_path):
    model, inputs = layers()
    expected = traced_bytes(model, inputs)
    unsupported = Computed(lambda m, x: torch.linalg.qr(m.net(x))[0], net=model)
    with served_by("torchscript_export", calls=1):
        with pytest.raises(torch.onnx.errors.UnsupportedOperatorError):
            torch.onnx.export(unsupported, inputs, tmp_path / "model.onnx", dynamo=False)
        assert traced_bytes(model, inputs) == expected
    assert listing(tmp_path) == {}


@pytest.mark.parametrize("name", ["model.onnx", "größe a..b.onnx"])
def test_a_large_traced_model_gets_one_aligned_data_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(skeleton, "LARGEST_MODEL", 10_000)
    model, inputs = layers(width=400)
    with served_by("torchscript_export", calls=2):
        torch.onnx.export(model, inputs, tmp_path / name, dynamo=False)
        first = listing(tmp_path)
        torch.onnx.export(model, inputs, str(tmp_path / name), dynamo=False)
    assert listing(tmp_path) == first
    assert first.keys() == {name, f"{name}.data".replace("..", "_.")}
    weights = onnx.load(tmp_path / name, load_external_data=False).graph.initializer
    places = [onnx.external_data_helper.ExternalDataInfo(w) for w in weights if w.external_data]
    assert [(place.offset % 4096, place.length) for place in places] == [
        (0, 400 * 800 * 4),
        (0, 800 * 40 * 4),
    ]
    assert_computes(tmp_path / name, model, inputs)


def test_a_large_traced_model_keeps_the_sizes_that_shape_inference_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(skeleton, "LARGEST_MODEL", 200_000)
    model = Computed(lambda m, x: m.net(x).split(1, dim=1)[5], net=torch.nn.Linear(64, 1100))
    inputs = (torch.randn(2, 64),)
    with served_by("torchscript_export", calls=1):
        torch.onnx.export(model, inputs, tmp_path / "model.onnx", dynamo=False)
    assert len(listing(tmp_path)) == 2
    assert_computes(tmp_path / "model.onnx", model, inputs)


def test_a_large_traced_model_is_refused_before_a_file_object_gets_any(monkeypatch):
    monkeypatch.setattr(skeleton, "LARGEST_MODEL", 10_000)
    file = io.BytesIO()
    with lowerkit.patched("onnx"), pytest.raises(RuntimeError, match="give a file path"):
        torch.onnx.export(*layers(), file, dynamo=False)
    assert file.getvalue() == b""


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("source", ["safetensors", "torch.load"])
def test_mapped_weights_are_written_from_their_mapping(tmp_path, monkeypatch, source, dynamo):
    model, inputs = layers()
    if source == "safetensors":
        safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
        weights = safetensors.torch.load_file(tmp_path / "weights")
    else:
        torch.save(model.state_dict(), tmp_path / "weights")
        weights = torch.load(tmp_path / "weights", mmap=True)
    model.load_state_dict(weights, assign=True)
    addresses, write = set(), lowerkit._C.write

    def recording_write(sink, segments, *rest):
        def recorded():
            for segment in segments:
                addresses.add(hasattr(segment, "ctypes") and segment.ctypes.data)
                yield segment

        return write(sink, recorded(), *rest)

    monkeypatch.setattr(lowerkit._C, "write", recording_write)
    with served_by("onnx_save" if dynamo else "torchscript_export"):
        torch.onnx.export(model, inputs, tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    assert {weights[name].data_ptr() for name in ("0.weight", "2.weight")} <= addresses
    assert_computes(tmp_path / "model.onnx", model, inputs)


def test_weights_on_another_device_come_over_in_pieces(tmp_path, monkeypatch, other_device):
    model, inputs = layers()
    program = torch.onnx.export(model, inputs, optimize=False, verbose=False)
    for value in program.model.graph.initializers.values():
        value.const_value = _core.TorchTensor(value.const_value.raw.detach().to(other_device))
    sizes, read = [], torch_memory.as_array
    monkeypatch.setattr(torch_memory, "PIECE_BYTES", 4096)
    monkeypatch.setattr(
        torch_memory, "as_array", lambda t, **named: sizes.append(t.nbytes) or read(t, **named)
    )
    with served_by("onnx_save"):
        program.save(tmp_path / "model.onnx")
    assert max(sizes) == 4096
    assert_computes(tmp_path / "model.onnx", model, inputs)


@pytest.mark.sweep
def test_a_dtensor_is_refused_by_name(tmp_path):
    code = """
        import sys, torch, lowerkit
        from torch.distributed import tensor
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        lowerkit.patch("onnx")
        model = torch.nn.Linear(64, 64, bias=False).eval()
        program = torch.onnx.export(model, (torch.ones(1, 64),), optimize=False, verbose=False)
        mesh = tensor.init_device_mesh("cpu", (2,))
        half = tensor.DTensor.from_local(model.weight[:32], mesh, [tensor.Shard(0)])
        program.apply_weights({"weight": half})
        try:
            program.save(sys.argv[1])
        except lowerkit.UnreadableTensorError as error:
            print(error)
    """
    message = output_of(code, tmp_path / "model.onnx")
    assert message.startswith("cannot save the weight 'weight': it is a DTensor; gather it")
    assert listing(tmp_path) == {}
