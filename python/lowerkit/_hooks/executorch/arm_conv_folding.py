"""Permutes the weights of convolutions with the tensor engine."""

from types import ModuleType

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.executorch.arm_constant_folding import fold_with_engine


def install(host: ModuleType, patch: Patch) -> None:
    if hasattr(host.RewriteConvPass, "_rewrite_weight"):  # executorch 1.2 permutes no weight here
        fold_with_engine(patch, host.RewriteConvPass, "_rewrite_weight")
