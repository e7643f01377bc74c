"""MatMul, Gemm and Einsum, each read as one `matmul` of (*batch, m, k) with (*batch, k, n)."""

from typing import Any

from fuseline_kernels.extents import Extent, Shape, product
from fuseline_planner.graph.rules.site import Rule, Site, need
from fuseline_planner.graph.symbols import Unreadable
from fuseline_planner.graph.values import Value, made_by


def _matmul(site: Site, a: Value, b: Value, *addend: Value, **attributes: Any) -> Value:
    last = made_by(a, "to_grid") if b.root.quantised and "rounding" not in attributes else None
    if last and (rows := last.inputs[0].reshaped(a.shape)):  # the kernel rounds as it reads
        a, attributes["rounding"] = rows, last.attributes["grid"]
    batch = site.symbols.broadcast(a.shape[:-2], b.shape[:-2])
    if a.shape[-1] != b.shape[-2]:
        site.symbols.assume(a.shape[-1], "==", b.shape[-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    operands = [value.broadcast((*batch, *value.shape[-2:])) for value in (a, b)]
    operands += [value.broadcast(site.symbols.broadcast(value.shape, shape)) for value in addend]
    return site.operation("matmul", operands, a.dtype, shape, **attributes)


def matmul(site: Site) -> Value:
    return product_of(site, site[0], site[1])


def product_of(site: Site, a: Value, b: Value, *addend: Value, **attributes: Any) -> Value:
    """As MatMul takes its operands, of which either may be a vector."""
    if not (a.shape and b.shape):
        raise Unreadable
    left = a if len(a.shape) > 1 else need(a.reshaped((1, *a.shape)))
    right = b if len(b.shape) > 1 else need(b.reshaped((*b.shape, 1)))
    result = _matmul(site, left, right, *addend, **attributes)
    shape = (*result.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:])
    return need(result.reshaped(shape))


def gemm(site: Site) -> Value:
    if len(site[0].shape) != 2 or len(site[1].shape) != 2:
        raise Unreadable
    a = site[0].swapped() if site.attribute("transA") else site[0]
    b = site[1].swapped() if site.attribute("transB") else site[1]
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    return _matmul(site, a, b, *site.operands[2:] if beta else (), alpha=alpha, beta=beta)


def _labels(term: str, rank: int) -> str:
    """Spells an ellipsis out in digits, counted from its right end as broadcasting does."""
    hidden = rank - len(term.replace("...", ""))
    labels = term.replace("...", "9876543210"[10 - hidden :])
    if len(set(labels)) != rank or len(labels) != rank:
        raise Unreadable
    return labels


def _arranged(value: Value, labels: str, groups: list[str]) -> Value:
    """With one axis for each group of labels; a label that the value lacks has extent 1."""
    order = [labels.index(label) for label in "".join(groups) if label in labels]
    extents = dict(zip(labels, value.shape, strict=True))
    shape = tuple(product(extents.get(label, 1) for label in group) for group in groups)
    return need(value.transposed(order).reshaped(shape))


def einsum(site: Site) -> Value:
    given, arrow, wanted = site.attribute("equation").replace(" ", "").partition("->")
    if len(site.operands) != 2 or given.count(",") != 1:
        raise Unreadable
    a, b = site.operands
    left, right = (_labels(t, len(x.shape)) for t, x in zip(given.split(","), (a, b), strict=True))
    both = left + right
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in both if x.isalpha() and both.count(x) == 1))
    hidden = sorted({label for label in both if label.isdigit()}, reverse=True)
    wanted = wanted.replace("...", "".join(hidden))
    own = [label for label in wanted if both.count(label) == 1]
    if own and own[-1] in left and not set(own) <= set(left):
        a, b, left, right = b, a, right, left

    summed = "".join(label for label in left if label not in wanted)
    if set(summed) != set(right) - set(wanted) or not set(wanted) <= set(both):
        raise Unreadable
    rows = "".join(label for label in own if label in left)[-1:]
    columns = "".join(label for label in own if label in right)
    batch = [label for label in wanted if label not in rows + columns]
    result = _matmul(
        site,
        _arranged(a, left, [*batch, rows, summed]),
        _arranged(b, right, [*batch, summed, columns]),
    )
    extents: dict[str, Extent] = dict(zip(both, (*a.shape, *b.shape), strict=True))
    extents |= dict(zip(batch, result.shape, strict=False))
    computed = "".join([*batch, rows, columns])
    shape: Shape = tuple(extents[label] for label in computed)
    return need(result.reshaped(shape)).transposed([computed.index(label) for label in wanted])


RULES: dict[str, Rule] = {"Einsum": einsum, "Gemm": gemm, "MatMul": matmul}
