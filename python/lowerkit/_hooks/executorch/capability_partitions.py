"""Proposes partitions for Arm and most other backends from bit masks, not by walking the graph."""

from types import ModuleType
from typing import Any

from torch.fx.passes.infra import partitioner as stock_module

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._hooks.lowering_steps import is_lowering
from lowerkit._tracing import partitions
from lowerkit._tracing.reach import Unbuilt


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        stock_module,
        ["Partition", "_DependencyViewer", "CapabilityBasedPartitioner.propose_partitions"],
        {"1294851f57": "torch 2.13 to 2.15"},
    )

    def viewer(stock: Any, graph_module: Any) -> Any:
        return Unbuilt(stock, graph_module) if is_lowering() else stock(graph_module)

    def propose(stock: Stock, self: Any) -> Any:
        is_logged = stock_module.logger.isEnabledFor(stock_module.logging.DEBUG)
        is_ours = type(self.dependency_viewer) is Unbuilt and not self.skip_horizontal_fusion
        if is_logged or not (is_ours and self.allows_single_node_partition):
            return stock(self)
        patch.count_step()
        found = partitions.propose(self.graph_module.graph, self._is_node_supported)
        return [stock_module.Partition(key, x.keys(), x.values()) for key, x in found.items() if x]

    patch.wrap(stock_module, "_DependencyViewer", viewer)
    patch.wrap(stock_module.CapabilityBasedPartitioner, "propose_partitions", propose)
