"""The one way for a test to depend on a host's release. Nothing can skip with the pinned hosts."""

import importlib.metadata
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from lowerkit import _hooks

PINS = dict(
    pin
    for path in (Path(__file__).parents[2] / "requirements").glob("*.txt")
    for pin in re.findall(r"^([\w-]+)==(\S+)", path.read_text(), re.MULTILINE)
)


def _installed(package):
    try:
        return importlib.metadata.version(package).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        if _installed("torch") == PINS["torch"]:  # the pinned environment must have every host
            raise
        return None


def has(requirement):
    """Whether a host is installed in such a release, as in has("torch>=2.10")."""
    wanted = Requirement(requirement)
    version = _installed(wanted.name)
    return version is not None and wanted.specifier.contains(version, prereleases=True)


def needs(requirement, because):
    """Marks a test of a feature, or of a stock bug, that other releases do not have."""
    wanted = Requirement(requirement)
    assert PINS[wanted.name] in wanted.specifier, "this would skip with the pinned hosts"
    return pytest.mark.skipif(not has(requirement), reason=f"needs {requirement}: {because}")


def is_new_enough_for(hook):
    return all(has(release.replace(" ", ">=")) for release in hook.since.split(", ") if release)


_HOSTS = {"arm": "executorch", "executorch": "executorch", "nnapi": "torch<2.16"}
# The targets of patch() whose host is here and has the feature, with the hooks that it is new
# enough for. The folders of other targets are not collected.
TARGETS = {
    name: hooks
    for name, target in _hooks.TARGETS.items()
    if has(_HOSTS.get(name, "torch")) and not target.needs_naming
    if (hooks := [*filter(is_new_enough_for, _hooks.hooks_of(name))])
    if any(hook.owner == name for hook in hooks)
}
