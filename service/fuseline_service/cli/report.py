"""A plan for the terminal: a table by engine, then each distinct reason once."""

from collections import Counter, defaultdict

from rich import box
from rich.console import Console
from rich.table import Table

from fuseline_planner.plan import Plan, State, Verification
from fuseline_service.cli.terminal import printable

_STATES: tuple[State, ...] = ("applied", "inherited", "fallback")


def print_plan(plan: Plan) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    counts = plan.counts
    console.print(
        f"Plan for {plan.target}: {counts.source_operations} operations in {counts.partitions}"
        f" partitions, {counts.portable} of them left to ONNX Runtime\n"
    )
    console.print(_table(plan))
    console.print()
    for line in (*_reasons(plan), _verdict(plan.verification), *_speeds(plan)):
        console.print(printable(line))


def _table(plan: Plan) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_footer=True)
    table.add_column("engine", "total")
    for state in _STATES:
        table.add_column(state, str(getattr(plan.counts, state)), justify="right")
    found = Counter((part.engine, part.state) for part in plan.partitions)
    for engine in sorted({engine for engine, state in found if state in _STATES}):
        table.add_row(engine, *(str(found[engine, state]) for state in _STATES))
    return table


def _reasons(plan: Plan) -> list[str]:
    nodes: dict[str, list[str]] = defaultdict(list)
    for part in plan.partitions:
        if why := part.fallback:
            kind = "UNEXPECTED fallback" if why.unexpected else "Fallback"
            nodes[f"{kind} of {part.engine} ({why.code}): {why.message}"].append(part.nodes[0])
    for miss in plan.near_misses:
        nodes[f"Near miss of {miss.engine}: {miss.message}"].append(miss.node)
    return [
        f"{reason} [at {first}{f' and {len(others)} more' if others else ''}]"
        for reason, (first, *others) in nodes.items()
    ]


def _verdict(check: Verification) -> str:
    text = {
        "model": "Verified: the whole model",
        "partitions": "Verified: each partition, but not the whole model",
        "none": "Verified: nothing",
    }[check.scope]
    if check.relative_error is not None:
        text += f"; relative error {check.relative_error:.1e}, tolerance {check.tolerance:.0e}"
    return f"{text} ({check.note})" if check.note else text


def _speeds(plan: Plan) -> list[str]:
    lines = []
    for timed in plan.speedup:
        shapes = [f"{name}={'x'.join(map(str, shape))}" for name, shape in timed.shapes.items()]
        lines.append(
            f"Speed at {' '.join(shapes[:3])}{' ...' if len(shapes) > 3 else ''}:"
            f" {timed.planned_ms:.3g} ms, {timed.stock_ms / timed.planned_ms:.2f} times as fast as"
            " stock ONNX Runtime"
        )
    return lines
