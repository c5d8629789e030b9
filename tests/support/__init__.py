"""What the tests of every area share."""

import contextlib
import os
import resource
import subprocess
import sys
import textwrap

import lowerkit
from lowerkit._hooks import HOOKS

OWNERS = {hook.name: hook.owner for hook in HOOKS}


@contextlib.contextmanager
def served_by(*hooks, calls=None, fallbacks=0):
    """Patches the first hook's target, and asserts that each of the hooks ran inside the block.

    `calls` and `fallbacks` are the target's. With `calls=0`, the hooks must have fallen back.
    """
    target = OWNERS[hooks[0]]
    with lowerkit.patched(target):
        before = lowerkit.status()[target]
        yield
        after = lowerkit.status()[target]
    assert (after.state, after.declined) == ("active", "")
    assert after.fallbacks - before.fallbacks == fallbacks, after.fallback_reasons
    assert calls in (None, after.calls - before.calls)
    count = "fallbacks" if calls == 0 else "calls"
    for hook in hooks:
        assert getattr(after.hooks[hook], count) > getattr(before.hooks[hook], count), hook


def python(*arguments, env=None, **options):
    """Runs a new interpreter to its end."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, **options
    )


def output_of(code, *arguments, **options):
    """What the code prints in a new interpreter, where it must succeed."""
    result = python("-c", textwrap.dedent(code), *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def file_size_limit(size):
    """A full disk, as far as one file can tell: a write past this size fails."""
    old = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)
