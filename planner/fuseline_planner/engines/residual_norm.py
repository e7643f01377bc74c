"""LayerNorm or RMSNorm, with the residual sum before it and the scale and bias after it."""

from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np

from fuseline_kernels.extents import Extent, exact_div, product
from fuseline_kernels.problems.elementwise import Elementwise
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Tensor
from fuseline_planner.engines.pieces.affine import KINDS, Affine
from fuseline_planner.engines.pieces.chains import chain_to, is_computable
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.values import FLOATS, Operation, Value, along
from fuseline_planner.partition.claims import Claims, Declined, Engine, Match, fixed, require
from fuseline_planner.partition.formulas import Formula
from fuseline_planner.partition.operands import Operands


def _period(claims: Claims, residual: Value, width: int) -> tuple[Value, Extent] | None:
    """The tensor of whole rows that `residual` is, or repeats, and how many rows it has."""
    for tensor, layout in claims.placements(residual):
        rows = exact_div(tensor.size, width)
        repeated = layout.flat[1:] if layout.flat and layout.flat[0].stride == 0 else layout.flat
        if rows is not None and Layout((repeated,), layout.offset).is_dense(tensor.size):
            return tensor, rows
    return None


def _is_projected(value: Value) -> bool:
    producer = value.root.producer
    if producer and producer.kind == "add":
        varying = [operand for operand in producer.inputs if not operand.root.load]
        return len(varying) == 1 and _is_projected(varying[0])
    return producer is not None and producer.kind == "matmul"


def _residual(
    claims: Claims, addition: Operation, rows: Extent, width: int
) -> tuple[Value, Value, Extent] | None:
    """The branch, the stream that it is added to, and that stream's rows."""
    if any(along(operand, rows, width) for operand in addition.inputs) and rows != 1:
        return None  # a bias, which belongs to the product before it
    # At a reduced precision the branch may be narrow, while the stream stays in fp32.
    for branch, stream in sorted(addition.orders(), key=lambda pair: not _is_projected(pair[0])):
        full, period = _period(claims, branch, width), _period(claims, stream, width)
        if full and period and full[1] == rows and not (stream.is_constant and rows == 1):
            return full[0], *period
    return None


def _assembled(
    claims: Claims, norm: Operation, x: Value, width: int
) -> tuple[list[Operation], Elementwise, Operands] | None:
    """The lookups and sums that give the rows, if a CUDA kernel can compute them as it goes."""
    last = x.whole
    if claims.target == "cpu" or not (
        last and claims.is_free(last) and is_computable(claims, last)
    ):
        return None
    chain = chain_to(claims, last)
    if not any(step.kind in ("gather", "concat") for step in chain) or last.result in claims.read:
        return None
    operands = Operands(claims, norm)
    with suppress(Declined):
        source = Formula(norm, last.result, chain).problem(operands)
        if source.shape[-1:] == (width,):
            rows = Tensor(np.dtype(np.float32), source.shape)
            return chain, replace(source, outputs=(rows,)), operands
    return None


def _read_by(claims: Claims, result: Value) -> Literal["products", "others", "both"]:
    kinds = {reader and reader.kind for reader, _ in claims.graph.uses(result)}
    if claims.target == "cpu" or kinds == {"matmul"}:
        return "products"
    return "both" if "matmul" in kinds else "others"


def _narrows(cast: Operation) -> bool:
    return (
        cast.result.dtype in FLOATS and cast.result.dtype.itemsize < cast.inputs[0].dtype.itemsize
    )


def match(claims: Claims, norm: Operation) -> Match | None:
    x, *given = norm.inputs
    width = fixed(norm.attributes["width"], norm, "the width of a row")
    rows = require(
        exact_div(product(x.shape), width), norm, "its input does not divide evenly into rows"
    )
    vectors = [
        require(along(value, rows, width), norm, "its scale or bias is not one constant row")
        for value in given
    ]
    operations, affine = [norm], Affine(width, tuple(zip(("mul", "add"), vectors, strict=False)))
    while step := claims.following(operations[-1].result, *KINDS, "cast"):
        if step[0].kind != "cast":
            longer = affine.then(*step, rows, 1)
            if longer is None:
                break
            affine = longer
        elif not _narrows(step[0]):
            break  # a wider result would have to show the rounding before it
        operations.append(step[0])
    result = operations[-1].result

    cast = claims.feeding(x, "cast")
    if cast and cast.inputs[0].dtype in FLOATS and cast.inputs[0].dtype.itemsize < x.dtype.itemsize:
        operations.append(cast)
        x = cast.inputs[0]
    addition = claims.made_by(x, "add")
    source = residual = None
    if assembled := _assembled(claims, norm, x, width):
        summed, source, operands = assembled
    else:
        residual = addition and _residual(claims, addition, rows, width)
        summed, operands = [addition] if addition and residual else [], Operands(claims, norm)
        for tensor in residual[:2] if residual else [x]:
            operands.read_dense(tensor)
    operands.write_dense(result)
    operations += summed
    if summed and summed[-1].result in claims.graph.escaping(operations):
        operands.write_dense(summed[-1].result)
    problem = Norm(
        inputs=operands.inputs,
        outputs=operands.outputs,
        rows=rows,
        width=width,
        centred=norm.attributes["centred"],
        epsilon=norm.attributes["epsilon"],
        has_bias=affine.shifts,
        residual_rows=residual[2] if residual else None,
        saves_sum=len(operands.outputs) == 2,
        read_by=_read_by(claims, result),
        source=source,
    )

    def weights() -> Weights:
        return dict(zip(problem.weight_shapes(), affine.applied_to(), strict=False))

    return Match(operations, [result], [operands.call(problem, weights)])


ENGINE = Engine(frozenset({"norm"}), match)
