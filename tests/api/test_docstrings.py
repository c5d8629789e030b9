"""Each public function and class explains its arguments, and has an example that works."""

import doctest
import importlib
import inspect
import io
import re
import warnings

import pytest
import torch

import lowerkit
from api.test_layout import PUBLIC
from api.test_released import has_host

MODULES = list(filter(has_host, ["lowerkit", *(f"lowerkit.{name}" for name in PUBLIC.split())]))
# An example that has one of these takes seconds, so it is only compiled.
SLOW = ("torch.onnx.export(", "torch.export.export(")


def public_objects(module):
    """What `__all__` lists, or else what the module defines without an underscore."""
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", own):
        found = getattr(module, name)
        if (inspect.isfunction(found) or inspect.isclass(found)) and not name.startswith("_"):
            yield name, found


def arguments_of(found):
    if inspect.isclass(found):
        if hasattr(found, "_fields"):
            return found._fields
        found = vars(found).get("__init__")
    names = inspect.signature(found).parameters if inspect.isfunction(found) else ()
    return [name for name in names if name not in ("self", "cls")]


def lacks(name, found, *, needs_example=True):
    text = found.__doc__ or ""
    prose = text.partition(">>>")[0]
    if not prose.strip():
        yield f"{name}: a docstring"
    if needs_example and ">>>" not in text:
        yield f"{name}: an example"
    for argument in arguments_of(found):
        if not re.search(rf"\b{argument}\b", prose):
            yield f"{name}: the argument {argument}"
    for member, value in vars(found).items() if inspect.isclass(found) else ():
        value = getattr(value, "__func__", value)
        if not member.startswith("_") and (inspect.isfunction(value) or type(value) is property):
            yield from lacks(f"{name}.{member}", value, needs_example=False)


@pytest.mark.parametrize("module", MODULES)
def test_each_public_name_is_explained(module):
    objects = public_objects(importlib.import_module(module))
    assert [each for name, found in objects for each in lacks(name, found)] == []


def run(text, name, names, *, is_slow=False):
    test = doctest.DocTestParser().get_doctest(text or "", names, name, None, 0)
    for example in test.examples:
        compile(example.source, name, "exec")
    if not is_slow:
        report = io.StringIO()
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        with warnings.catch_warnings(action="ignore"):
            failed = runner.run(test, out=report.write, clear_globs=False).failed
        assert not failed, report.getvalue()
    return test.globs


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_run(module, tmp_path, monkeypatch):
    """Each sees its module's names, and those that the module's own docstring defines."""
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module)
    objects = dict(public_objects(module))
    names = {"lowerkit": lowerkit, "torch": torch, "warnings": warnings, **vars(module), **objects}
    names = run(module.__doc__, module.__name__, names)
    for name, found in objects.items():
        run(found.__doc__, name, names, is_slow=any(call in found.__doc__ for call in SLOW))
        lowerkit.unpatch()
        for member in vars(found) if inspect.isclass(found) else ():
            if not member.startswith("_") and inspect.isroutine(method := getattr(found, member)):
                run(method.__doc__, f"{name}.{member}", names)


def test_the_docstring_of_patch_lists_every_target():
    assert set(re.findall(r'^ +"(\w+)": ', lowerkit.patch.__doc__, re.M)) == set(lowerkit.status())
