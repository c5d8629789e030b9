"""Each name that a fix reads is bound on every path, and each helper that it calls exists."""

import operator

import torch

from lowerkit.onnx._opset13 import rule_tables
from onnx_fixes import examples  # noqa: F401  It registers the quantized operators.
from opset13.test_tables import faults, unbound_names
from support.hosts import needs

pytestmark = needs("torch>=2.13", "the fixes stay off with older releases")
FIXES, PROCEDURES = rule_tables.read_fixes()


def parameters(name):
    if name.startswith("_operator::"):
        return {"self", "other"}
    packet, _, overload = (name if "::" in name else f"aten::{name}").partition(".")
    op = operator.attrgetter(f"{packet.replace('::', '.')}.{overload or 'default'}")(torch.ops)
    return {argument.name for argument in op._schema.arguments}


def test_a_fix_reads_only_its_operators_arguments():
    unbound = []
    for fix in FIXES:
        bound = {"op", "result"}.union(*map(parameters, fix.title.split()))
        for part in fix.guard, fix.body:
            unbound += [(fix.title, name) for name in unbound_names(part, set(bound))]
    # An absent argument reads as nothing, which pools and resizes rely on to share their steps.
    resizes = "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
    assert set(unbound) == {
        ("avg_pool1d avg_pool2d avg_pool3d", "dilation"),
        *((resizes, name) for name in ("input", "scale_factors", "scales", "scales_d")),
    }


def test_the_procedures_are_well_formed():
    assert [(each.name, fault) for each in PROCEDURES for fault in faults(each)] == []


def test_each_helper_exists():
    from lowerkit.onnx._fixes.calls import Call

    terms = [term for fix in FIXES for part in (fix.guard, fix.body) for term in part.walk()]
    terms += [term for each in PROCEDURES for term in each.terms()]
    heads = [term.operands[0] for term in terms if term.kind == "CALL"]
    assert {head.text for head in heads if head.kind == "TEXT"} - set(dir(Call)) == set()
