"""Plans, comparisons and lists of models, for a person to read."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from fuseline_planner.contract.comparison import BenchmarkCase, Comparison, SideTiming
from fuseline_planner.contract.generation import GenerationPlan
from fuseline_planner.contract.plan import Placement, Plan, Shapes, Speedup, State, Verification
from fuseline_planner.contract.text import TextPlan
from fuseline_service.api.schemas import ModelView
from fuseline_service.cli.terminal import print_lines, print_table

_STATES: tuple[State, ...] = ("applied", "inherited", "fallback")
_LEFT_TO_ORT = {
    "inherited": "inherited partitions, which ONNX Runtime already runs as single kernels",
    "fallback": "partitions that fell back",
    "analyzed": "operators that Fuseline does not fuse, which ONNX Runtime runs",
}
_EXACT_STOCK = (
    "Stock ONNX Runtime was timed on a copy of the model that sums integers exactly: as uploaded,"
    " its sums can saturate on x86 without VNNI"
)
_WORTH_TELLING = 0.01  # of the arithmetic
_SHAPES_SHOWN = 3  # a decoder has two inputs for each layer's cache
_NODES_SHOWN = 5


def print_plan(plan: Plan) -> None:
    """The work share, a table by engine, then each distinct reason once."""
    counts = plan.counts
    print_lines(
        *_work_share(plan),
        f"Plan for {plan.target}: {_count(counts.source_operations, 'operation')} in"
        f" {_count(counts.partitions, 'partition')},"
        f" {counts.portable} of them left to ONNX Runtime",
        "",
    )
    found = Counter((part.engine, part.state) for part in plan.partitions)
    engines = sorted({engine for engine, state in found if state in _STATES})
    rows = [(engine, *(found[engine, state] for state in _STATES)) for engine in engines]
    total = ("total", *(getattr(counts, state) for state in _STATES))
    print_table([("engine", *_STATES), *rows, total])
    verdict, speeds = _verdict(plan.verification), map(_speed, plan.speedup)
    print_lines("", *_reasons(plan), *_precisions(plan), verdict, *_batching(plan), *speeds)
    if any(timed.stock_form == "exact" for timed in plan.speedup):
        print_lines(_EXACT_STOCK)
    if plan.placement:
        print_lines(*_placement(plan.placement))
    if plan.text:
        print_lines(_text(plan.text))
    if plan.suggestion:
        print_lines(f"Suggestion: {plan.suggestion}")


def _text(text: TextPlan) -> str:
    if not text.tasks:
        return f"It does not accept text: {text.reason}"
    if generation := text.generation:
        return _generation(generation, text.max_length)
    if text.labels:
        result = f"the labels are {_first([*map(repr, text.labels)], _NODES_SHOWN, ', ')}"
    else:
        pooling = f"{' and '.join(text.pooling) or 'its own'} pooling"
        result = f"{pooling} gives vectors of {text.dimensions} numbers"
    return f"It can {' and '.join(text.tasks)} texts of up to {text.max_length} tokens; {result}"


def _generation(plan: GenerationPlan, context: int | None) -> str:
    parts = [
        f"It can {'chat' if plan.chat else 'complete texts'} in a context of {context} tokens, and"
        f" each token takes {plan.cache_bytes_per_token:,} bytes of cache"
    ]
    if not plan.chat:
        parts.append("it has no chat template")
    if plan.relative_error is not None:
        parts.append(f"its logits differ from the source's by {plan.relative_error:.1e}")
    if plan.reason:
        parts.append(f"sequences are not batched, because {plan.reason}")
    return "; ".join(parts)


def _precisions(plan: Plan) -> list[str]:
    """How many layers have each type, where that is a choice of ours or the types differ."""
    nodes: dict[str, list[str]] = defaultdict(list)
    for part in plan.partitions:
        if part.precision:
            named = zip(part.nodes, part.operators, strict=False)
            product = next((n for n, op in named if "MatMul" in op or "Gemm" in op), part.nodes[0])
            nodes[part.precision].append(product)
    if len(nodes) < (1 if plan.options.precision == "int8" else 2):
        return []
    kinds = sorted(nodes, key=lambda kind: len(nodes[kind]), reverse=True)
    return [
        f"Layers with weights: {', '.join(f'{len(nodes[kind])} in {kind}' for kind in kinds)}",
        *(f"  In {kind}: {_first(nodes[kind], _NODES_SHOWN, ', ')}" for kind in kinds[1:]),
    ]


def _placement(placement: Placement) -> list[str]:
    nodes, copies = placement.host_nodes, placement.copies
    where = "every node runs on the card"
    if nodes:
        where = f"{_count(len(nodes), 'node')} on the host ({_first(nodes, _NODES_SHOWN, ', ')})"
    cost = f"{copies or 'no'} {'copy' if copies == 1 else 'copies'}"
    graphs = "on" if placement.cuda_graphs else f"off: {placement.reason}"
    return [
        f"Placement: {where}, with {cost} between host and card within a run",
        f"CUDA graphs are {graphs}",
    ]


def _batching(plan: Plan) -> list[str]:
    lines = [f"Batching is {'on' if plan.batching.enabled else 'off'}: {plan.batching.reason}"]
    if plan.batching.enabled and plan.padding and plan.padding.reason:
        lines.append(f"Texts of different lengths can't share a batch: {plan.padding.reason}")
    return lines


def print_comparison(comparison: Comparison) -> None:
    counts = comparison.counts
    threads = _count(comparison.threads, "thread")
    print_lines(
        f"On {comparison.hardware} with {threads}: {counts.applied} of {counts.recognized}"
        f" recognised partitions run on Fuseline's kernels, and {counts.fallback} fell back"
    )
    if comparison.stock_form == "exact":
        print_lines(_EXACT_STOCK)
    for case in comparison.cases:
        print_lines("", _shapes(case.shapes), f"  {_agreement(case, comparison.tolerance)}")
        if timing := case.timing:
            stock = _side("stock ONNX Runtime", timing.stock, case.stock_error)
            ours = _side("Fuseline", timing.planned, case.relative_error)
            print_table([("", "best ms", "median ms", "noise", "error"), stock, ours])
            verdict = {
                "faster": "Fuseline is faster",
                "slower": "Fuseline is slower",
                "unclear": "The difference is within the noise",
            }[timing.verdict]
            print(
                f"  {verdict}: {timing.speedup:.2f} times stock's speed, in {timing.rounds} rounds"
            )


def _side(name: str, timed: SideTiming, error: float | None) -> tuple[str, ...]:
    times = _figure(timed.best_ms), _figure(timed.median_ms)
    return f"  {name}", *times, f"{timed.noise:.0%}", "-" if error is None else f"{error:.1e}"


def print_models(views: Sequence[ModelView]) -> None:
    if not views:
        print("There are no models; `fuseline upload MODEL.onnx` adds one.")
        return
    rows = []
    for view in views:
        counts = (view.counts.applied, view.counts.fallback) if view.counts else ("-", "-")
        versions = ",".join(map(str, view.versions))
        rows.append((view.name, view.version, view.state, view.device, *counts, versions))
    header = ("name", "version", "state", "device", "applied", "fallback", "versions")
    print_table([header, *rows], left=(0, 2, 3, 6))
    if notes := [f"{v.name}: {v.error or v.stage}" for v in views if v.error or v.stage]:
        print_lines("", *notes)


def _work_share(plan: Plan) -> list[str]:
    """The work share, and where the rest of the work is, which explains a low share."""
    if plan.work_share is None:
        return []
    flops = Counter[State]()
    for part in plan.partitions:
        flops[part.state] += part.flops or 0
    rest = [
        f"  {_percent(amount / flops.total())} is in {_LEFT_TO_ORT[state]}"
        for state, amount in flops.most_common()
        if state != "applied" and amount > _WORTH_TELLING * flops.total()
    ]
    ours = _percent(plan.work_share)
    return [f"Work share: {ours} of the model's arithmetic runs on Fuseline's kernels", *rest]


def _reasons(plan: Plan) -> list[str]:
    """Fallbacks and near misses, grouped by their advice, which follows each group."""
    nodes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for part in plan.partitions:
        if why := part.fallback:
            kind = "UNEXPECTED fallback" if why.unexpected else "Fallback"
            reason = f"{kind} of {part.engine} ({why.code}): {why.message}"
            nodes[why.advice, reason].append(part.nodes[0])
    for miss in plan.near_misses:
        nodes[miss.advice, f"Near miss of {miss.engine}: {miss.message}"].append(miss.node)
    by_advice: dict[str, list[str]] = defaultdict(list)
    for (advice, reason), (first, *others) in nodes.items():
        more = f" and {len(others)} more" if others else ""
        by_advice[advice].append(f"{reason} [at {first}{more}]")
    return [
        line
        for advice, reasons in by_advice.items()
        for line in (*reasons, f"  What to do: {advice}")
    ]


def _verdict(check: Verification) -> str:
    text = {
        "model": "Verified: the whole model",
        "partitions": "Verified: each partition, but not the whole model",
        "none": "Not verified",
    }[check.scope]
    return _with_error(text, check.relative_error, check.tolerance, check.note)


def _speed(timed: Speedup) -> str:
    """A ratio is given only where it is beyond the noise."""
    planned, stock = timed.planned_ms, timed.stock_ms
    verdict = {
        "faster": f"{stock / planned:.2f} times as fast as",
        "slower": f"{planned / stock:.2f} times as slow as",
        "same": "within the noise of",
        None: "beside",
    }[timed.verdict]
    noise = "not measured" if timed.noise is None else f"{timed.noise:.0%}"
    return (
        f"Speed at {_shapes(timed.shapes)}: {_figure(planned)} ms, {verdict} stock ONNX Runtime"
        f" ({_figure(stock)} ms; noise {noise})"
    )


def _agreement(case: BenchmarkCase, tolerance: float) -> str:
    text = {
        "agree": "The answers agree",
        "unsure": "The answers can't be judged",
        "differ": "The answers DIFFER" + ("" if case.timing else ", so nothing was timed"),
    }[case.answers]
    return _with_error(text, case.relative_error, tolerance, case.note)


def _with_error(text: str, error: float | None, tolerance: float, note: str | None) -> str:
    if error is not None:
        text += f"; relative error {error:.1e}, tolerance {tolerance:.0e}"
    return f"{text} ({note})" if note else text


def _shapes(shapes: Shapes) -> str:
    each = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    return _first(each, _SHAPES_SHOWN, " ") or "no inputs"


def _first(items: Sequence[str], most: int, separator: str) -> str:
    return separator.join([*items[:most], *["..."] * (len(items) > most)])


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all of it."""
    return f"{round(share * 10_000) // 10 / 10:g}%"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _figure(milliseconds: float) -> str:
    """Three digits, and no exponent."""
    return f"{milliseconds:.0f}" if milliseconds >= 99.5 else f"{milliseconds:#.3g}"
