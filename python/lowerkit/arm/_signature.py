"""Finds a placeholder in a program's signature in constant time."""

import weakref
from typing import Any

from torch.export.graph_signature import InputKind

# Only hints: passes edit a signature in place, so each position is checked when it is used.
_positions: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def input_spec(program: Any, name: str) -> Any | None:
    specs = program.graph_signature.input_specs
    position = _positions.get(program, {}).get(name, len(specs))
    if position < len(specs) and specs[position].arg.name == name:
        return specs[position]
    positions = _positions[program] = {spec.arg.name: index for index, spec in enumerate(specs)}
    return specs[positions[name]] if name in positions else None


def value_of(program: Any, spec: Any) -> Any:
    is_state = spec.kind == InputKind.PARAMETER or (
        spec.kind == InputKind.BUFFER and spec.persistent is not False
    )
    return (program.state_dict if is_state else program.constants)[spec.target]


def written_buffers(program: Any) -> dict[str, str]:
    """For each result that is a buffer's next value, the name of that buffer's placeholder."""
    names = {target: name for name, target in program.graph_signature.inputs_to_buffers.items()}
    writes = program.graph_signature.buffers_to_mutate.items()
    return {result: names[target] for result, target in writes if target in names}
