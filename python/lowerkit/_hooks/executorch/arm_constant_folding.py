"""Permutes the constants that the Arm passes fold with the tensor engine."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_parameters
from lowerkit.arm._folding import EngineFolds


def fold_with_engine(patch: Patch, owner: Any, name: str) -> None:
    def fold(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        patch.count_step()
        with EngineFolds():
            return stock(*args, **kwargs)

    patch.wrap(owner, name, fold)


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.FuseConstantArgsPass._fuse_nodes, "self", "node")
    fold_with_engine(patch, host.FuseConstantArgsPass, "_fuse_nodes")
