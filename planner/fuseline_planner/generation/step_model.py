"""Writes a decoder's step model, in standard ONNX but for its attention.

tokens [rows, 1] -> the source's layers -> each sequence's last row -> the source's head -> logits
                     |  attention: PagedAttention, with the cache and the page table
                     |  what depends on the position alone: a table, gathered by the positions
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fuseline_kernels import operator
from fuseline_kernels.extents import Extent, Shape, substitute, symbol, symbols
from fuseline_kernels.problems.paged_attention import page_elements
from fuseline_kernels.tensors import Array, DType, Tensor
from fuseline_planner.contract import generation as ports
from fuseline_planner.contract.errors import quoted
from fuseline_planner.generation.copying import Copier, operands
from fuseline_planner.generation.decoder import Decoder, Layer, NoGeneration
from fuseline_planner.generation.dependence import Dependence, Varies
from fuseline_planner.generation.positions import position_tables, windows
from fuseline_planner.graph.layout import Layout, merged
from fuseline_planner.graph.rules import paged, pointwise
from fuseline_planner.graph.values import Value
from fuseline_planner.independence.tokens import describe_attention
from fuseline_planner.loading.normalise import subgraphs
from fuseline_planner.lowering.lower import Task
from fuseline_planner.lowering.views import Wanted
from fuseline_planner.lowering.writer import Writer, describe

ROWS, SEQUENCES, PAGES, TABLE_WIDTH = map(symbol, ("rows", "sequences", "pages", "table_width"))
_INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class StepModel:
    model: ir.Model
    caches: tuple[ports.CacheInput, ...]
    context: int
    windows: tuple[int | None, ...]  # by layer


def step_model(decoder: Decoder, context: int, cache_type: DType | None) -> StepModel:
    """The cache has the type of the keys, unless `cache_type` is given. Raises `NoGeneration`."""
    dependence = Dependence(decoder)
    by_position = _read_by_position(decoder, dependence)
    distinct = {_identity(decoder, value): value for value in by_position}
    tables = position_tables(decoder, list(distinct.values()), context) if distinct else []
    context = len(tables[0]) if tables else context
    layer_windows = windows(decoder, dependence, context)

    writer = Writer(decoder.graph.names, prefix="step/")
    body = _Body(decoder, dependence, writer, cache_type)
    body.windows = dict(zip(map(_result, decoder.layers), layer_windows, strict=True))
    body.tables = dict(zip(distinct, tables, strict=True))
    cut = _head_input(decoder)
    head = _Head(decoder, body, cut)
    flat = writer.constant(np.array([-1, decoder.vocabulary]))
    logits = writer.apply("Reshape", head.copy(_source(decoder.logits)), flat)
    logits = writer.apply("Cast", logits, to=int(ir.DataType.FLOAT), name=ports.LOGITS)
    describe(logits, Tensor(np.dtype(np.float32), (SEQUENCES, decoder.vocabulary)))
    model = body.model([logits], {operator.DOMAIN: operator.VERSION})
    return StepModel(model, tuple(body.caches), context, tuple(layer_windows))


def _source(value: Value) -> ir.Value:
    assert isinstance(value.source, ir.Value)
    return value.source


def _result(layer: Layer) -> ir.Value:
    return _source(layer.block.out.root)


def _for_one_token(decoder: Decoder, extents: Shape) -> Shape:
    lengths: dict[str, Extent] = dict.fromkeys(symbols(decoder.ids.shape[1]), 1)
    return tuple(substitute(extent, lengths) for extent in extents)


def _in_order(decoder: Decoder, layout: Layout) -> Hashable:
    """Equal for layouts that select the same elements, where there is one new token."""
    factors = (_for_one_token(decoder, factor) for factor in layout.flat)
    return merged((extent, stride) for extent, stride in factors), layout.offset


def _identity(decoder: Decoder, tensor: ir.Value) -> Hashable:
    """Exporters give each layer its own view of the same angles."""
    value = decoder.graph.values[tensor]
    return value.root, _in_order(decoder, value.layout)


def _by_row(decoder: Decoder, layer: Layer, value: Value) -> ir.Value:
    """A tensor that holds the view's elements in order, where there is one new token."""
    for tensor in reversed(value.lineage()):
        layout = value.layout_over(tensor) if isinstance(tensor.source, ir.Value) else None
        if layout and _in_order(decoder, layout) == _in_order(decoder, Layout.dense(tensor.shape)):
            return _source(tensor)
    raise NoGeneration(f"{describe_attention(layer.block)} orders its heads in an unknown way")


def _attention_inputs(decoder: Decoder, layer: Layer) -> list[ir.Value]:
    return [_by_row(decoder, layer, x) for x in (layer.block.q, layer.keys.new, layer.values.new)]


def _read_by_position(decoder: Decoder, dependence: Dependence) -> list[ir.Value]:
    """What the layers read, outside attention, of the values that depend on the position alone."""
    layers = {_result(layer): layer for layer in decoder.layers}
    pending: list[Wanted] = [_source(decoder.logits)]
    seen: dict[Wanted, None] = {}
    while pending:
        if (wanted := pending.pop()) in seen or not isinstance(wanted, ir.Value):
            continue
        seen[wanted] = None
        if wanted in layers:
            pending += _attention_inputs(decoder, layers[wanted])
        elif decoder.roles.get(decoder.graph.values[wanted]) == "cache":
            raise NoGeneration(f"its cache {quoted(wanted.name or '')} is read outside attention")
        elif (node := wanted.producer()) and any(True for _ in subgraphs(node)):
            raise NoGeneration(
                f"the {node.op_type} node {quoted(node.name or '')} is control flow, which"
                " generation does not support"
            )
        elif dependence.of(wanted) == Varies.BY_TOKEN:
            pending += operands(wanted)
    return [x for x in seen if isinstance(x, ir.Value) and dependence.of(x) == Varies.BY_POSITION]


def _head_input(decoder: Decoder) -> ir.Value:
    """What the last product reads. From there on, only each sequence's last row is computed."""
    root, batch = decoder.logits.root, decoder.ids.shape[0]
    while operation := root.producer:
        varying = {x.root for x in operation.inputs if x.root.from_data or x.root.ramp}
        if len(varying) != 1:
            break
        root = varying.pop()
        if operation.kind == "matmul" and root.shape[0] == batch and root.source is not None:
            return _source(root)
    return _source(decoder.logits)


class _Body(Copier):
    def __init__(
        self, decoder: Decoder, dependence: Dependence, writer: Writer, cache_type: DType | None
    ) -> None:
        (batch,) = symbols(decoder.ids.shape[0])
        sizes: dict[str, Extent] = dict.fromkeys(symbols(decoder.ids.shape[1]), 1)
        super().__init__(decoder.graph, writer, sizes | {batch: ROWS})
        self._decoder, self._dependence, self._cache_type = decoder, dependence, cache_type
        self._layers = {_result(layer): layer for layer in decoder.layers}
        self._gathered: dict[Hashable, ir.Value] = {}
        self.windows: dict[ir.Value, int | None] = {}
        self.tables: dict[Hashable, Array] = {}
        self.caches: list[ports.CacheInput] = []
        self._tokens = self.port(ports.TOKENS, np.dtype(np.int64), ROWS, 1)
        self._places = [
            self.port(ports.PAGE_TABLE, _INT32, SEQUENCES, TABLE_WIDTH),
            self.port(ports.SEQUENCES, _INT32, ROWS),
            self.port(ports.POSITIONS, _INT32, ROWS),
        ]

    def port(self, name: str, dtype: DType, *shape: Extent) -> ir.Value:
        self.inputs.append(describe(ir.Value(name=name), Tensor(dtype, shape)))
        return self.inputs[-1]

    def witness(self, name: str) -> tuple[ir.Value, int]:
        return self._tokens, 0

    def write(self, wanted: Wanted) -> Task:
        assert isinstance(wanted, ir.Value)
        if wanted in self._layers:
            yield self._attend(self._layers[wanted])
        elif wanted is self._decoder.ids.source:
            tokens, own = self._tokens, wanted.dtype
            assert own is not None
            same = own == tokens.dtype
            self.written[wanted] = (
                tokens if same else self.writer.apply("Cast", tokens, to=int(own))
            )
        elif self._dependence.of(wanted) == Varies.BY_POSITION:
            key = _identity(self._decoder, wanted)
            if key not in self._gathered:
                table = self.writer.constant(self.tables[key])
                self._gathered[key] = self.writer.apply("Gather", table, self._places[-1])
            self.written[wanted] = self._gathered[key]
        else:
            yield from super().write(wanted)

    def operands_of(self, node: ir.Node) -> Iterator[ir.Value | None]:
        for value in node.inputs:
            if value is not None and self._dependence.of(value) == Varies.BY_POSITION:
                yield self._reshaped(self.written[value], self._with_rows(value, node))
            else:
                yield value and self.written[value]

    def _with_rows(self, table: ir.Value, reader: ir.Node) -> Shape:
        """Its shape, with the batch first. One that is broadcast over the batch gains that axis."""
        values, batch = self.graph.values, self._decoder.ids.shape[0]
        shape, result = (
            _for_one_token(self._decoder, values[x].shape) for x in (table, reader.outputs[0])
        )
        if reader.op_type in pointwise.RULES and result[:1] == (batch,) and batch not in shape:
            padded = (1,) * (len(result) - len(shape)) + shape
            shape = (batch, *padded[1:]) if padded[0] == 1 else shape
        if shape[:1] != (batch,) or symbols(*shape[1:]):
            raise NoGeneration(
                f"the {reader.op_type} node {quoted(reader.name or '')} depends on the length"
                " of the cache"
            )
        return shape

    def _reshaped(self, value: ir.Value, shape: Shape) -> ir.Value:
        extents = [extent if isinstance(extent, int) else -1 for extent in shape]
        return self.writer.apply("Reshape", value, self.writer.constant(np.array(extents)))

    def _attend(self, layer: Layer) -> Task:
        block, keys, values = layer.block, layer.keys, layer.values
        sources = _attention_inputs(self._decoder, layer)
        yield from map(self.need, sources)
        heads = (layer.heads, keys.size), (keys.groups, keys.size), (values.groups, values.size)
        by_head = [
            self._reshaped(self.written[source], (ROWS, *shape))
            for source, shape in zip(sources, heads, strict=True)
        ]
        dtype, page = self._cache_type or block.q.dtype, page_elements(keys.size, values.size)
        cache = ports.CacheInput(
            name=f"step/cache_{len(self.caches)}", dtype=dtype.name, page_shape=(keys.groups, page)
        )
        self.caches.append(cache)
        attributes: dict[str, float] = {"scale": block.scale * keys.factor}
        if window := self.windows[result := _result(layer)]:
            attributes["window"] = window
        inputs = [*by_head, self.port(cache.name, dtype, PAGES, *cache.page_shape), *self._places]
        out = ir.Value(name=self.writer.name())
        self.writer.node(paged.OP_TYPE, inputs, [out], attributes, operator.DOMAIN)
        if values.factor != 1:
            factor = self.writer.constant(np.array(values.factor, block.q.dtype))
            out = self.writer.apply("Mul", out, factor)
        self.written[result] = self._reshaped(
            out, _for_one_token(self._decoder, block.out.root.shape)
        )


class _Head(Copier):
    """From `cut` on, the batch is the sequences."""

    def __init__(self, decoder: Decoder, body: _Body, cut: ir.Value) -> None:
        sizes = {name: SEQUENCES if size == ROWS else size for name, size in body.sizes.items()}
        super().__init__(decoder.graph, body.writer, sizes)
        self._body, self._last_rows = body, body.port(ports.LAST_ROWS, _INT32, SEQUENCES)
        self.written[cut] = body.writer.apply("Gather", body.copy(cut), self._last_rows)

    def witness(self, name: str) -> tuple[ir.Value, int]:
        return self._last_rows, 0

    def write(self, wanted: Wanted) -> Task:
        if isinstance(wanted, ir.Value) and self.graph.values[wanted].is_constant:
            self.written[wanted] = self._body.copy(wanted)  # a tied table is stored once
        else:
            yield from super().write(wanted)
