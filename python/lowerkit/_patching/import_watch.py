"""Calls back when chosen modules have been imported, and tells which never can be."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _find(
    finders: Sequence[Any], name: str, path: Sequence[str] | None, target: ModuleType | None = None
) -> ModuleSpec | None:
    specs = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
    return next((spec for spec in specs if spec is not None), None)


def is_absent(name: str) -> bool:
    """Whether a package that is loaded lacks this module. Nothing is imported to find out."""
    parent = name.rpartition(".")[0]
    if not parent or name in sys.modules:
        return False
    path = getattr(sys.modules.get(parent), "__path__", None)
    return is_absent(parent) if path is None else _find(sys.meta_path, name, path) is None


class _ReportingLoader:
    """Stands in for a module's loader until the module runs, and leaves no trace in it."""

    def __init__(self, spec: ModuleSpec, report: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._report = report

    def __getattr__(self, name: str) -> Any:
        # A copy has no `_loader` until it is filled, and must not ask itself for one.
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._report(module)


class ImportWatcher:
    """A finder that is in sys.meta_path only while it has something to wait for."""

    def __init__(self, report: Callable[[ModuleType], None]) -> None:
        self._report = report
        self._names: frozenset[str] = frozenset()

    def watch(self, names: frozenset[str]) -> None:
        self._names = names
        if bool(names) != (self in sys.meta_path):
            # A new list, since an import in progress may be looping over the old one.
            others = [finder for finder in sys.meta_path if finder is not self]
            sys.meta_path = [self, *others] if names else others

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names or self not in sys.meta_path:
            return None
        spec = _find(sys.meta_path[sys.meta_path.index(self) + 1 :], name, path, target)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ReportingLoader(spec, self._report)  # type: ignore[assignment]
        return spec
