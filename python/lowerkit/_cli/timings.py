"""The tables of `lowerkit run --timings`."""

from lowerkit._hooks.contract.phases import Timing
from lowerkit._wording import as_line, columns

_MOST_PASSES = 10


def _phase_rows(timing: Timing, total: float) -> list[tuple[str, str, str]]:
    seconds = dict(timing.seconds)
    rest = seconds.pop(timing.name)
    seconds["imports and the rest" if seconds else timing.name] = rest
    rows = [(name, f"{s:.2f}", f"{s / (total or 1):.0%}") for name, s in seconds.items()]
    return [("Phase", "Seconds", "Share"), *rows]


def _pass_rows(timing: Timing) -> list[tuple[str, str, str]]:
    slowest = sorted(timing.pass_seconds.items(), key=lambda item: -item[1])[:_MOST_PASSES]
    rows = [(name, f"{seconds:.2f}", f"{timing.pass_runs[name]:,}") for name, seconds in slowest]
    return [("Slowest passes", "Seconds", "Runs"), *rows]


def _hook_rows(timing: Timing) -> list[tuple[str, str, str]]:
    rows = [("Hook", "Served", "Left to stock")]
    hooks = {*timing.served, *(hook for hook, _ in timing.left)}
    for hook in sorted(hooks, key=lambda hook: (-timing.served[hook], hook)):
        left = [(reason, n) for (owner, reason), n in timing.left.most_common() if owner == hook]
        rows.append((hook, f"{timing.served[hook]:,}", f"{sum(n for _, n in left):,}"))
        rows += [(f"  {reason}", "", f"{n:,}") for reason, n in left]
    return rows


def report(timings: list[Timing]) -> str:
    lines = []
    for timing in timings:
        total = sum(timing.seconds.values())
        outcome = "failed after" if timing.has_failed else "took"
        lines.append(as_line(f"{timing.name} {outcome} {total:.2f} s"))
        lines += [*columns(_phase_rows(timing, total)), ""]
        if timing.pass_runs:
            lines += [*columns(_pass_rows(timing)), ""]
        lines += [*columns(_hook_rows(timing)), ""]
    return "\n".join(lines) or as_line("timed no export")
