"""Reads a model, node by node, into a semantic graph."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from fuseline_kernels.tensors import Tensor
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules import (
    indices,
    layers,
    opaque,
    paged,
    pointwise,
    products,
    quantised,
    views,
    windows,
)
from fuseline_planner.graph.rules.site import Rule, Site, UnknownFormat, is_small, known
from fuseline_planner.graph.semantic import Lookalike, SemanticGraph
from fuseline_planner.graph.spellings import activations, norms, rotary, softmax
from fuseline_planner.graph.spellings.raising import raised
from fuseline_planner.graph.symbols import Constraints, Symbols, Unreadable
from fuseline_planner.graph.values import FLOATS, UNKNOWN, Value
from fuseline_planner.rewriting.opsets import OLDEST_OPSET

_log = logging.getLogger(__name__)

RULES: dict[str, Rule] = views.RULES | indices.RULES | pointwise.RULES | products.RULES
RULES |= layers.RULES | windows.RULES | quantised.RULES | paged.RULES
SPELLINGS = (norms.read, activations.read, softmax.read, rotary.read, rotary.widen)
PASSES = 5  # a pass may find that two extents are equal, which the next pass then uses


def capture(model: ir.Model) -> SemanticGraph:
    """Requires a model from `load_model`, and leaves it unchanged."""
    graph = _settled(model)
    for spelling in SPELLINGS:
        graph = raised(graph, spelling)
    graph.validate()
    return graph


def tensors_of(model: ir.Model) -> dict[ir.Value, Tensor | None]:
    """The type and the shape of each value, where they can be told."""
    graph = _settled(model)
    return {value: graph.tensor(value) for value in graph.values}


def scalars_of(model: ir.Model) -> dict[ir.Value, float | None]:
    """The number that each value is, where it has one element and no request changes that."""
    values = _settled(model).values
    return {name: value.scalar for name, value in values.items() if value.shape in ((), (1,))}


def _settled(model: ir.Model) -> SemanticGraph:
    constraints = Constraints()
    for _ in range(PASSES):
        symbols = Symbols(constraints)
        graph = _read(model, symbols)
        before, constraints = constraints, symbols.constraints()
        if constraints == before:
            break
    return graph


def _external(value: ir.Value, symbols: Symbols) -> Value:
    weight = None if value.is_graph_input() else value.const_value
    kind = weight.dtype if weight else value.dtype
    dtype = kind.numpy() if kind and (weight or isinstance(value.type, ir.TensorType)) else UNKNOWN
    plain = dtype in FLOATS or dtype.kind in "biu"
    if weight and dtype.kind != "O":
        layout = Layout.dense(weight.shape.numpy())
        return Value(value, dtype, layout, load=weight.numpy if plain else None)
    if not plain or value.shape is None:
        return Value(value, dtype if plain else UNKNOWN, Layout(()), ranked=False, from_data=True)
    return Value(value, dtype, Layout.dense(symbols.declared(value)), from_data=True)


def _read(model: ir.Model, symbols: Symbols) -> SemanticGraph:
    graph, opset = model.graph, model.opset_imports.get("", 0)
    values = {v: _external(v, symbols) for v in (*graph.inputs, *graph.initializers.values())}
    defects: dict[ir.Node, str] = {}
    formats: dict[ir.Node, str] = {}
    for index, node in enumerate(graph):
        inputs = [values[value] if value else None for value in node.inputs]
        site = Site(node, index, opset, inputs, symbols, values)
        results = _by_rule(site, defects, formats)
        results = results or opaque.rule(site, [values[v] for v in opaque.reads(node)])
        for output, result in zip(node.outputs, results, strict=False):
            values[output] = _named(result, output)
    assumptions = tuple(symbols.assumptions)
    read = SemanticGraph(model, values, symbols.witnesses, assumptions, defects=defects)
    if not formats:
        return read
    left = (operation for operation in read.operations if operation.nodes[-1] in formats)
    return replace(
        read, lookalikes=tuple(Lookalike("product", at, formats[at.nodes[-1]]) for at in left)
    )


def _by_rule(
    site: Site, defects: dict[ir.Node, str], formats: dict[ir.Node, str]
) -> Sequence[Value]:
    """Empty if the node is opaque. If a rule raises, only its node is unfused and reported."""
    node = site.node
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    rule = None if site.opset < OLDEST_OPSET else RULES.get(name)
    if not (rule and all(value.ranked for value in site.operands)):
        return ()
    assumed, witnessed = dict(site.symbols.assumptions), len(site.symbols.witnesses)
    try:
        results = rule(site)
        return [results] if isinstance(results, Value) else results
    except UnknownFormat as refusal:
        formats[node] = f"this {node.op_type} stays with ONNX Runtime: {refusal}"
    except Unreadable:
        pass
    except MemoryError:
        raise
    except Exception as error:
        _log.exception("the rule for %s failed at the node %r", node.op_type, node.name)
        defects[node] = f"Fuseline's rule for {node.op_type} raised {error!r}"
    site.symbols.forget(assumed, witnessed)
    return ()


def _named(result: Value, output: ir.Value) -> Value:
    """Binds a rule's result to the node's output."""
    if result.base and result.dtype not in FLOATS and is_small(result):
        result = known(result.array(), result.dtype)  # one extent of a shape may be a plain number
    elif isinstance(result.source, ir.Value):
        result = Value(None, result.dtype, result.layout, base=result, step=lambda layout: layout)
    result.source = output
    return result
