"""Nodes that no rule reads. ORT runs them; all that we learn is their types and shapes."""

import ast
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from fuseline_kernels.extents import Extent
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules import classical, contributed, pointwise
from fuseline_planner.graph.rules.site import SMALL, Site, is_small, known
from fuseline_planner.graph.values import UNKNOWN, Value
from fuseline_planner.loading.normalise import subgraphs

# For these, shape inference takes extents to be equal, or bounds to be in range, without proof.
OPTIMISTIC = {*pointwise.RULES, "Einsum", "Expand", "MatMul", "MatMulInteger", "Slice", "Split"}
# Exporters spell shape arithmetic with these too. Their results stay small.
EVALUATED = {"CumSum", "GatherElements", "OneHot", "Pad", "ScatterElements", "ScatterND", "Sum"}
_SIGNS = {ast.Add: 1, ast.Sub: -1}


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values of its own graph that its subgraphs read."""
    found = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        inner = {*body.inputs, *body.initializers.values()}
        inner.update(value for step in body for value in step.outputs)
        wanted = [*(value for step in body for value in reads(step)), *body.outputs]
        found += [value for value in wanted if value not in inner]
    return list(dict.fromkeys(found))


def _stand_in(site: Site, names: dict[Extent, str]) -> tuple[ShapeInferenceContext, ir.Node]:
    """A copy of the node for shape inference, to which each symbolic extent is one plain name."""
    assert site.node.graph is not None
    context = ShapeInferenceContext(site.node.graph.opset_imports)

    def dimension(extent: Extent) -> int | ir.SymbolicDim:
        if isinstance(extent, int):
            return extent
        return ir.SymbolicDim(names.setdefault(extent, f"e{len(names)}"))

    def described(position: int, value: Value) -> ir.Value:
        copy = ir.Value(name=f"x{position}")
        if value.dtype != UNKNOWN:
            copy.dtype = ir.DataType.from_numpy(value.dtype)
        if value.ranked:
            copy.shape = ir.Shape([dimension(extent) for extent in value.shape])
        if is_small(value) and value.is_constant:
            copy.const_value = ir.tensor(np.array(value.array()))
        elif is_small(value) and len(value.shape) <= 1 and value.dtype.kind == "i":
            context.set_symbolic_value(copy, [dimension(e) for e in site.extents(position)])
        return copy

    inputs = [x and described(position, x) for position, x in enumerate(site.inputs)]
    node = site.node
    attributes = list(node.attributes.values())
    return context, ir.Node(
        node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs)
    )


def _infer(site: Site, names: dict[Extent, str]) -> ir.Node:
    context, copy = _stand_in(site, names)
    registry.collect()
    infer = registry.get(copy.domain, copy.op_type, context.get_opset_version(copy.domain))
    # The types that a body declares for its results come from the upload, and are not trusted.
    if infer and not list(subgraphs(site.node)):
        with suppress(Exception):  # what is wrong with a node is for ORT to say
            infer(context, copy)
    return copy


def _polynomial(tree: ast.expr, extents: dict[str, Extent]) -> Extent | None:
    """Inference is followed through sums and products, but not where it rounds: ORT may differ."""
    match tree:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return extents.get(name)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as sign, right):
            a, b = _polynomial(left, extents), _polynomial(right, extents)
            if a is not None and b is not None:
                return a * b if isinstance(sign, ast.Mult) else a + b * _SIGNS[type(sign)]
    return None


def inferred(site: Site) -> list[Value]:
    """The node's results. An extent that can't be told for sure is a new symbol."""
    names: dict[Extent, str] = {}
    copy = _infer(site, names)
    trusted = not names or site.node.op_type not in OPTIMISTIC
    # Whether Squeeze drops an axis that varies is for each request to decide.
    rank_varies = bool(names) and site.node.op_type == "Squeeze"
    extents = {name: extent for extent, name in names.items()}
    results = []
    for output, guess in zip(site.node.outputs, copy.outputs, strict=True):
        numeric = isinstance(guess.type, ir.TensorType) and guess.dtype != ir.DataType.STRING
        dtype = guess.dtype.numpy() if numeric and guess.dtype else UNKNOWN
        if dtype == UNKNOWN or guess.shape is None or rank_varies or not output.name:
            results.append(Value(None, dtype, Layout(()), ranked=False))
            continue
        shape = []
        for axis, guessed in enumerate(guess.shape):
            extent = _polynomial(ast.parse(str(guessed), mode="eval").body, extents)
            sure = extent is not None and (trusted or _beyond_doubt(site, axis, extent))
            shape.append(
                extent if extent is not None and sure else site.symbols.fresh(output, axis)
            )
        results.append(Value(None, dtype, Layout.dense(tuple(shape))))
    return results


def _beyond_doubt(site: Site, axis: int, extent: Extent) -> bool:
    """Whether an optimistic guess at an extent holds whatever the sizes are."""
    if site.node.op_type in ("Slice", "Split"):
        cut = site.optional(3)
        if site.node.op_type == "Slice" and not (cut and cut.is_constant):
            return False
        axes = cut.array().tolist() if cut else [site.attribute("axis", 0)]
        return not {axis, axis - len(site[0].shape)} & set(axes)
    if isinstance(extent, int) and extent != 1:
        return True
    if site.node.op_type in ("Einsum", "Expand"):
        return False
    rank = max(len(value.shape) for value in site.operands)
    if site.node.op_type.startswith("MatMul") and axis >= rank - 2:
        return True
    met = {x.shape[axis - rank] for x in site.operands if len(x.shape) >= rank - axis}
    return met <= {1, extent}


def _evaluated(site: Site, result: Value) -> Value | None:
    operands = site.operands
    if site.node.op_type not in EVALUATED or site.node.domain or result.dtype.kind != "i":
        return None
    if not (result.ranked and isinstance(result.size, int) and result.size <= SMALL):
        return None
    if not all(is_small(value) and value.is_constant for value in operands):
        return None
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    _, copy = _stand_in(site, {})
    copy.outputs[0].name = "y"
    feeds: Any = {x.name: x.const_value.numpy() for x in copy.inputs if x and x.const_value}
    with suppress(Exception):
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(copy), opsets={"": site.opset})
        outputs: Any = evaluator.run(None, feeds)
        return known(outputs[0], result.dtype)
    return None


def _chosen_constants(site: Site) -> list[Value] | None:
    """The results of an If that only picks among constants, as LongRoPE does among its tables."""
    if site.node.op_type != "If":
        return None
    results = []
    branches = (map(ir.convenience.get_const_tensor, b.outputs) for b in subgraphs(site.node))
    for output, a, b in zip(site.node.outputs, *branches, strict=False):
        if (
            a is None
            or b is None
            or len(a.shape) != len(b.shape)
            or not a.dtype.is_floating_point()
        ):
            return None
        extents = enumerate(zip(a.shape.numpy(), b.shape.numpy(), strict=True))
        shape = (m if m == n else site.symbols.fresh(output, axis) for axis, (m, n) in extents)
        results.append(Value(None, a.dtype.numpy(), Layout.dense(tuple(shape))))
    return results


def rule(site: Site, operands: list[Value]) -> list[Value]:
    results = classical.results(site) or contributed.results(site) or _chosen_constants(site)
    results = results or inferred(site)
    if len(results) == 1 and (constant := _evaluated(site, results[0])):
        return [constant]
    site.produce("opaque", operands, results)
    for result in results:  # a random operator varies though it has no operands
        result.from_data |= not operands
    return results
