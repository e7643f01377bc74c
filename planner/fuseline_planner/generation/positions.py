"""Runs the part of a decoder that depends on the position alone, as for one token at a time.

That gives rotary angles and position embeddings as tables, and shows which keys each mask hides,
however the exporter spelled them.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import evaluate
from fuseline_kernels.tensors import Array, Sizes
from fuseline_planner.generation.copying import Copier, is_size, operands
from fuseline_planner.generation.decoder import Decoder, NoGeneration
from fuseline_planner.generation.dependence import Dependence, Varies
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.values import Value
from fuseline_planner.independence.mask_values import HIDDEN
from fuseline_planner.independence.tokens import describe_attention
from fuseline_planner.lowering.views import Wanted
from fuseline_planner.lowering.writer import Writer
from fuseline_planner.partition.claims import Claims
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session, SessionSettings


class _AtPosition:
    """Computes values that no token affects."""

    def __init__(self, decoder: Decoder, wanted: Sequence[Wanted]) -> None:
        copier = Copier(decoder.graph, writer := Writer(decoder.graph.names))
        # An output must be a node's result, and that of no other output.
        outputs = [writer.apply("Identity", copier.copy(each)) for each in wanted]
        proto = ir.to_proto(copier.model(outputs))
        self._decoder, self._names = decoder, [port.name or "" for port in copier.inputs]
        try:
            self._session = Session(proto.SerializeToString(), SessionSettings(threads=1).literal())
        except SessionFailure as failure:
            message = f"its positions and masks can't be computed on a CPU ({failure})"
            raise NoGeneration(message) from None

    def __call__(self, position: int) -> list[Array]:
        """Raises `SessionFailure` past the last position that the model has."""
        feeds = self._decoder.feeds([0], position, self._names)
        return list(self._session.run(feeds).values())


def position_tables(decoder: Decoder, wanted: Sequence[ir.Value], context: int) -> list[Array]:
    """Each has a row for each position. They end early where the model's own tables do.

    They also end where an If picks other tables for a longer sequence, as LongRoPE does. From there
    on, all the keys in the cache would have to be computed again.
    """
    compute, count = _AtPosition(decoder, [*wanted, *_conditions(decoder, wanted)]), len(wanted)
    rows: list[list[Array]] = []
    for position in range(context):
        try:
            row = compute(position)
        except SessionFailure as failure:
            if position < 2:
                raise NoGeneration(f"it fails on a single token ({failure})") from None
            break
        if position > 1 and row[count:] != rows[-1][count:]:  # the first has no past, so may differ
            break
        rows.append(row)
    if any(first.shape != last.shape for first, last in zip(rows[0], rows[-1], strict=True)):
        raise NoGeneration("outside attention, it reads a tensor that grows with the cache")
    return [np.stack([row[number].reshape(-1) for row in rows]) for number in range(count)]


def _conditions(decoder: Decoder, wanted: Sequence[Wanted]) -> list[ir.Value]:
    """Of the If nodes behind these values."""
    pending, seen = list(wanted), dict[Wanted, None]()
    while pending:
        if (value := pending.pop()) not in seen and not is_size(decoder.graph, value):
            seen[value] = None
            pending += operands(value)
    nodes = (value.producer() for value in seen if isinstance(value, ir.Value))
    return [x for node in nodes if node and node.op_type == "If" for x in node.inputs if x]


def windows(decoder: Decoder, dependence: Dependence, context: int) -> list[int | None]:
    """For each layer, how many of the last keys a token sees; None if it sees them all."""
    masks = _Masks(decoder, dependence)
    last = masks.visible(context - 1)
    found = [None if row.all() else int(row.sum()) for row in last]
    edges = {*(1 << power for power in range(context.bit_length())), *filter(None, found)}
    near = {edge + step for edge in edges for step in (-2, -1, 0, 1)}
    for position in sorted({context - 1, *(n for n in near if 0 <= n < context)}):
        for layer, window, row in zip(decoder.layers, found, masks.visible(position), strict=True):
            if not np.array_equal(row, np.arange(position + 1) > position - (window or context)):
                raise NoGeneration(
                    f"the mask of {describe_attention(layer.block)} is neither causal nor a sliding"
                    f" window at position {position}"
                )
    return found


class _Masks:
    def __init__(self, decoder: Decoder, dependence: Dependence) -> None:
        self._decoder, claims = decoder, Claims(decoder.graph)
        self._places: dict[Value, tuple[Wanted, Layout]] = {}
        for layer in decoder.layers:
            for mask in layer.block.mask_values:
                tensor, layout = next(claims.placements(mask))
                assert tensor.source is not None
                if dependence.of(tensor.source) == Varies.BY_TOKEN:
                    where = describe_attention(layer.block)
                    raise NoGeneration(f"the mask of {where} depends on the tokens")
                self._places[mask] = tensor.source, layout
        self._sources = list(dict.fromkeys(source for source, _ in self._places.values()))
        self._compute = _AtPosition(decoder, self._sources) if self._sources else None

    def visible(self, position: int) -> list[Array]:
        """For each layer, which keys the token at that position sees."""
        try:
            computed = self._compute(position) if self._compute else []
        except SessionFailure as failure:
            raise NoGeneration(f"its mask fails at position {position} ({failure})") from None
        feeds = self._decoder.feeds([0], position)
        sizes = {
            name: feeds[port.name or ""].shape[axis]
            for name, (port, axis) in self._decoder.graph.symbols.items()
            if port.name in feeds
        }
        arrays = dict(zip(self._sources, computed, strict=True))
        return list(self._by_layer(arrays, sizes, position))

    def _by_layer(
        self, arrays: Mapping[Wanted, Array], sizes: Sizes, position: int
    ) -> Iterator[Array]:
        def read(mask: Value) -> Array:
            source, layout = self._places[mask]
            return _elements(arrays[source], layout, sizes).reshape(-1, position + 1)

        for layer in self._decoder.layers:
            bias = np.zeros((1, position + 1))
            for mask in layer.block.masks:
                if not isinstance(mask, Visibility):
                    bias = bias + read(mask).astype(float)
                    continue
                seen = read(mask.keep) != 0 if mask.keep else np.ones(position + 1, bool)
                if mask.causal_offset is not None:
                    seen = seen & (np.arange(position + 1) <= evaluate(mask.causal_offset, sizes))
                bias = bias + np.where(seen, 0, mask.fill)
            seen = bias == 0
            if not ((seen | (bias <= HIDDEN)).all() and (seen == seen[0]).all()):
                raise NoGeneration(
                    f"{describe_attention(layer.block)} adds a bias to its scores, as ALiBi does,"
                    " which the paged attention kernels do not support"
                )
            yield seen[0]


def _elements(array: Array, layout: Layout, sizes: Sizes) -> Array:
    """In the order of a view. A factor that only repeats the heads is left out."""
    factors = [f for f in layout.axes[0] if f.stride != 0] + [f for a in layout.axes[1:] for f in a]
    return np.lib.stride_tricks.as_strided(
        array.reshape(-1)[evaluate(layout.offset, sizes) :],
        [evaluate(factor.extent, sizes) for factor in factors],
        [evaluate(factor.stride, sizes) * array.itemsize for factor in factors],
    )
