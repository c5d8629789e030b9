"""Mends the default exporter where it is wrong. docs/onnx-fixes.md says how the parts fit."""

from collections.abc import Callable

# The fixes that need a target of their own. Its hook enters the function that counts them below.
OPTIONAL = frozenset(["exact_attention"])
switched_on: dict[str, Callable[[str], None]] = {}
