"""Partitions and the order of nodes equal stock's, on seeded random graphs."""

import copy
import operator
import random

import pytest
import torch
from executorch import exir  # noqa: F401  # it installs the hooks
from executorch.exir import lowered_backend_module
from executorch.exir.backend.canonical_partitioners.group_partitioner import GroupBasedPartitioner
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from lowerkit._hooks.contract import export_scope
from lowerkit._hooks.lowering_steps import _Lowering
from support import served_by
from support.hosts import needs
from support.programs import sample

SEEDS = sample(range(3000), 150)
_SUPPORT = create_op_support(lambda _, node: node.meta.get("supported", False))
not_in_stock_yet = needs("executorch<1.6", "later releases do this themselves")


def random_module(seed):
    draw, graph = random.Random(seed), torch.fx.Graph()
    nodes, share = [graph.placeholder(name) for name in "xyz"], draw.uniform(0.3, 0.95)
    for _ in range(draw.randrange(1, 40)):
        inputs = draw.choices(nodes[-draw.choice([2, 5, 40]) :], k=2)
        target = draw.choice([operator.add, operator.mul, torch.cat, torch.add, torch.split, max])
        made = [graph.call_function(target, tuple(inputs))]
        if target is torch.split:
            made += [graph.call_function(operator.getitem, (made[0], at)) for at in range(2)]
        for node in made:
            node.meta["supported"] = draw.random() < share
        nodes += made[-2:]
    graph.output(draw.sample(nodes, 3))
    return torch.fx.GraphModule({}, graph)


def both(hook, work):
    expected = [work(random_module(seed), seed) for seed in SEEDS]
    with served_by(hook), export_scope() as scope:
        scope.table(_Lowering)
        return [work(random_module(seed), seed) for seed in SEEDS], expected


def test_partitions_by_capability():
    def work(module, _):
        partitioner = CapabilityBasedPartitioner(
            module, _SUPPORT, allows_single_node_partition=True
        )
        found = partitioner.propose_partitions()
        return [(each.id, [(x.name, at) for x, at in each.nodes.items()]) for each in found]

    ours, stock = both("capability_partitions", work)
    assert ours == stock
    assert max(map(len, stock)) > 3


@not_in_stock_yet
def test_partitions_of_groups():
    def work(module, seed):
        supported = [node for node in module.graph.nodes if node.meta.get("supported")]
        groups = [supported[at : at + 2] for at in range(0, len(supported), 2 + seed % 3)]
        partitioner = GroupBasedPartitioner(module, _SUPPORT, bool(seed % 2), node_groups=groups)
        first = next(iter(module.graph.nodes))
        below = sorted(map(str, partitioner.dependency_viewer.downstreams_of(first)))
        return below, [(x.id, sorted(map(str, x.nodes))) for x in partitioner.propose_partitions()]

    ours, stock = both("grouped_partitions", work)
    assert ours == stock


@not_in_stock_yet
@pytest.mark.parametrize("renames", [False, True])
def test_the_order_and_names_after_a_partition_is_cut_out(renames):
    def work(module, seed):
        draw, nodes = random.Random(seed), list(module.graph.nodes)
        for node in draw.sample(nodes[3:-1], (len(nodes) - 4) // 4):
            nodes[2].append(node)
        if renames and seed % 3 == 0:
            nodes[0].name = "input"  # which a copy calls input_1
        graph = lowered_backend_module.legalize_graph(module).graph
        facts = [(node.name, list(map(str, node.users))) for node in graph.nodes]
        added = graph.find_nodes(op="call_function", target=operator.add)
        fresh = [graph.call_function(target).name for target in (operator.add, torch.cat, max)]
        return facts, list(map(str, added)), fresh, len(copy.deepcopy(graph).nodes)

    ours, stock = both("sorted_graphs", work)
    assert ours == stock
