"""Says what a conversion changes, what it keeps, and why."""

import collections
from collections.abc import Iterator

from lowerkit._wording import counted, listed
from lowerkit.onnx._editor.precision import steps, types
from lowerkit.onnx._editor.precision.patterns import Finding
from lowerkit.onnx._editor.precision.steps import Flow, Mode, Reason, Step


def _kind(step: Step) -> str:
    if step.node is not None:
        return str(step.node.op_type)
    return "initializer" if step.op == steps.CONSTANT else step.op.strip("()")


def _kept_type(step: Step, target: int) -> str | None:
    """The name of the type that the step has in place of the new one, if it has."""
    if step.op != steps.CONSTANT and all(use.takes_any_type for use in step.uses) and step.uses:
        return None
    found = {port.new_type(target) for port in step.ports}
    if step.reason in (Reason.UNKNOWN, Reason.UNTYPED) and target != types.FLOAT32 and found == {0}:
        return "the old type"
    return (
        " and ".join(types.NAMES[each] for each in types.NAMES if each in found - {target}) or None
    )


def lines(flow: Flow, target: int, findings: list[Finding]) -> Iterator[str]:
    name = types.NAMES[target]
    converted = [
        step
        for step in flow.steps
        if step.mode is Mode.TARGET
        and any(types.element(port.type) != target for port in step.ports)
    ]
    tensors = sum(step.op == steps.CONSTANT for step in converted)
    nodes = {id(step.node) for step in converted if step.node and step.op != steps.CONSTANT}
    yield f"converted {counted(len(nodes), 'node')} and {counted(tensors, 'constant')} to {name}"
    kept: dict[tuple[Reason, str], collections.Counter[str]] = {}
    for step in flow.steps:
        if step.reason and (old := _kept_type(step, target)):
            kept.setdefault((step.reason, old), collections.Counter())[_kind(step)] += 1
    order = list(Reason)
    for (reason, old), kinds in sorted(kept.items(), key=lambda entry: order.index(entry[0][0])):
        why = reason.value.format(target=name)
        if culprits := [f for f in findings if f.reason is reason and f.number is not None]:
            named = (f"{each.step.results[0].name!r} has {each.number:.7g}" for each in culprits)
            why += f" ({listed(named, 3)})"
        what = listed((f"{count:,} {kind}" for kind, count in kinds.most_common()), 8)
        yield f"kept {what} in {old}: {why}"
