"""The result of a check, and how it is shown."""

import dataclasses
import html
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from lowerkit._check.closeness import Difference
from lowerkit._wording import columns, counted, printable
from lowerkit.errors import CheckError

Verdict = Literal["right", "wrong", "not checked"]
Table = list[list[str]]

_MEASURES = ["Largest error", "Relative error", "Cosine", "Top index"]


class Trial(NamedTuple):
    """One set of inputs. It is "not tried" if the reference itself refuses them."""

    label: str
    sizes: str
    verdict: Verdict | Literal["not tried"]
    reason: str = ""
    outputs: Sequence[Difference] = ()


class Fault(NamedTuple):
    """Where the results first differ. What is not known is empty."""

    module: str = ""  # as `named_modules` has it, so the model's own name is empty
    module_type: str = ""
    operation: str = ""
    source: str = ""  # as "file:line"
    code: str = ""
    node: str = ""
    node_type: str = ""


def _measures(output: Difference | None) -> list[str]:
    forms = ".2g", ".2g", ".6f", ".1%"
    values = output[2:] if output else [None] * len(forms)
    return ["" if x is None else format(x, form) for x, form in zip(values, forms, strict=True)]


def _badness(output: Difference) -> tuple[bool, float]:
    return bool(output.problem), output.relative_error or 0.0


@dataclasses.dataclass(repr=False)
class CheckReport:
    """What `check` found. It prints as a table, and is true only if the export is right.

    Args:
        verdict: "right", "wrong" or "not checked".
        reason: Why, in one line.
        trials: For each set of inputs, its `label`, `sizes`, `verdict`, `reason` and `outputs`.
        fault: The `module`, `source` and ONNX `node` where the results first differ, if known.
        only_at_other_sizes: Whether the export is wrong, but right at the example's sizes.
        notes: What else to know, such as which axes were not varied.

    Example:
        >>> report = lowerkit.CheckReport("not checked", "the model draws random numbers")
        >>> report.ok, report
        (False, Not checked: the model draws random numbers)
    """

    verdict: Verdict
    reason: str
    trials: Sequence[Trial] = ()
    fault: Fault | None = None
    only_at_other_sizes: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the verdict is "right"."""
        return self.verdict == "right"

    def raise_if_not_ok(self) -> None:
        """Raise a `CheckError` if the export is wrong or was not checked."""
        if not self.ok:
            raise CheckError(self)

    def __bool__(self) -> bool:
        return self.ok

    def _trial_table(self) -> Table:
        rows = [["Inputs", "Sizes", "Result", *_MEASURES]]
        for trial in self.trials:
            worst = max(trial.outputs, key=_badness, default=None)
            rows.append([trial.label, trial.sizes, trial.verdict, *_measures(worst)])
        return rows

    def _output_table(self, most: int | None) -> Table:
        """For the first wrong trial, or else the first one."""
        outputs = min(self.trials, key=lambda trial: trial.verdict != "wrong").outputs
        if most is not None and len(outputs) > most:
            outputs = sorted(outputs, key=_badness, reverse=True)
        rows = [[x.name, "wrong" if x.problem else "right", *_measures(x)] for x in outputs[:most]]
        if left := len(outputs) - len(rows):
            rows.append([f"and {left:,} more", *[""] * (1 + len(_MEASURES))])
        return rows and [["Output", "Result", *_MEASURES], *rows]

    def _parts(self, most_outputs: int | None = 8) -> Iterator[str | Table]:
        yield f"{self.verdict.capitalize()}: {self.reason}"
        if self.only_at_other_sizes:
            yield "The difference appears only at other sizes."
        if (fault := self.fault) and fault.module_type:
            module = f"module {fault.module!r}" if fault.module else "the model's own forward"
            yield f"It first differs in {module} ({fault.module_type}), at {fault.operation}"
            if fault.source:
                yield f"  {fault.source}: {fault.code}"
        if fault and fault.node_type:
            yield f"The first node that differs is {fault.node!r} ({fault.node_type})"
        if self.trials:
            yield self._trial_table()
            if outputs := self._output_table(most_outputs):
                yield outputs
        for trial in self.trials:
            if trial.reason and trial.reason not in self.reason:
                yield f"{trial.label} ({trial.sizes}), {trial.verdict}: {trial.reason}"
        yield from self.notes

    def _lines(self, most_outputs: int | None = 8) -> list[str]:
        lines: list[str] = []
        for part in self._parts(most_outputs):
            if isinstance(part, str):
                lines.append(printable(part))
            else:
                lines += [*[""] * bool(lines[-1]), *columns(part, "<" * (len(part[0]) - 4)), ""]
        return lines if lines[-1] else lines[:-1]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        def element(tag: str, text: str) -> str:
            return f"<{tag}>{html.escape(printable(text))}</{tag}>"

        def table(rows: Table) -> str:
            cells = ([element("td" if at else "th", x) for x in row] for at, row in enumerate(rows))
            return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in cells) + "</table>"

        first, *rest = self._parts()
        parts = (element("p", part) if isinstance(part, str) else table(part) for part in rest)
        # The class keeps a notebook from typesetting dollar signs in a name.
        return f'<div class="tex2jax_ignore">{element("b", str(first))}{"".join(parts)}</div>'


def summed_up(trials: Sequence[Trial], agreement: str) -> CheckReport:
    """A wrong trial decides, and then one that could not be checked."""
    verdicts: tuple[Verdict, ...] = "wrong", "not checked"
    for verdict in verdicts:
        for trial in trials:
            if trial.verdict == verdict:
                is_example = trial is trials[0]
                place = "" if is_example else f"at {trial.sizes}, "
                same = [each for each in trials if each.sizes == trials[0].sizes]
                elsewhere = verdict == "wrong" and all(each.verdict == "right" for each in same)
                return CheckReport(verdict, place + trial.reason, trials, None, elsewhere)
    count = sum(trial.verdict == "right" for trial in trials)
    return CheckReport("right", f"{agreement} on {counted(count, 'set')} of inputs", trials)
