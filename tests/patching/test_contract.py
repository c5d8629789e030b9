"""What hooks are written with: chains, fingerprints and the export scope."""

import functools
import gc
import importlib.util
import itertools
import os
import sys
import threading
from types import ModuleType

import pytest
import torch

from lowerkit._hooks.contract import (
    Patch,
    UnknownHostError,
    attribute,
    export_scope,
    require_fingerprint,
    this_thread,
)
from lowerkit._hooks.tally import Tally
from support import served_by
from support.onnx_files import Computed


@pytest.fixture
def host(monkeypatch):
    module = ModuleType("host")
    module.step = lambda: "stock"
    monkeypatch.setitem(sys.modules, "host", module)
    return module


def planned(plan):
    patch = Patch(Tally(), Tally())
    plan(patch)
    return patch


def wrapping(owner, label, **options):
    def serve(stock, *args):
        return f"{label}({stock(*args)})"

    return planned(lambda patch: patch.wrap(owner, "step", serve, **options))


def test_two_wraps_in_one_patch_both_run(host):
    def plan(patch):
        patch.wrap(host, "step", lambda stock: stock() + " a")
        patch.wrap(host, "step", lambda stock: stock() + " b")

    stock = host.step
    (patch := planned(plan)).apply()
    assert host.step() == "stock a b"
    patch.undo()
    assert host.step is stock


@pytest.mark.parametrize("coming", list(itertools.permutations("abr")), ids="".join)
def test_patches_come_and_go_in_any_order(host, coming):
    stock = host.step
    for going in itertools.permutations("abr"):
        patches = {label: wrapping(host, label) for label in "ab"}
        patches["r"] = planned(lambda patch: patch.replace(host, "step", lambda: "ours"))
        present = []
        for label in coming + going:
            patches[label].undo() if label in present else patches[label].apply()
            present.remove(label) if label in present else present.append(label)
            expected = "ours" if "r" in present else "stock"
            for wrap in (each for each in present if each != "r"):
                expected = f"{wrap}({expected})"
            assert host.step() == expected
        assert host.step is stock


def test_stock_is_read_when_the_patch_applies(host):
    patch = wrapping(host, "a")
    host.step = later = lambda: "later"
    patch.apply()
    assert host.step() == "a(later)"
    patch.undo()
    assert host.step is later


def test_a_patch_that_fails_to_apply_changes_nothing(host):
    def plan(patch):
        patch.wrap(host, "step", lambda stock: "ours", everywhere=True)
        patch.put(attribute(host, "added"), 1)
        patch.put(attribute(int, "added"), 1)

    host.alias = host.step
    before = dict(vars(host))
    with pytest.raises(TypeError, match="immutable"):
        planned(plan).apply()
    assert vars(host) == before


def test_another_librarys_patch_on_top_of_ours_is_kept(host):
    stock, (first, second) = host.step, (wrapping(host, label) for label in "ab")
    first.apply()
    ours = host.step
    host.step = theirs = lambda: f"theirs({ours()})"
    second.apply()
    assert host.step() == "b(theirs(a(stock)))"
    first.undo()
    second.undo()
    assert (host.step, host.step()) == (theirs, "theirs(stock)")
    host.step = ours  # that library undoes its patch
    first.apply()
    assert host.step() == "a(stock)"
    first.undo()
    assert host.step is stock


def test_names_imported_from_the_host_follow_the_whole_chain(host):
    stock = host.alias = host.step
    patches = [wrapping(host, "a", everywhere=True), wrapping(host, "b")]
    for patch in patches:
        patch.apply()
    assert host.alias() == "b(a(stock))"
    for patch in patches:
        patch.undo()
    assert host.alias is stock


@pytest.mark.parametrize("kind", [staticmethod, classmethod])
def test_an_inherited_method_stays_inherited(kind):
    base = type("Base", (), {"step": kind(lambda *_: "stock")})
    child = type("Child", (base,), {})
    (patch := wrapping(child, "a")).apply()
    assert (base.step(), child.step(), child().step()) == ("stock", "a(stock)", "a(stock)")
    patch.undo()
    assert "step" not in vars(child)


KNOWN = "class Pass:\n    def run(self, x):\n        return f'{x!r:>{x}}', x[1:], (y := x)\n"
# The same on every version of Python.
FINGERPRINTS = {"a5d3df71f4": "the release above"}


def load(tmp_path, source):
    (path := tmp_path / "release.py").write_text(source)
    spec = importlib.util.spec_from_file_location("release", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_fingerprint_ignores_comments_annotations_and_our_own_wrappers(tmp_path):
    typed = "x: int) -> str:  # typed\n        'Runs.'\n"
    module = load(tmp_path, KNOWN.replace("x):\n", typed))
    (patch := planned(lambda patch: patch.wrap(module.Pass, "run", lambda *_: None))).apply()
    assert require_fingerprint(module, ["Pass.run", "only_in_other_releases"], FINGERPRINTS) is None
    patch.undo()


def test_a_fingerprint_sees_a_new_step(tmp_path):
    module = load(tmp_path, KNOWN.replace("return", "x += 1; return"))
    with pytest.raises(UnknownHostError, match=r"Pass.run is new to us \(fingerprint \w{10}\)"):
        require_fingerprint(module, ["Pass.run"], FINGERPRINTS)


def test_a_function_without_its_source_has_no_fingerprint(tmp_path):
    module = load(tmp_path, "exec('def made(): pass')")
    with pytest.raises(UnknownHostError, match="cannot read the source of made"):
        require_fingerprint(module, ["made"], FINGERPRINTS)


def test_a_fingerprint_sees_another_librarys_wrapper(tmp_path):
    module = load(tmp_path, KNOWN)
    module.Pass.run = functools.wraps(module.Pass.run)(lambda self, x: x)
    with pytest.raises(UnknownHostError, match=r"test_contract has replaced Pass.run"):
        require_fingerprint(module, ["Pass.run"], FINGERPRINTS)


def test_the_scope_is_reentrant_and_belongs_to_one_thread():
    seen = []
    with export_scope() as outer:
        outer.table(list).append(1)
        with export_scope() as inner:
            assert inner.table(list) == [1]
        (thread := threading.Thread(target=lambda: seen.append(this_thread.scope))).start()
        thread.join()
        assert this_thread.scope is outer
    assert (seen, this_thread.scope, outer) == ([None], None, {})


@pytest.mark.parametrize(
    ("hook", "export"),
    [
        ("capture_scope", torch.export.export),
        ("onnx_export", functools.partial(torch.onnx.export, verbose=False)),
        (
            "torchscript_export",
            lambda *example: torch.onnx.export(*example, os.devnull, dynamo=False),
        ),
    ],
)
def test_an_export_puts_off_full_collections_and_keeps_the_programs_thresholds(hook, export):
    before, seen = gc.get_threshold(), []

    def forward(_, x):
        seen.append((this_thread.scope is not None, gc.get_threshold()[2] > before[2]))
        gc.set_threshold(1000)
        return x + 1

    try:
        with served_by(hook):
            export(Computed(forward), (torch.ones(1),))
        assert gc.get_threshold() == (1000, *before[1:])
    finally:
        gc.set_threshold(*before)
    assert (set(seen), this_thread.scope) == ({(True, True)}, None)


def test_collections_resume_after_overlapping_exports_and_in_a_forked_child():
    before, inside, done = gc.get_threshold(), threading.Event(), threading.Event()

    def export():
        with export_scope():
            inside.set()
            done.wait()

    with export_scope():
        (thread := threading.Thread(target=export)).start()
        inside.wait()
    during = gc.get_threshold()
    if not (child := os.fork()):
        os._exit(gc.get_threshold() != before)
    done.set()
    thread.join()
    assert (during != before, gc.get_threshold(), os.waitpid(child, 0)[1]) == (True, before, 0)
