"""The rule tables are well formed, each rule can be reached, and the docs follow them."""

import contextlib
from pathlib import Path

import pytest
import torch

import lowerkit
from lowerkit import _C
from lowerkit.onnx._opset13 import interpreter, rule_tables
from lowerkit.onnx._opset13.rule_tables import Procedure, Rule, Term
from opset13 import examples, layers, oracle

TABLES = rule_tables.read()
EVERYTHING = TABLES.operators + TABLES.procedures
ARITY = {each.name: len(each.parameters) for each in TABLES.procedures}


def unbound_names(term, bound):
    """Follows the order of evaluation. `bound` gains what is sure to be bound afterwards."""
    if term.kind == "NAME":
        yield from {term.text} - bound
    elif term.kind == "LET":
        yield from unbound_names(term.operands[1], bound)
        bound.add(term.operands[0].text)
    elif term.kind == "EACH":
        yield from unbound_names(term.operands[1], bound)
        yield from unbound_names(term.operands[2], bound | {term.operands[0].text})
    else:
        may_stop = term.kind in ("ALL", "ANY")
        for operand in term.operands:
            yield from unbound_names(operand, set(bound) if may_stop else bound)


def conditions(rule):
    if rule.guard is None:
        return set()
    return set(rule.guard.operands) if rule.guard.kind == "ALL" else {rule.guard}


def faults(procedure):
    parameters = {each.text or each.operands[0].text for each in procedure.parameters}
    if procedure.rules[-1].guard is not None:
        yield "no rule may match"
    for position, rule in enumerate(procedure.rules):
        if any(conditions(earlier) <= conditions(rule) for earlier in procedure.rules[:position]):
            yield f"{rule.title} is unreachable"
        for part in filter(None, (rule.guard, rule.body)):
            yield from (f"{name} is unbound" for name in unbound_names(part, set(parameters)))
    names = {term.text for term in procedure.terms() if term.kind == "NAME"}
    if len(names | parameters) > TABLES.most_names:
        yield "too many names"
    for term in procedure.terms():
        wanted = {"FACT": term.number, "USE": ARITY.get(term.text)}.get(term.kind)
        if wanted not in (None, len(term.operands)):
            yield f"{term.text} takes {wanted} operands"


@pytest.mark.parametrize("procedure", EVERYTHING, ids=lambda each: each.name)
def test_is_well_formed(procedure):
    assert list(faults(procedure)) == []


def test_the_check_finds_each_kind_of_fault():
    x, y = (Term("NAME", name, 0, ()) for name in "xy")
    rules = (
        Rule("first", y, x),
        Rule("second", Term("FACT", "ADD", 2, (x,)), Term("ALL", "", 0, (x, x))),
    )
    assert set(faults(Procedure("broken", (x,), rules))) == {
        "no rule may match",
        "second is unreachable",
        "y is unbound",
        "ADD takes 2 operands",
    }


def test_names_are_distinct():
    rules = [(each.name, rule.title) for each in EVERYTHING for rule in each.rules]
    assert len(set(rules)) == len(rules)
    assert len({each.name for each in EVERYTHING}) == len(EVERYTHING)


def test_the_rules_call_each_helper_and_no_other():
    heads = {
        term.operands[0] for each in EVERYTHING for term in each.terms() if term.kind == "CALL"
    }
    assert {head.text for head in heads if head.kind == "TEXT"} == interpreter.HELPERS.keys()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_rule_is_reached_by_a_real_export(monkeypatch):
    fired = []

    def lower(operator, g, *arguments):
        return _C.opset_lower(interpreter.HOST, g, operator, arguments, fired)

    monkeypatch.setattr(interpreter, "lower", lower)
    with lowerkit.patched("opset13"), layers.engine():
        for case in examples.KEPT + examples.MENDED + examples.EMPTY_TILES[:1]:
            oracle.export(case)
        for case, _ in examples.REFUSED:
            with contextlib.suppress(torch.onnx.errors.SymbolicValueError):
                oracle.export(case)
        examples.export_sections_directly()
        for kind in (layers.KINDS[1], layers.KINDS[-1]):
            layers.export(*layers.draw_model(kind, 0))
    rules = {(each.name, rule.title) for each in TABLES.procedures for rule in each.rules}
    assert rules - set(fired) == set()


def test_the_docs_are_those_that_the_tables_give():
    page = Path(__file__).parents[2] / "docs" / "opset13-operators.md"
    assert page.read_text(encoding="utf-8") == rule_tables.markdown() + "\n"
