"""The manual names only files and headings that exist, and its example of a hook works."""

import re
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch

import support
from lowerkit import _hooks

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
FOLDERS = "benchmarks", "csrc", "examples", "python", "tests", "tools"
PATHS = [
    path.as_posix() + "/" * path.is_dir() for name in FOLDERS for path in (ROOT / name).rglob("*")
]
# The example's file, the output of a build, and Android's header.
NOT_OURS = ("snake_case.py", "build/", "NeuralNetworksTypes.h")


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    names = re.findall(r"`(\w[\w/]*(?:\.py|\.[ch]|/))`", text_of(PAGES[page]))
    ours = [name for name in names if not name.startswith(NOT_OURS)]
    assert [name for name in ours if not any(path.endswith(f"/{name}") for path in PATHS)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(PAGES[page])):
        target = PAGES[page].parent / (name or page)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.+)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_the_table_of_extras_is_true_and_covers_every_target():
    table = text_of(PAGES["api.md"]).partition("| Extra |")[2].partition("\n\n")[0]
    rows = [line.split("|")[1:4] for line in table.splitlines()[2:]]
    shown = {extra: hosts for names, hosts, _ in rows for extra in re.findall("`(.+?)`", names)}
    project = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]
    assert shown == {
        extra: f" {', '.join(need.partition('>')[0] for need in needs)} "
        for extra, needs in project["optional-dependencies"].items()
    }
    assert [target for target in _hooks.TARGETS if f"`{target}`" not in table] == []


def test_the_example_of_adding_a_hook(monkeypatch):
    section = text_of(PAGES["architecture.md"]).partition("### Adding a hook")[2]
    source, line, test = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:3]
    hook, module = eval(line, vars(_hooks)), types.ModuleType("example")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, f"lowerkit._hooks.{hook.path}", module)
    monkeypatch.setitem(support.OWNERS, hook.name, hook.owner)
    names = {"torch": torch, "served_by": support.served_by}
    exec(test, names)
    _hooks.HOOKS.append(hook)
    try:
        names["test_node_names_are_stocks"]()
    finally:
        _hooks.HOOKS.remove(hook)
