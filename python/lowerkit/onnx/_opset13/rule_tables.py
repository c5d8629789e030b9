"""Reads the opset-13 rule tables. Run as a module, it prints docs/opset13-operators.md."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lowerkit import _C


class Term(NamedTuple):
    """An lk_term of csrc/opset/rule.h. A fact's `number` is how many operands it takes."""

    kind: str
    text: str
    number: int
    operands: tuple["Term", ...]

    def walk(self) -> Iterator["Term"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


class Rule(NamedTuple):
    title: str
    body: Term
    guard: Term | None = None


class Procedure(NamedTuple):
    """An operator is one of these too, with a single rule."""

    name: str
    parameters: tuple[Term, ...]
    rules: tuple[Rule, ...]

    def terms(self) -> Iterator[Term]:
        for rule in self.rules:
            yield from rule.guard.walk() if rule.guard else ()
            yield from rule.body.walk()


class Tables(NamedTuple):
    operators: list[Procedure]
    procedures: list[Procedure]
    most_names: int


def _terms(described: list[Any]) -> tuple[Term, ...]:
    return tuple(Term(kind, text, number, _terms(inner)) for kind, text, number, inner in described)


def _procedures(described: list[Any]) -> list[Procedure]:
    return [
        Procedure(name, _terms(parameters), tuple(Rule(title, *_terms(x)) for title, x in rules))
        for name, parameters, rules in described
    ]


def read_fixes() -> tuple[list[Rule], list[Procedure]]:
    """The default exporter's fixes, each titled by its operators, and the procedures they use."""
    fixes, procedures = _C.fix_tables()
    pairs = zip(_C.fix_list(), fixes, strict=True)
    return [Rule(row[1], *_terms(parts)) for row, parts in pairs], _procedures(procedures)


def read() -> Tables:
    operators, procedures, most_names = _C.opset_tables()
    return Tables(
        [
            Procedure(name, _terms(parameters), (Rule("always", *_terms([body])),))
            for name, parameters, body in operators
        ],
        _procedures(procedures),
        most_names,
    )


def _summary(body: Term) -> str:
    """What a rule makes and uses, each named once."""
    steps = []
    for term in body.walk():
        if term.kind == "REFUSE":
            return f"refused: {term.text}"
        if term.kind == "USE":
            steps.append(f"→ `{term.text}`")
        elif term.kind in ("EMIT", "CALL"):
            head = term.operands[0]
            name = head.text if head.kind == "TEXT" else f"*{head.text}*"
            steps.append(name if term.kind == "EMIT" else f"{name}()")
    return ", ".join(sorted(set(steps) - {"Constant"})) or "no node"


_PREFACE = """# Opset-13 operators and rules

Generated from `csrc/opset` by `python -m lowerkit.onnx.rule_tables > docs/opset13-operators.md`.
[opset13.md](opset13.md) is the guide.

In the last column, a plain name is an ONNX operator, `name()` is a Python helper, → leads to a
procedure, and *italics* stand for a parameter. `Constant` nodes are left out.

## Operators

An argument in bold must be a constant.

| Operator | Arguments | Lowered by |
|---|---|---|"""

_PROCEDURES = """
## Procedures

The first rule that matches applies.

| Procedure | Rule | Lowered by |
|---|---|---|"""


def markdown() -> str:
    tables, lines = read(), [_PREFACE]
    for name, parameters, (rule,) in tables.operators:
        arguments = ", ".join(each.text or f"**{each.operands[0].text}**" for each in parameters)
        lines.append(f"| `{name}` | {arguments} | {_summary(rule.body)} |")
    lines.append(_PROCEDURES)
    for name, _, rules in tables.procedures:
        for position, rule in enumerate(rules):
            heading = "" if position else f"`{name}`"
            lines.append(f"| {heading} | {rule.title} | {_summary(rule.body)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
