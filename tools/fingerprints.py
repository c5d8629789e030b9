"""Shows which fingerprints of the hosts' code are new in another environment, and how it differs.

The exit status is 1 if a hook would decline there.
"""

import argparse
import ast
import collections
import contextlib
import difflib
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("torch", "executorch", "torchao", "onnx", "onnx-ir", "onnxscript", "onnxruntime")

Survey = dict[str, Any]


def _as_hashed(tree: ast.AST) -> str:
    """The code without its comments, docstrings and annotations."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Name("_")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Module):
            node.returns = None
            if ast.get_docstring(node) is not None:
                del node.body[0]
    return ast.unparse(tree)


def survey() -> Survey:
    """Installs every hook as if each fingerprint were known, so that none hides a later one."""
    import lowerkit
    from lowerkit._hooks import HOOKS, TARGETS, WATCHING, contract
    from lowerkit._hooks.contract import fingerprint
    from lowerkit._patching import switches

    checks: dict[str, Any] = {}
    repeats: collections.Counter[str] = collections.Counter()

    def note(host: ModuleType, names: Iterable[str], known: Mapping[str, str]) -> None:
        caller, found = sys._getframe(1), fingerprint.definitions(host, names)
        place = f"{Path(caller.f_code.co_filename).relative_to(ROOT)}:{caller.f_lineno}"
        digest = fingerprint.digest(found)
        repeats[key := f"{place} {host.__name__}"] += 1
        checks[f"{key} {repeats[key]}"] = {
            "title": f"{place}: {host.__name__}",
            "fingerprint": digest,
            "known_as": known.get(digest),
            "code": {name: _as_hashed(fingerprint.parsed(code)) for name, code in found.items()},
        }

    contract.require_fingerprint = note
    warnings.simplefilter("ignore")
    lowerkit.patch(*TARGETS)
    switches.hold([WATCHING])
    for hook in HOOKS:
        with contextlib.suppress(ImportError):
            importlib.import_module(hook.host)
    declined = {
        hook.name: cause
        for hook, cause in switches._refusals.items()
        if hook.host in sys.modules or not cause.endswith(switches._ABSENT)
    }
    releases = []
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            releases.append(f"{package} {importlib.metadata.version(package)}")
    return {"releases": ", ".join(releases), "checks": checks, "declined": declined}


def surveys(pythons: Iterable[str]) -> list[Survey]:
    paths = [str(ROOT / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    found = []
    for python in pythons:
        with tempfile.TemporaryDirectory() as folder:
            command = [python, __file__, "--survey", result := Path(folder, "survey.json")]
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{python} could not install the hooks:\n{done.stderr[-2000:]}")
            found.append(json.loads(result.read_text()))
    return found


def report(old: Survey, new: Survey, shows_known: bool) -> Iterator[str]:
    yield from (f"--- {old['releases']}", f"+++ {new['releases']}")
    states: collections.Counter[str] = collections.Counter()
    for key, check in new["checks"].items():
        before = old["checks"].get(key, {"fingerprint": None, "code": {}})
        is_same = before["fingerprint"] == check["fingerprint"]
        state = "new" if not check["known_as"] else "the same" if is_same else "changed, but known"
        states[state] += 1
        if state == "new" or (shows_known and not is_same):
            known = f"known from {check['known_as']}" if check["known_as"] else "NEW"
            yield f"\n{check['title']}: {check['fingerprint']} is {known}"
            for name in before["code"] | check["code"]:
                sides = (each["code"].get(name, "").splitlines() for each in (before, check))
                yield from difflib.unified_diff(*sides, name, name, lineterm="")
    for name, cause in new["declined"].items():
        yield f"\n{name} declines: {cause}"
    counts = ", ".join(f"{states[s]} {s}" for s in ("new", "changed, but known", "the same"))
    yield f"\nFingerprints: {counts}. Hooks that decline for another cause: {len(new['declined'])}"


def main() -> int:
    if sys.argv[1:2] == ["--survey"]:
        Path(sys.argv[2]).write_text(json.dumps(survey()))
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of the environment with the new releases")
    parser.add_argument("--against", default=sys.executable, help="that of the old ones; this one")
    parser.add_argument("--all", action="store_true", help="also show changes that are known")
    options = parser.parse_args()
    try:
        old, new = surveys([options.against, options.python])
    except OSError as error:
        parser.error(f"cannot run {error.filename}: {error.strerror}")
    print(*report(old, new, options.all), sep="\n")
    return int(bool(new["declined"]) or not all(c["known_as"] for c in new["checks"].values()))


if __name__ == "__main__":
    sys.exit(main())
