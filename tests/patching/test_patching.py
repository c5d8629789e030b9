import importlib
import inspect
import io
import pickle
import sys
import warnings
from unittest import mock

import pytest
import torch

import lowerkit
from lowerkit._patching import switches
from support import output_of
from support.hosts import TARGETS, needs
from support.onnx_files import layers, traced_bytes

EXPORTER = "torch.onnx._internal.torchscript_exporter.utils"
LISTING = "_dispatch_get_registrations_for_dispatch_key"


def export():
    file = io.BytesIO()
    torch.onnx.export(torch.nn.ReLU(), (torch.ones(2),), file, dynamo=False)
    return file.getvalue()


def attributes_of_hosts():
    """Every function and class that the hosts' modules and their classes hold."""
    hosts = ("torch", "onnx", "executorch", "dynamo_onnx_helper")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(hosts)]
    modules = [module for module in modules if inspect.ismodule(module)]
    classes = [c for module in modules for c in vars(module).values() if issubclass(type(c), type)]
    return {
        (id(owner), name): value
        for owner in [*modules, *classes]
        for name, value in vars(owner).items()
        if callable(value) or type(value) in (classmethod, staticmethod, property)
    }


def changed_since(before):
    now = attributes_of_hosts()
    return [key[1] for key, value in before.items() if now.get(key) is not value]


@pytest.mark.parametrize("target", TARGETS)
def test_unpatch_puts_back_the_very_same_objects(target):
    for hook in TARGETS[target]:
        importlib.import_module(hook.host)
    with lowerkit.patched(target):  # imports what the hook needs
        pass
    before = attributes_of_hosts()
    for _ in range(2):
        lowerkit.patch(target)
        lowerkit.patch(target)
        status = lowerkit.status()[target]
        assert (status.state, status.declined) == ("active", "")
        assert changed_since(before)
        lowerkit.unpatch()
        assert lowerkit.status()[target].state == "off"
        assert changed_since(before) == []


@needs("executorch", "its backend is the second target")
@pytest.mark.parametrize("order", [1, -1])
def test_targets_that_share_a_hook_are_undone_in_any_order(order):
    for hook in TARGETS["onnx"] + TARGETS["arm"]:
        importlib.import_module(hook.host)
    with lowerkit.patched():
        pass
    before = attributes_of_hosts()
    expected = torch.export.default_decompositions().materialize().keys()
    lowerkit.patch("onnx", "arm")
    for target in ("onnx", "arm")[::order]:
        with mock.patch.object(torch._C, LISTING, wraps=getattr(torch._C, LISTING)) as listing:
            assert torch.export.default_decompositions().materialize().keys() == expected
        assert listing.call_count == 1
        lowerkit.unpatch(target)
    assert changed_since(before) == []


def test_a_block_leaves_on_what_was_on_before_it():
    with lowerkit.patched("onnx"):
        with lowerkit.patched("onnx"):
            pass
        assert lowerkit.status()["onnx"].state == "active"
    assert lowerkit.status()["onnx"].state == "off"
    lowerkit.patch("onnx")
    with lowerkit.patched():
        pass
    states = {name: status.state for name, status in lowerkit.status().items()}
    assert states == dict.fromkeys(states, "off") | {"onnx": "active"}


def test_a_block_that_raises_is_undone():
    with pytest.raises(KeyError), lowerkit.patched("onnx"):
        raise KeyError
    assert lowerkit.status()["onnx"].state == "off"


@pytest.mark.parametrize("name", ["onx", "", None, ["onnx"]])
def test_an_unknown_target_changes_nothing(name):
    with pytest.raises(ValueError, match=r"unknown target .*the targets are onnx"):
        lowerkit.patch("onnx", name)
    assert lowerkit.status()["onnx"].state == "off"


def test_a_kept_wrapper_is_stock_after_unpatch():
    with lowerkit.patched("onnx"):
        kept = sys.modules[EXPORTER]._export
    calls, file = lowerkit.status()["onnx"].calls, io.BytesIO()
    kept(torch.nn.ReLU(), (torch.ones(2),), file)
    assert file.getvalue()
    assert lowerkit.status()["onnx"].calls == calls


def test_import_loads_no_host_and_a_later_host_is_patched():
    code = """
        import io, sys
        import lowerkit
        lowerkit.patch()
        print([m for m in ("torch", "onnx", "executorch", "onnxruntime") if m in sys.modules])
        print({s.state for name, s in lowerkit.status().items() if name != "exact_attention"})
        import torch
        torch.onnx.export(torch.nn.ReLU(), (torch.ones(2),), io.BytesIO(), dynamo=False)
        status = lowerkit.status()["onnx"]
        print((status.state, status.declined, status.calls, status.fallbacks))
        print(type(torch.onnx.utils._export.__wrapped__.__globals__["__loader__"]).__name__)
        lowerkit.unpatch()
        print(any("lowerkit" in type(finder).__module__ for finder in sys.meta_path))
    """
    expected = ["[]", "{'waiting'}", "('active', '', 1, 0)", "SourceFileLoader", "False"]
    assert output_of(code).splitlines() == expected


@needs("torch>=2.13", "it has replay")
def test_replay_serves_a_program_from_a_file_in_a_process_that_has_exported_nothing(tmp_path):
    repeats = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4)))
    program = torch.export.export(repeats, (torch.ones(1, 2),))
    torch.export.save(program, tmp_path / "program.pt2")
    code = """
        import sys, lowerkit
        lowerkit.patch()
        import torch
        torch.export.load(sys.argv[1]).run_decompositions()
        print(lowerkit.status()["export"].hooks["replay"].calls > 0)
    """
    assert output_of(code, tmp_path / "program.pt2") == "True"


def test_a_changed_host_declines_with_one_warning(monkeypatch):
    expected = export()
    host = sys.modules[EXPORTER]
    stock = host._export
    monkeypatch.setattr(host, "_export", lambda net, *rest, **named: stock(net, *rest, **named))
    monkeypatch.setattr(switches, "_warned", set())
    with pytest.warns(RuntimeWarning, match="leaves this to stock.*was expected") as caught:
        lowerkit.patch("onnx")
    assert len(caught) == 1
    before = lowerkit.status()["onnx"]
    assert EXPORTER in before.reason
    assert export() == expected
    assert lowerkit.status()["onnx"].calls == before.calls
    lowerkit.unpatch()
    with warnings.catch_warnings(action="error"):
        lowerkit.patch("onnx")


def test_another_librarys_patch_of_the_file_step_gets_the_real_model(monkeypatch):
    readers = importlib.import_module(EXPORTER).onnx_proto_utils
    stock, seen = readers._export_file, []

    def spy(model_bytes, *rest):
        seen.append(len(model_bytes))
        return stock(model_bytes, *rest)

    monkeypatch.setattr(readers, "_export_file", spy)
    lowerkit.patch("onnx")
    before = lowerkit.status()["onnx"]
    torch.onnx.export(torch.nn.Linear(64, 64), (torch.ones(1, 64),), io.BytesIO(), dynamo=False)
    after = lowerkit.status()["onnx"]
    assert seen[0] > 64 * 64 * 4
    assert (after.calls, after.fallbacks) == (before.calls, before.fallbacks + 1)
    assert "another library has replaced _export_file" in after.fallback_reasons


def test_a_shared_hook_is_installed_once_and_stays_while_any_target_has_it():
    host = importlib.import_module("torch.onnx._internal.exporter._torchlib.ops.hop")
    stock = host.call_op
    lowerkit.patch("onnx", "map")
    assert host.call_op.__wrapped__ is stock
    lowerkit.unpatch("onnx")
    assert lowerkit.status()["map"].hooks["body_versions"].state == "active"
    lowerkit.unpatch("map")
    assert host.call_op is stock


def test_a_hook_that_fails_to_apply_declines_and_its_host_still_imports():
    code = """
        import warnings, lowerkit
        from lowerkit._hooks.contract import chain
        write = chain.attribute

        def attribute(owner, name):
            slot = write(owner, name)
            return slot._replace(write=lambda _: 1 / 0) if name == "__code__" else slot

        import lowerkit._hooks.contract as contract
        contract.attribute = attribute
        lowerkit.patch("map")
        with warnings.catch_warnings(record=True) as caught:
            import torch
        print([str(each.message) for each in caught if "lowerkit" in str(each.message)])
        from torch._higher_order_ops.map import map_dense, map_impl
        print(map_dense in map_impl.py_kernels.values(), lowerkit.status()["map"].state)
    """
    assert output_of(code).splitlines() == [
        "['lowerkit leaves this to stock: map_loop: torch: division by zero']",
        "True declined",
    ]


def test_the_spec_of_a_host_that_is_not_imported_yet_can_be_copied():
    code = """
        import copy, importlib.util, lowerkit
        lowerkit.patch()
        print(copy.deepcopy(importlib.util.find_spec("torch")).name)
    """
    assert output_of(code) == "torch"


def test_a_status_survives_pickling():
    with lowerkit.patched("onnx"):
        status = lowerkit.status()["onnx"]
    copy = pickle.loads(pickle.dumps(status))
    assert (copy, copy.hooks) == (status, status.hooks)
    assert copy.hooks["onnx_save"].description.startswith("Streams the weights")


@pytest.mark.parametrize("hook", [hook.name for hook in TARGETS["onnx"] + TARGETS["opset13"]])
def test_any_one_hook_can_be_skipped(hook, monkeypatch):
    expected = traced_bytes(*(example := layers()))
    monkeypatch.setenv("LOWERKIT_SKIP", hook)
    lowerkit.patch("onnx", "opset13")

    def skipped():
        return (lowerkit.status()["onnx"].hooks | lowerkit.status()["opset13"].hooks)[hook]

    before = skipped()
    assert before[:2] == ("off", "LOWERKIT_SKIP names it")
    assert traced_bytes(*example) == expected
    assert skipped() == before


def test_a_targets_name_skips_the_hooks_that_it_owns(monkeypatch):
    monkeypatch.setenv("LOWERKIT_SKIP", " opset13 , onnx_save,")
    lowerkit.patch()
    status = lowerkit.status()
    assert status["opset13"][:2] == ("off", "LOWERKIT_SKIP names it")
    assert (status["onnx"].state, status["onnx"].hooks["onnx_save"].state) == ("active", "off")


def test_an_unknown_name_to_skip_warns_with_the_near_names(monkeypatch):
    monkeypatch.setenv("LOWERKIT_SKIP", "onnx_safe,qqq")
    monkeypatch.setattr(switches, "_warned", set())
    with pytest.warns(RuntimeWarning) as caught:
        lowerkit.patch("onnx")
    near, far = (str(each.message) for each in caught)
    assert "'onnx_safe', which is no hook; did you mean onnx_save" in near
    assert "lowerkit status --hooks" in far
