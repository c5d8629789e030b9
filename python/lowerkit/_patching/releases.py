"""The releases of its hosts that each target was tested with. `make matrix` runs those tests."""

import functools
import re
import sys

_TORCH = ("2.9.1", "2.13.0", "2.14.1", "2.16.0")
_EXECUTORCH = ("1.2.0", "1.3.1", "1.4.1", "1.5.1", "1.6.0")
_DEFAULT_EXPORTER = {
    "torch": _TORCH,
    "onnxscript": ("0.5.7", "0.7.2"),
    "onnx-ir": ("0.1.13", "1.2.0"),
}

TESTED: dict[str, dict[str, tuple[str, ...]]] = {
    "onnx": _DEFAULT_EXPORTER,
    "onnx_fixes": _DEFAULT_EXPORTER,
    "exact_attention": _DEFAULT_EXPORTER,
    "onnx_io": {"onnx": ("1.19.1", "1.21.0", "1.24.0")},
    "opset13": {"torch": _TORCH},
    "onnx_helper": {"onnxruntime": ("1.32.0",)},
    "executorch": {"executorch": _EXECUTORCH[2:]},
    "arm": {
        "executorch": _EXECUTORCH,
        "tosa-tools": ("2026.2.1", "2026.5.0"),
    },
    "nnapi": {"torch": ("2.9.1", "2.13.0", "2.14.1")},
    "map": {"torch": _TORCH},
    "export": {"torch": _TORCH},
}

# Where a package's module has another name.
_MODULES = {"onnx-ir": "onnx_ir", "tosa-tools": "tosa_serializer"}


@functools.cache
def _installed(package: str) -> str:
    import importlib.metadata  # slow to import

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown release"


def untested(target: str) -> list[str]:
    """The target's hosts that are loaded, and whose release was not tested, as "torch 2.10.0"."""
    found = []
    for package, releases in TESTED[target].items():
        if module := sys.modules.get(_MODULES.get(package, package)):
            version = str(getattr(module, "__version__", None) or _installed(package))
            if version.partition("+")[0] not in releases:  # as in 2.13.0+cpu
                found.append(f"{package} {version}")
    return found


def is_older_than(release: str) -> bool:
    """Whether the installed package is older than a release such as "torch 2.13"."""
    package, least = release.split()
    found, wanted = (
        list(map(int, re.findall(r"\d+", v)[:3])) for v in (_installed(package), least)
    )
    return bool(found) and found < wanted
