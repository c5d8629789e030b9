"""Rules are tried on fewer nodes, and rewrite what they rewrite in stock."""

import numpy as np
import pytest
from onnxscript import rewriter
from onnxscript.rewriter import _matcher, pattern

import lowerkit
from onnx_export import kit
from onnx_export.random_graphs import Builder, chain
from support import served_by


def custom_rules(log):
    def both(op, x):
        return op.Sin(x), op.Cos(x)

    def apart(op, x, y):
        return op.Tan(x), op.Atan(y)

    def either(op, x):
        return op.Neg(pattern.OrValue([op.Relu(x), op.Abs(x)]))

    def check(context, x):
        log.append(x.name)
        return len(log) % 3 > 0

    def pair(op, x, y=None):
        return op.Split(op.Concat(x, y or x, axis=0), num_outputs=2, _outputs=2)

    return [
        pattern.RewriteRule(both, pair, check, name="both"),
        pattern.RewriteRule(apart, pair, graph_pre_visitor=lambda: log.append("before")),
        pattern.RewriteRule(either, lambda op, x: op.Sign(x), check, remove_nodes=False),
        pattern.RewriteRule(lambda op, x: x * 2.0, lambda op, x: op.Add(x, x)),
        pattern.RewriteRule(
            lambda op, x: op.Exp(x), lambda op, x: op.E(x, _domain="my"), as_function=True
        ),
    ]


@pytest.mark.parametrize("commute", [False, True])
def test_custom_rules(commute):
    def block(builder, x):
        names = ["Cos", "Sin", "Cos", "Sin", "Tan", "Exp"]
        parts = [builder.add(name, x) for name in names] + [builder.add("Atan", builder.input)]
        parts += [builder.add("Neg", builder.add(name, x)) for name in ("Relu", "Abs", "Erf")]
        parts += [builder.add("Mul", builder.constant(n, np.float32), x) for n in (2, 3, [2])]
        return builder.add("Mul", builder.add("Sum", *parts), builder.constant(2, np.float32))

    log = []
    rules = custom_rules(log)
    rule_set = pattern.RewriteRuleSet([rules[3]] if commute else rules, commute=commute)

    def step():
        log.clear()
        model = chain(block)()
        return rule_set.apply_to_model(model), [*log], kit.described(model)

    count, *_ = kit.same_as_stock(step, "rule_filter").result
    assert count == 6 if commute else count > 12


def test_a_pattern_with_several_outputs_takes_work_in_proportion_to_the_graph(monkeypatch):
    seen, match = [], _matcher.SimplePatternMatcher._multi_match
    with served_by("rule_filter"), kit.export_scope():
        monkeypatch.setattr(
            _matcher.SimplePatternMatcher,
            "_multi_match",
            lambda *a, **k: seen.append(1) or match(*a, **k),
        )
        rewriter.rewrite(chain(Builder.step_halves, repeats=50)())
    assert 50 <= len(seen) <= 4 * 50


def test_a_tracer_sees_every_attempt():
    def step():
        tracer = pattern.MatchingTracer()
        rules = pattern.RewriteRuleSet(custom_rules([]))
        rules.apply_to_model(chain(lambda builder, x: builder.add("Neg", x))(), tracer=tracer)
        return [len(matches) for matches in tracer.best_matches_map.values()]

    expected = step()
    with lowerkit.patched("onnx"), kit.export_scope():
        assert step() == expected != []
