"""Makes attention give zeros for a query that may see no key, as torch does."""

from types import ModuleType

from lowerkit._hooks.contract import Patch, entry


def install(_: ModuleType, patch: Patch) -> None:
    from lowerkit.onnx._fixes import switched_on

    patch.put(entry(switched_on, "exact_attention"), patch.count_fix)
