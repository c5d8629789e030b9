"""XNNPACK's weights: stock's bytes without stock's copies, and no harm to the model."""

import copy
import hashlib
import logging
import pickle

import numpy as np
import pytest
import torch
from executorch import exir
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from torch import nn

import lowerkit
from lowerkit._weights import lazy_copies
from lowerkit._weights.lent_bytes import LentBytes
from support import output_of, served_by
from support.hosts import has
from support.lowerings import files_of, lowers_like_stock, method_of, steps_like_stock, whole
from support.programs import Function

WIDTH = 320  # a square of these is large enough to be shared


def wide():
    model = Function(lambda m, x: m.linear(x), linear=nn.Linear(WIDTH, WIDTH))
    return model, (torch.randn(2, WIDTH),)


def lent(manager):
    return [data for data in manager._pte_data._buffers if type(data) is LentBytes]


def address_of(data):
    return np.frombuffer(data, np.uint8).ctypes.data


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_order_of_a_convolution_s_weight(dtype):
    layers = nn.Sequential(
        nn.Conv2d(96, 192, 3, padding=1),
        nn.Conv2d(192, 192, 3, groups=192),
        nn.Conv2d(192, 768, 1),
        nn.ConvTranspose2d(768, 12, 2, groups=3),
        nn.PReLU(12),
    )
    model, x = Function(lambda m, x: m.body(x), body=layers.to(dtype)), torch.randn(1, 96, 5, 5)
    outcome = lowers_like_stock(model, (x.to(dtype),))
    assert outcome.served["xnnpack_weights"] >= 8
    assert len(lent(outcome.last)) == 2


def test_the_file_is_written_from_the_model_s_memory_and_ignores_later_training():
    model, args = wide()
    *_, stock = whole(torch.export.export(model, args))
    weight = model.linear.weight
    address, before = weight.data_ptr(), weight.detach().clone()
    with served_by("lazy_weights", "xnnpack_weights"):
        *_, ours = whole(torch.export.export(model, args))
    assert [address_of(data) for data in lent(ours)] == [address]
    model(*args).square().sum().backward()
    torch.optim.Adam(model.parameters(), lr=1, fused=True).step()
    assert not torch.equal(weight, before)
    assert files_of(ours) == files_of(stock)


def free_and_refill(weight):
    storage, count = weight.untyped_storage(), weight.nbytes
    storage.resize_(0)
    storage.resize_(count)


RESIZES = {
    "storage": free_and_refill,
    "tensor": lambda weight: weight.resize_(2 * WIDTH, WIDTH),
    "like another": lambda weight: weight.resize_as_(torch.empty(2 * WIDTH, WIDTH)),
}


@pytest.mark.parametrize("resize", RESIZES)
def test_a_lent_weight_can_be_resized_and_written_to(resize):
    model, args = wide()
    weight = model.requires_grad_(False).linear.weight
    *_, stock = whole(torch.export.export(model, args))
    with served_by("lazy_weights", "xnnpack_weights"):
        *_, ours = whole(torch.export.export(model, args))
    assert lazy_copies.is_shared(weight)
    RESIZES[resize](weight)
    assert weight.fill_(1).all()
    assert files_of(ours) == files_of(stock)


def test_the_guards_of_resizing_go_with_the_last_shared_storage():
    script = """
        import torch
        from lowerkit._weights import lazy_copies

        weight = torch.ones(1 << 20)
        lazy_copies.of_storage(weight)
        print(weight.resize_(1 << 21).fill_(2).sum().item())
        del weight
        print("resize_" in {*vars(torch.Tensor), *vars(torch.UntypedStorage)})
    """
    assert output_of(script).split() == ["4194304.0", "False"]


HAND_OUTS = {
    "numpy": lambda weight: weight.detach().numpy(),
    "DLPack, of a view": lambda weight: np.from_dlpack(weight.detach()),
    "DLPack": np.from_dlpack,
}


@pytest.mark.parametrize("kind", [nn.Parameter, pytest.param(nn.Buffer, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("hand_out", HAND_OUTS)
def test_memory_that_was_handed_out_is_copied(hand_out, kind):
    model, args = wide()
    del model.linear.weight
    model.linear.weight = kind(torch.randn(WIDTH, WIDTH)).requires_grad_(False)
    *_, stock = whole(torch.export.export(model, args))
    array = HAND_OUTS[hand_out](model.linear.weight)
    with served_by("xnnpack_weights"):
        *_, ours = whole(torch.export.export(model, args))
    with torch.no_grad():
        model.linear.weight.zero_()
    assert not array.any()  # it still shows the weight
    assert files_of(ours) == files_of(stock)


def test_a_backend_that_writes_to_its_copy_leaves_the_model_alone():
    def halve(module):
        for weight in copy.deepcopy([model.linear.weight, model.table]):
            assert lazy_copies.is_shared(weight)
            weight.data.mul_(0.5)

    model, _ = wide()
    model.register_buffer("table", torch.randn(WIDTH, WIDTH).T.clone())
    before, edge = copy.deepcopy(model.state_dict()), exir.to_edge(torch.export.export(*wide()))
    with served_by("lazy_weights"):
        edge.transform([halve])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_weight_that_starts_inside_its_storage():
    """Before executorch 1.6, stock writes the values from the start of the storage."""
    model = Function(lambda m, x: nn.functional.linear(x, m.rows), rows=torch.randn(8, 4)[4:])
    x = torch.randn(2, 4)
    with served_by("xnnpack_weights"):
        *_, ours = whole(torch.export.export(model, (x,)))
        assert lowerkit.status()["executorch"].fixes or has("executorch>=1.6")
    torch.testing.assert_close(method_of(ours)(x), model(x))


def test_saving_a_model_and_its_data_files(tmp_path, caplog):
    model, args = wide()

    def steps():
        module = torch.export.export(model, args).module()
        delegate_external_constants_pass_unlifted(module, lambda node: node.name.rpartition("_")[2])
        *_, manager = whole(torch.export.export(module, args))
        manager.save(str(tmp_path / "model.pte"))
        manager.write_tensor_data_to_file(str(tmp_path))
        yield {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in sorted(tmp_path.iterdir())
        }
        yield manager

    outcome = steps_like_stock(steps)
    assert outcome.served["pte_files"] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "bias.ptd",
        "model.pte",
        "weight.ptd",
    ]
    old = (tmp_path / "model.pte").read_bytes()
    outcome.last._pte_data._buffers.append(None)  # which cannot be written
    with lowerkit.patched("executorch"), caplog.at_level(logging.ERROR):
        outcome.last.save(str(tmp_path / "model.pte"))
    assert "Error while saving to" in caplog.text
    assert (tmp_path / "model.pte").read_bytes() == old


def test_lent_bytes_pass_for_bytes():
    array = np.arange(1 << 19, dtype=np.float32).reshape(2, -1)
    data, real = LentBytes(array), array.tobytes()
    uses = [len, bytes, hash, repr, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
    uses += [
        lambda x: (x[7], x[3:40], x.hex(), x + b"a", b"a" + x, b"".join([x, x]), b"\x80?" in x)
    ]
    uses += [
        lambda x: (
            isinstance(x, bytes),
            memoryview(x).readonly,
            x == real,
            real == x,
            x != real[:-1] + b"x",
        )
    ]
    assert [use(data) == use(real) for use in uses] == [True] * len(uses)
    data.memory = data
    with pytest.raises(TypeError, match="must be a memoryview"):
        memoryview(data)
