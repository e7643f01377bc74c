"""Estimates the arithmetic of each source node, for one typical request.

A product costs two operations for each multiply-add, and any other node one for each element. Where
capture could not tell a shape, it is guessed from the node's operands, so that what only ONNX
Runtime understands still counts in full.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import log2, prod
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from fuseline_kernels.extents import Extent, evaluate
from fuseline_kernels.tensors import Sizes
from fuseline_planner.graph.rules.opaque import reads
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.loading.normalise import subgraphs
from fuseline_planner.rewriting.quantised.patterns import VIEWS

Dimensions: TypeAlias = tuple[int, ...]
OperandShapes: TypeAlias = Mapping[int, Dimensions]  # by position; an absent one is left out

_UNRANKED_INPUT = (2, 128)
_USUAL_TRIPS, _MOST_TRIPS = 32, 1 << 16  # exporters give a loop that ends by itself a huge count


class _Estimate(NamedTuple):
    flops: float  # if 0, they follow from the size of the result
    result: Dimensions  # a guess, for where capture has no shape
    per_element: int = 1


def node_flops(graph: SemanticGraph, sizes: Sizes) -> dict[ir.Node, int]:
    """Views cost nothing, and neither does what is computed from weights and sizes alone."""
    return _Estimator(graph, sizes).of_nodes(graph.model.graph)


class _Estimator:
    def __init__(self, graph: SemanticGraph, sizes: Sizes) -> None:
        self._graph, self._sizes = graph, dict(sizes)
        self._shapes: dict[ir.Value, Dimensions] = {}
        self._extents: dict[Extent, int] = {}
        self._fixed: set[ir.Value] = set()  # no request's elements change them
        self._unknown_axes: dict[ir.Value, dict[int, str]] = {}
        for name, (value, axis) in graph.symbols.items():
            self._unknown_axes.setdefault(value, {})[axis] = name

    def of_nodes(self, nodes: Iterable[ir.Node]) -> dict[ir.Node, int]:
        return {node: self._of_node(node) for node in nodes}

    def _of_node(self, node: ir.Node) -> int:
        operands = {i: self._shape(x) for i, x in enumerate(node.inputs) if x is not None}
        varying = [self._shape(x) for x in reads(node) if not self._is_fixed(x)]
        largest = max(varying or operands.values(), key=prod, default=())
        if bodies := list(subgraphs(node)):
            estimate = self._control_flow(node, bodies, largest)
        else:
            estimate = _of_operator(node, operands) or _Estimate(0, largest)
        for output in node.outputs:
            self._record(output, estimate.result)
        if not (varying or bodies) or (node.op_type in ("Shape", "Size") and not node.domain):
            self._fixed.update(node.outputs)
            return 0
        if estimate.flops:
            return int(estimate.flops)
        result = self._graph.values.get(node.outputs[0])
        if node.op_type in VIEWS or (result and result.base):
            return 0
        reduces = "Reduce" in node.op_type or "Pool" in node.op_type
        return estimate.per_element * prod(largest if reduces else self._shapes[node.outputs[0]])

    def _control_flow(
        self, node: ir.Node, bodies: Sequence[ir.Graph], largest: Dimensions
    ) -> _Estimate:
        """The costlier branch, or the body times its trips. A Scan's body gets whole sequences."""
        for body in bodies:
            for inner, outer in zip(body.inputs[::-1], node.inputs[::-1], strict=False):
                self._shapes[inner] = () if outer is None else self._shape(outer)
        flops = max(sum(self.of_nodes(body).values()) for body in bodies)
        if node.op_type == "Loop":
            count = node.inputs[0] and self._graph.values.get(node.inputs[0])
            trips = count.scalar if count else None
            flops *= int(trips) if trips and 0 < trips <= _MOST_TRIPS else _USUAL_TRIPS
        results = (self._shape(value) for body in bodies for value in body.outputs)
        return _Estimate(flops, max(results, key=prod, default=largest))

    def _is_fixed(self, value: ir.Value) -> bool:
        return value in self._fixed or value.is_initializer()

    def _shape(self, value: ir.Value) -> Dimensions:
        if value not in self._shapes:
            weight = value.const_value
            guess = _UNRANKED_INPUT if weight is None else tuple(weight.shape.numpy())
            self._shapes[value] = self._captured(value, guess)
        return self._shapes[value]

    def _record(self, value: ir.Value, guess: Dimensions) -> None:
        """Sizes that only a run could tell are chosen to give about the guessed elements."""
        if unknown := self._unknown_axes.get(value):
            *outer, last = sorted(unknown)
            shape = self._graph.values[value].shape
            self._sizes |= {unknown[axis]: guess[axis] for axis in outer if axis < len(guess)}
            rest = prod(evaluate(n, self._sizes) for axis, n in enumerate(shape) if axis != last)
            self._sizes[unknown[last]] = max(1, prod(guess) // max(1, rest))
        self._shapes[value] = self._captured(value, guess)

    def _captured(self, value: ir.Value, guess: Dimensions) -> Dimensions:
        known = self._graph.values.get(value)
        if not (known and known.ranked):
            return guess
        for extent in known.shape:
            if extent not in self._extents:
                self._extents[extent] = max(0, evaluate(extent, self._sizes))
        return tuple(self._extents[extent] for extent in known.shape)


def _of_operator(node: ir.Node, operands: OperandShapes) -> _Estimate | None:
    rule = next((rule for word, rule in _FAMILIES if word in node.op_type), None)
    try:
        return rule(node, operands) if rule else None
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        return None  # a guessed shape, or an operator that only has the family's name


def _integer(node: ir.Node, name: str, default: int = 0) -> int:
    return node.attributes.get_int(name) or default


def _second(node: ir.Node, operands: OperandShapes) -> Dimensions:
    """Quantised operators put the first operand's scale and zero point before it."""
    return operands[3 if node.op_type.startswith(("QLinear", "QGemm")) else 1]


def _matmul(node: ir.Node, operands: OperandShapes) -> _Estimate:
    a, b = operands[0], _second(node, operands)
    if _integer(node, "K") and _integer(node, "N"):  # the weight is packed
        b = (_integer(node, "K"), _integer(node, "N"))
    elif _integer(node, "transB"):
        b = (*b[:-2], *b[-2:][::-1])
    if _integer(node, "transA"):
        a = (*a[:-2], *a[-2:][::-1])
    depth, width = b[-2:] if len(b) > 1 else (b[0], 1)
    if len(b) <= 2:
        rows = max(1, prod(a) // depth)
        return _Estimate(
            2 * rows * depth * width, (*a[:-1], width) if a[-1] == depth else (rows, width)
        )
    matrix = a[-2:-1] + b[-1:] if a[-1] == depth else a[-2:]
    result = (*max(a[:-2], b[:-2], key=prod), *matrix)
    return _Estimate(2 * prod(result) * depth, result)


def _einsum(node: ir.Node, operands: OperandShapes) -> _Estimate:
    given, _, wanted = (
        (node.attributes.get_string("equation") or "").replace(" ", "").partition("->")
    )
    extents: dict[str, int] = {}
    for term, shape in zip(given.split(","), operands.values(), strict=True):
        before, _, after = term.partition("...")
        hidden = prod(shape[len(before) : len(shape) - len(after)])
        pairs = (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False))
        for label, extent in (*pairs, (".", hidden)):
            extents[label] = max(extent, extents.get(label, 1))
    result = tuple(extents[label] for label in wanted.replace("...", "."))
    return _Estimate(len(operands) * prod(extents.values()), result or operands[0])


def _convolution(node: ir.Node, operands: OperandShapes) -> _Estimate:
    x, weight = operands[0], _second(node, operands)
    strides = node.attributes.get_ints("strides") or [1] * len(x[2:])
    axes = list(zip(x[2:], strides, strict=False))
    if "Transpose" in node.op_type:
        result = (x[0], weight[1] * _integer(node, "group", 1), *(n * step for n, step in axes))
        return _Estimate(2 * prod(x) * prod(weight[1:]), result)
    result = (x[0], weight[0], *(max(1, n // step) for n, step in axes))
    return _Estimate(0, result, per_element=2 * prod(weight[1:]))


def _attention(node: ir.Node, operands: OperandShapes) -> _Estimate:
    """Both products with the scores, after the projections if the operator holds their weight."""
    query, second, projections = operands[0], operands.get(1, ()), 0
    keys = second[-2] if len(second) > 2 else query[-2]
    if len(second) == 2 and second[0] == query[-1]:
        projections = 2 * prod(query) * second[1]
        query = (*query[:-1], second[1] // 3)
    return _Estimate(projections + 4 * prod(query) * keys, query)


def _recurrent(node: ir.Node, operands: OperandShapes) -> _Estimate:
    x, weights = operands[0], prod(operands[1]) + prod(operands[2])
    width = operands[1][0] * _integer(node, "hidden_size", 1)
    return _Estimate(2 * prod(x[:-1]) * weights, (*x[:-1], width))


def _experts(node: ir.Node, operands: OperandShapes) -> _Estimate:
    one_expert = sum(prod(shape[1:]) for i, shape in operands.items() if i > 1 and len(shape) == 3)
    return _Estimate(2 * prod(operands[0][:-1]) * _integer(node, "k", 1) * one_expert, operands[0])


def _classical(node: ir.Node, operands: OperandShapes) -> _Estimate:
    """Linear models and support vector machines hold their weights in attributes."""
    lists = (node.attributes.get_floats(name) for name in ("coefficients", "support_vectors"))
    rows = prod(operands[0][:-1])
    return _Estimate(2 * rows * sum(len(weights or ()) for weights in lists), (rows, 1))


def _trees(node: ir.Node, operands: OperandShapes) -> _Estimate:
    """One comparison at each level of each tree."""
    roots, owners = (
        node.attributes.get_ints(name) or () for name in ("tree_roots", "nodes_treeids")
    )
    trees, rows = len(roots) or len(set(owners)), prod(operands[0][:-1])
    branches = len(node.attributes.get_ints("nodes_featureids") or ())
    return _Estimate(rows * trees * log2(1 + branches / trees), (rows, 1))


def _lookup(node: ir.Node, operands: OperandShapes) -> _Estimate:
    if node.op_type.startswith("Embed"):
        return _Estimate(0, (*operands[0], operands[2][-1]))
    table, axis = operands[0], _integer(node, "axis")
    if node.op_type in ("GatherElements", "GatherND"):
        return _Estimate(0, operands[1])
    return _Estimate(0, (*table[:axis], *operands[1], *table[axis:][1:]))


def _transpose(node: ir.Node, operands: OperandShapes) -> _Estimate:
    order = node.attributes.get_ints("perm")
    return _Estimate(0, tuple(operands[0][axis] for axis in order) if order else operands[0][::-1])


# By a word in the operator's name, which also covers its quantised and fused relatives.
_FAMILIES: tuple[tuple[str, Callable[[ir.Node, OperandShapes], _Estimate]], ...] = (
    ("MatMul", _matmul),
    ("Gemm", _matmul),
    ("Einsum", _einsum),
    ("Conv", _convolution),
    ("Attention", _attention),
    *((word, _recurrent) for word in ("LSTM", "GRU", "RNN")),
    ("MoE", _experts),
    *((word, _classical) for word in ("LinearClassifier", "LinearRegressor", "SVM")),
    ("TreeEnsemble", _trees),
    *((word, _lookup) for word in ("Gather", "EmbedLayerNormalization")),
    ("Transpose", _transpose),
    ("Shape", lambda node, operands: _Estimate(0, (len(operands[0]),))),
)
