"""Rotary embedding, spelled with a rotated copy of the head or with its two halves.

A `rotary` operation reads x as (rows, head) and each table as (rows, 2, pairs).
"""

from collections.abc import Iterator
from itertools import permutations, product

from fuseline_kernels.extents import Extent, exact_div
from fuseline_planner.graph.layout import Layout, merged
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.spellings.raising import Spelling
from fuseline_planner.graph.values import Operation, Value, made_by, scaled


def _joins_two(operation: Operation | None) -> bool:
    if operation is None or operation.kind != "concat" or len(operation.inputs) != 2:
        return False
    return bool(operation.attributes["axis"] == len(operation.result.shape) - 1)


def _geometry(join: Operation) -> tuple[Extent, int, bool] | None:
    """Rows, pairs, and whether they are interleaved, for a Concat of the pairs' two members."""
    a, b = join.inputs
    interleaved = a.shape[-1] == 1 and len(a.shape) > 1
    pairs = a.shape[-2] if interleaved else a.shape[-1]
    rows = exact_div(a.size, pairs)
    if a.shape != b.shape or not isinstance(pairs, int) or rows is None:
        return None
    return rows, pairs, interleaved


def _stacked(a: Value, b: Value, rows: Extent, pairs: int) -> Value | None:
    """Two views of one root that differ by their offset, as one over (rows, 2, pairs)."""
    layout = a.layout.reshaped((rows, pairs))
    if layout is None or a.root is not b.root or a.layout.flat != b.layout.flat:
        return None
    member = merged([(2, b.layout.offset - layout.offset)])
    return a.restrided(Layout((layout.axes[0], member, layout.axes[1]), layout.offset))


def _head(a: Value, b: Value, rows: Extent, pairs: int, interleaved: bool) -> Value | None:
    members = _stacked(a, b, rows, pairs)
    return members and (members.swapped() if interleaved else members).reshaped((rows, 2 * pairs))


def _table(table: Value, rows: Extent, pairs: int, interleaved: bool) -> Value | None:
    if not interleaved:
        return table.reshaped((rows, 2, pairs))
    shaped = table.reshaped((rows, pairs, 2))
    return shaped and shaped.swapped()


def _negated(operation: Operation) -> Value | None:
    found = (operation.inputs[0], -1) if operation.kind == "neg" else scaled(operation)
    return found[0] if found and found[1] == -1 else None


def _with_rotated_copy(total: Operation) -> Iterator[Spelling]:
    """x * cos + join(-b, a) * sin"""
    for straight, crossed in permutations(made_by(term, "mul") for term in total.inputs):
        if not straight or not crossed:
            return
        for (x, cos), (rotated, sin) in product(straight.orders(), crossed.orders()):
            join = rotated.whole
            if not join or not _joins_two(join) or not (geometry := _geometry(join)):
                continue
            negation = join.inputs[0].whole
            second = negation and _negated(negation)
            head = second and _head(join.inputs[1], second, *geometry)
            cosines, sines = _table(cos, *geometry), _table(sin, *geometry)
            if negation and head and cosines and sines and head.same_elements(x):
                parts = [total, straight, crossed, join, negation]
                yield _spelling(head, cosines, sines, parts, geometry)


def _with_halves(join: Operation) -> Iterator[Spelling]:
    """join(a * cos - b * sin, b * cos + a * sin)"""
    first, second = made_by(join.inputs[0], "sub"), made_by(join.inputs[1], "add")
    if not first or not second or not (geometry := _geometry(join)):
        return
    terms = [t for t in (made_by(x, "mul") for x in (*first.inputs, *second.inputs)) if t]
    if len(terms) != 4:
        return
    rows, pairs, _ = geometry
    for ordered in (terms, [*terms[:2], terms[3], terms[2]]):
        for (a, cos0), (b, sin0), (b1, cos1), (a1, sin1) in product(*(t.orders() for t in ordered)):
            if not (a.same_elements(a1) and b.same_elements(b1)):
                continue
            head = _head(a, b, *geometry)
            cosines, sines = _stacked(cos0, cos1, rows, pairs), _stacked(sin0, sin1, rows, pairs)
            if head and cosines and sines:
                yield _spelling(head, cosines, sines, [join, first, second, *terms], geometry)


def _spelling(
    x: Value, cos: Value, sin: Value, parts: list[Operation], geometry: tuple[Extent, int, bool]
) -> Spelling:
    return Spelling("rotary", (x, cos, sin), parts, {"interleaved": geometry[2]})


def read(graph: SemanticGraph, last: Operation) -> Spelling | None:
    found = _with_halves(last) if _joins_two(last) else iter(())
    found = _with_rotated_copy(last) if last.kind == "add" else found
    return next((one for one in found if one.inputs[0].layout.axes[1][-1].stride == 1), None)


def widen(graph: SemanticGraph, join: Operation) -> Spelling | None:
    """Partial rotation: join(rotary(x[..., :n]), x[..., n:])."""
    rotary = made_by(join.inputs[0], "rotary") if _joins_two(join) else None
    if rotary is None:
        return None
    (x, cos, sin), rest = rotary.inputs, join.inputs[1]
    turned, passed = x.shape[-1], rest.shape[-1]
    if join.inputs[0].shape[-1] != turned or x.layout.axes[1] != merged([(turned, 1)]):
        return None
    tail = Layout((x.layout.axes[0], merged([(passed, 1)])), x.layout.offset + turned)
    if not isinstance(passed, int) or not rest.same_elements(x.restrided(tail)):
        return None
    head = Layout((x.layout.axes[0], merged([(turned + passed, 1)])), x.layout.offset)
    return Spelling("rotary", (x.restrided(head), cos, sin), [rotary, join], {**rotary.attributes})
