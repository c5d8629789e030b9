"""Groups a graph's supported nodes as torch's `CapabilityBasedPartitioner` does.

It goes from the last node to the first. Each supported node starts a partition, and one partition
then takes in every other that it can without a cycle.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from lowerkit._tracing.reach import Reach, union

Members = dict[Node, int | None]  # with each node's distance from the end of the graph


@dataclass(slots=True)
class _Group:
    number: int
    age: int  # the lowest number among those that it has taken in
    members: Members
    mask: int
    users: set[Node]  # outside it
    # The numbers of the groups that it led to when it last changed. Some may since be gone.
    leads_to: set[int] = field(default_factory=set)


class _Grouping:
    def __init__(self, graph: Graph) -> None:
        self._reach = Reach(graph)
        self.groups: dict[int, _Group] = {}
        self._started = 0

    def _below(self, users: set[Node]) -> int:
        return union(map(self._reach.downstream.__getitem__, users))

    def _note_targets(self, group: _Group, reached: list[_Group]) -> None:
        group.leads_to.update(*({other.number, *other.leads_to} for other in reached))
        group.leads_to.discard(group.number)

    def start(self, node: Node, distance: int) -> _Group:
        number, self._started = self._started, self._started + 1
        group = _Group(number, number, {node: distance}, self._reach.bit(node), set(node.users))
        below = self._below(group.users)
        self._note_targets(group, [x for x in self.groups.values() if x.mask & below])
        self.groups[number] = group
        return group

    def merge(self, first: _Group, second: _Group) -> _Group:
        """The group that goes on to take in others."""
        outside = first.users | second.users
        users = {user for user in outside if not (user in first.members or user in second.members)}
        below = self._below(users)
        if below & (first.mask | second.mask):
            return first
        reached = [group for group in self.groups.values() if group.mask & below]
        if any(first.number in x.leads_to or second.number in x.leads_to for x in reached):
            return first
        kept, gone = (
            (second, first) if len(first.members) < len(second.members) else (first, second)
        )
        del self.groups[gone.number]
        kept.members.update(gone.members)
        kept.leads_to |= gone.leads_to
        kept.age, kept.mask, kept.users = min(kept.age, gone.age), kept.mask | gone.mask, users
        self._note_targets(kept, reached)
        kept.leads_to.discard(gone.number)
        return kept


def _move_items_to_their_tuples(graph: Graph, found: dict[int, Members]) -> None:
    homes = {node: number for number, members in found.items() for node in members}
    tuples = [x for x in graph.nodes if all(user.target is operator.getitem for user in x.users)]
    while moves := {
        item: homes.get(node)
        for node in tuples
        for item in node.users
        if homes.get(item) != homes.get(node)
    }:
        for item, home in moves.items():
            if item in homes:
                del found[homes.pop(item)][item]
            if home is not None:
                homes[item], found[home][item] = home, None


def propose(graph: Graph, is_supported: Callable[[Node], bool]) -> dict[int, Members]:
    """Each partition's members in the graph's order, by its number. Some may be empty."""
    grouping, is_settled = _Grouping(graph), True
    for distance, node in enumerate(reversed(graph.nodes)):
        is_new = is_supported(node)
        if not is_new and is_settled:  # the oldest has tried all others, and nothing has changed
            continue
        by_age = sorted(grouping.groups.values(), key=operator.attrgetter("age"))
        taker, *others = [grouping.start(node, distance), *by_age] if is_new else by_age
        for other in others:
            taker = grouping.merge(taker, other)
        is_settled = not is_new and len(grouping.groups) == len(by_age)
    found = {
        number: dict(sorted(group.members.items(), key=operator.itemgetter(1), reverse=True))
        for number, group in grouping.groups.items()
    }
    _move_items_to_their_tuples(graph, found)
    return found
