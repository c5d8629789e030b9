"""Turns targets on and off, and keeps each hook in step with the targets that have it."""

import collections
import contextlib
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from lowerkit._hooks import HOOKS, TARGETS, WATCHING, Hook, hooks_of, with_included
from lowerkit._hooks.tally import tallies
from lowerkit._patching import releases
from lowerkit._patching.import_watch import ImportWatcher, is_absent
from lowerkit._patching.state import HookStatus, State, TargetStatus

if TYPE_CHECKING:
    from lowerkit._hooks.contract import Patch

SKIPPED = "LOWERKIT_SKIP names it"
_ABSENT = "this release has no such module"
_UNTIL_UNPATCH = object()

_lock = threading.RLock()
# For each target, one token for patch() and one for each patched() block that is open.
_holders: collections.defaultdict[str, set[object]] = collections.defaultdict(set)
_skipped: set[str] = set()
_too_new: set[Hook] = set()  # for the installed release of their host
# A hook that a target wants is in one of the next two, or is waiting for its host.
_patches: "dict[Hook, Patch]" = {}
_refusals: dict[Hook, str] = {}
_warned: set[str] = set()


def _wanted() -> list[Hook]:
    on = {name for target, holders in _holders.items() if holders for name in with_included(target)}
    hooks = (hook for hook in HOOKS if not on.isdisjoint(hook.targets.split()))
    return [hook for hook in hooks if hook not in _too_new and hook.name not in _skipped]


def _waiting() -> list[Hook]:
    with _lock:
        return [hook for hook in _wanted() if hook not in _patches and hook not in _refusals]


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _decline(hook: Hook, cause: str) -> None:
    with _lock:
        if hook not in _waiting():
            return
        is_first = all(other.owner != hook.owner for other in _refusals)
        _refusals[hook] = refusal = f"{hook.host}: {cause}"
    # One warning for a target, however many of its hooks decline. Its status names them all.
    if is_first:
        lead = "cannot verify this" if hook.owner == WATCHING else "leaves this to stock"
        _warn_once(f"lowerkit {lead}: {hook.name}: {refusal}")


def _install(hook: Hook, host: ModuleType) -> None:
    from lowerkit._hooks.contract import Patch

    if hook.since and any(map(releases.is_older_than, hook.since.split(", "))):
        _too_new.add(hook)
        return
    patch = Patch(tallies[hook], tallies[hook.owner])
    try:
        # Planning imports modules, so it must not hold the lock: a thread that is importing one of
        # them may be waiting for it.
        importlib.import_module(f"lowerkit._hooks.{hook.path}").install(host, patch)
        with _lock:
            if hook in _waiting():
                patch.apply()
                _patches[hook] = patch
    except Exception as error:  # no fault of ours may stop the host's import
        _decline(hook, str(error))


def _host_imported(host: ModuleType) -> None:
    hooks = [hook for hook in _waiting() if hook.host == host.__name__]
    for hook in hooks:
        if hook in _waiting():  # the one before may have imported a module that installed it
            _install(hook, host)
    # The host has the target's feature, so a module that is missing has moved. A release that has
    # dropped the whole feature never gets here, and its users get no warning.
    owners = {hook.owner for hook in hooks} - {WATCHING}
    for hook in _waiting():
        if hook.owner in owners and is_absent(hook.host):
            _decline(hook, _ABSENT)
    _watch_waiting_hosts()


_watcher = ImportWatcher(_host_imported)


def _watch_waiting_hosts() -> None:
    with _lock:
        _watcher.watch(frozenset(hook.host for hook in _waiting()))


def _undo_unwanted() -> None:
    with _lock:
        wanted = _wanted()
        for hook in [hook for hook in reversed(_patches) if hook not in wanted]:
            _patches.pop(hook).undo()
        for hook in _refusals.keys() - wanted:
            del _refusals[hook]
        _watch_waiting_hosts()


def _names_to_skip() -> set[str]:
    """The hooks that LOWERKIT_SKIP names. A target's name stands for the hooks that it owns."""
    names = set(os.environ.get("LOWERKIT_SKIP", "").replace(",", " ").split())
    hooks = [hook for hook in HOOKS if hook.owner != WATCHING]
    known = [*(hook.name for hook in hooks), *TARGETS]
    for name in sorted(names.difference(known)):
        import difflib

        near = " or ".join(difflib.get_close_matches(name.lower(), known))
        advice = f"did you mean {near}?" if near else "`lowerkit status --hooks` lists them"
        _warn_once(f"LOWERKIT_SKIP names {name!r}, which is no hook; {advice}")
    return {hook.name for hook in hooks if hook.name in names or hook.owner in names}


def hold(targets: Iterable[str], holder: object = _UNTIL_UNPATCH) -> None:
    """Keeps the targets on until the holder lets go of them."""
    skipped = _names_to_skip()
    with _lock:
        _skipped.clear()
        _skipped.update(skipped)
        for target in targets:
            _holders[target].add(holder)
        _undo_unwanted()
    for host in dict.fromkeys(hook.host for hook in _waiting()):
        if sys.modules.get(host) is not None:
            # import_module waits for a module that another thread has not finished yet.
            _host_imported(importlib.import_module(host))


def _chosen(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not isinstance(name, str) or name not in TARGETS:
            raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return names or tuple(name for name, target in TARGETS.items() if not target.needs_naming)


def patch(*targets: str) -> None:
    """Turn lowerkit on for this process. A host that is imported later is patched on import.

    The hooks that the variable LOWERKIT_SKIP names at this moment stay off.

    Args:
        *targets: What to turn on. With none, it is all of these but the last.
            "export": torch.export.export and run_decompositions.
            "onnx": both ONNX exporters, and saving. It includes "export".
            "onnx_fixes": right models from the default ONNX exporter, where stock is wrong.
            "onnx_io": onnx.load, onnx.save, check_model and infer_shapes, whoever calls them.
            "opset13": the operators of the `dynamo=False` exporter.
            "onnx_helper": onnxruntime's DynamoOnnxHelper.
            "executorch": ExecuTorch's lowering for any backend. It includes "export".
            "arm": ExecuTorch's Arm backend and TOSA. It includes "executorch".
            "nnapi": conversion to NNAPI.
            "map": torch's map operator.
            "exact_attention": zeros for a query that may see no key. It includes "onnx_fixes".

    Raises:
        ValueError: A name is no target. Nothing is turned on then.

    Example:
        >>> lowerkit.patch()
        >>> torch.onnx.export(model, (x,), "model.onnx")
    """
    hold(_chosen(targets))


def unpatch(*targets: str) -> None:
    """Turn targets off, and put back the very objects that the hosts had.

    A hook that two targets share stays until both are off.

    Args:
        *targets: Names as for `patch`. With none, it is all of them.

    Example:
        >>> lowerkit.unpatch("opset13")
    """
    with _lock:
        for target in _chosen(targets or tuple(TARGETS)):
            _holders[target].clear()
        _undo_unwanted()


@contextlib.contextmanager
def patched(*targets: str) -> Iterator[None]:
    """Keep targets on inside a `with` block. Those that were on before it stay on.

    Args:
        *targets: Names as for `patch`. With none, it is those that `patch()` turns on.

    Example:
        >>> with lowerkit.patched("onnx"):
        ...     torch.onnx.export(model, (x,), "model.onnx")
    """
    chosen, holder = _chosen(targets), object()
    try:
        hold(chosen, holder)
        yield
    finally:
        with _lock:
            for target in chosen:
                _holders[target].discard(holder)
            _undo_unwanted()


def _counts(counted: Hook | str) -> tuple[int, int, dict[str, int]]:
    reasons = dict(tallies[counted].fallbacks)
    return tallies[counted].calls, sum(reasons.values()), reasons


def _hook_status(hook: Hook, is_wanted: bool) -> HookStatus:
    state: State
    if hook in _patches:
        state, reason = "active", ""
    elif hook in _too_new:
        state, reason = "off", f"it needs {hook.since} or later"
    elif not is_wanted:
        state, reason = "off", SKIPPED if hook.name in _skipped else "not patched"
    elif hook in _refusals or is_absent(hook.host):
        state, reason = "declined", _refusals.get(hook, f"{hook.host}: {_ABSENT}")
    else:
        state, reason = "waiting", f"{hook.host} is not imported yet"
    status = HookStatus(state, reason, *_counts(hook))
    status.fixes = dict(tallies[hook].fixes)
    status._module = f"lowerkit._hooks.{hook.path}"
    return status


def _target_status(target: str, hooks: dict[Hook, HookStatus]) -> TargetStatus:
    # Shared hooks do not count here: torch.export's must not make `arm` active without ExecuTorch.
    own = {status.state: status for hook, status in reversed(hooks.items()) if hook.owner == target}
    refusals = [f"{hook.name}: {s.reason}" for hook, s in hooks.items() if s.state == "declined"]
    states: tuple[State, ...] = ("active", "declined", "waiting", "off")
    state = next(state for state in states if state in own) if _holders[target] else "off"
    declined = untested = ""
    if state in ("active", "declined"):
        declined, untested = "; ".join(refusals), " and ".join(releases.untested(target))
        reason = "; ".join(filter(None, [declined, untested and f"untested with {untested}"]))
    else:
        reason = own[state].reason if _holders[target] else "not patched"
    status = TargetStatus(state, reason, *_counts(target))
    status.fixes = dict(tallies[target].fixes)
    status.declined, status.untested = declined, untested
    status.hooks = {hook.name: each for hook, each in hooks.items()}
    return status


def status() -> dict[str, TargetStatus]:
    """What each target and each of its hooks is doing, with counts since the process began.

    Returns:
        A `TargetStatus` for each target, by name.

    Example:
        >>> lowerkit.patch("map")
        >>> lowerkit.status()["map"].state
        'active'
        >>> calls = {name: hook.calls for name, hook in lowerkit.status()["map"].hooks.items()}
    """
    with _lock:
        wanted = _wanted()
        hooks = {hook: _hook_status(hook, hook in wanted) for hook in HOOKS}
        return {
            target: _target_status(target, {hook: hooks[hook] for hook in hooks_of(target)})
            for target in TARGETS
        }
