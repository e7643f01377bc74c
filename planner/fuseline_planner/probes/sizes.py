"""Chooses sizes for a graph's symbols: ones that it assumes, and that fit in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from fuseline_kernels.extents import Extent, evaluate, product, symbol, symbol_name, symbols
from fuseline_kernels.tensors import Sizes
from fuseline_planner.graph.semantic import SemanticGraph

# Image and audio models often run at one of these alone.
_CUSTOMARY_LENGTHS = (32, 64, 128, 224, 256, 384, 512, 1024, 3000, 16000)
_NODE_BYTES = 128 << 20  # what one node may read and write; a run's peak is about twice that


@dataclass(frozen=True)
class Scale:
    batch: int
    length: int
    past: int = 0  # tokens in a key-value cache
    spread: int = 0  # between one length symbol and the next, so that mixing them up shows


class Sizer:
    def __init__(self, graph: SemanticGraph, derived: Mapping[str, Extent] | None = None) -> None:
        """`derived` has symbols that are no axis of the graph, as the count of packed tokens."""
        self._graph, self._derived = graph, derived or {}
        self._given = {name for name, (value, _) in graph.symbols.items() if value.is_graph_input()}
        self._pinned: dict[Extent, int] = {}
        self._past: set[Extent] = set()
        leading, inner = set[str](), set[str]()
        for value in graph.model.graph.inputs:
            tensor = graph.tensor(value)
            for axis, extent in enumerate(tensor.shape if tensor else ()):
                (inner if axis else leading).update(symbols(extent))
                if tensor and not isinstance(extent, int):
                    self._read_uses(extent, value, axis, len(tensor.shape))
        self._batch = leading - inner

    def attempts(self, scale: Scale, nodes: Iterable[ir.Node]) -> Iterator[Sizes]:
        """Sizes at which `nodes` may run, those nearest to `scale` first."""
        footprints = self._footprints(nodes)

        def peak(sizes: Sizes) -> int:
            return max((evaluate(footprint, sizes) for footprint in footprints), default=0)

        limit = _NODE_BYTES + peak(self.assign(Scale(1, 1)))

        def admitted(sizes: Sizes) -> bool:
            filled = all(size > 0 or symbol(name) in self._past for name, size in sizes.items())
            return filled and self.assumed(sizes) and peak(sizes) <= limit

        plain = replace(scale, past=0, spread=0)
        ladders = [_halvings(near) for near in (scale, replace(scale, spread=0), plain)]
        for batch in (scale.batch, 1):
            lengths = sorted(_CUSTOMARY_LENGTHS, key=lambda length: length < scale.length)
            ladders += [iter([Scale(batch, length)]) for length in (scale.length, *lengths)]
        ladders += [iter([Scale(1, length)]) for length in (8, 4, 3, 2, 1)]
        seen: list[Sizes] = []
        for ladder in ladders:
            sizes = next(filter(admitted, map(self.assign, ladder)), None)
            if sizes is not None and sizes not in seen:
                seen.append(sizes)
                yield sizes

    def assign(self, scale: Scale) -> dict[str, int]:
        fixed = dict.fromkeys(self._batch, scale.batch)
        lengths = (name for name in self._graph.symbols if name not in fixed)
        sizes = fixed | {name: scale.length + i * scale.spread for i, name in enumerate(lengths)}
        for extent, size in (dict.fromkeys(self._past, scale.past) | self._pinned).items():
            # The axis may be one symbol, or a difference such as `total - seq`.
            for name in sorted(symbols(extent)):
                if name not in symbols(extent - symbol(name)):
                    sizes[name] += size - evaluate(extent, sizes)
        for guard in self._graph.assumptions:
            if guard.relation == "<=" and (bound := symbol_name(guard.right)):
                sizes[bound] = max(sizes[bound], evaluate(guard.left, sizes))
            for side, other in ((guard.left, guard.right), (guard.right, guard.left)):
                if guard.relation == "==" and (bare := symbol_name(side)):
                    sizes[bare] = evaluate(other, sizes)
        return self._with_derived(sizes)

    def assumed(self, sizes: Sizes) -> bool:
        """Whether the assumptions hold, as far as the inputs' shapes decide them."""
        return all(
            guard.holds(sizes)
            for guard in self._graph.assumptions
            if symbols(guard.left, guard.right) <= self._given
        )

    def read(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The sizes that these inputs give; other symbols follow the first batch and length."""
        known: dict[str, int] = {}
        for value in self._graph.model.graph.inputs:
            tensor, shape = self._graph.tensor(value), shapes.get(value.name or "", ())
            for extent, size in zip(tensor.shape if tensor else (), shape, strict=False):
                if name := symbol_name(extent):
                    known.setdefault(name, size)
        batch = next((known[name] for name in known if name in self._batch), 1)
        others = self._batch | symbols(*self._past, *self._pinned)
        length = next((known[name] for name in known if name not in others), 1)
        return self._with_derived(self.assign(Scale(batch, length)) | known)

    def admits(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether a request with these inputs is one that the plan provides for."""
        sizes = self.read(shapes)
        return self.assumed(sizes) and all(
            [evaluate(extent, sizes) for extent in tensor.shape] == list(shapes[value.name or ""])
            for value in self._graph.model.graph.inputs
            if value.name in shapes and (tensor := self._graph.tensor(value))
        )

    def volume(self, sizes: Sizes) -> int:
        """Elements that the model computes, which its time roughly follows."""
        results = (value for node in self._graph.model.graph for value in node.outputs)
        counts = Counter(product(t.shape) for t in map(self._graph.tensor, results) if t)
        varying = [n * evaluate(count, sizes) for count, n in counts.items() if symbols(count)]
        return max(1, sum(varying))

    def _with_derived(self, sizes: dict[str, int]) -> dict[str, int]:
        return sizes | {name: evaluate(extent, sizes) for name, extent in self._derived.items()}

    def _footprints(self, nodes: Iterable[ir.Node]) -> set[Extent]:
        distinct = {
            tuple(self._graph.tensor(v) for v in (*node.inputs, *node.outputs) if v is not None)
            for node in nodes
        }
        return {
            sum(product(tensor.shape) * tensor.dtype.itemsize for tensor in tensors if tensor)
            for tensors in distinct
        }

    def _read_uses(self, extent: Extent, value: ir.Value, axis: int, rank: int) -> None:
        for node, index in value.uses():
            second = node.inputs[1] if index == 0 and len(node.inputs) > 1 else None
            weight = _weight(second)
            if node.op_type == "Cast" and value.is_graph_input():  # as in a widened model
                self._read_uses(extent, node.outputs[0], axis, rank)
            elif node.op_type == "Conv" and weight is not None and axis == 1:
                groups = node.attributes.get_int("group") or 1
                self._pinned[extent] = weight.shape.numpy()[1] * groups
            elif node.op_type == "MatMul" and weight is not None and axis == rank - 1:
                self._pinned[extent] = weight.shape.numpy()[-2:][0]
            elif axis > 0 and _extends_cache(node, index, axis, rank):
                self._past.add(extent)


def _weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is not None and (node := value.producer()) is not None and node.op_type == "Cast":
        value = node.inputs[0]
    return None if value is None else value.const_value


def _extends_cache(node: ir.Node, index: int, axis: int, rank: int) -> bool:
    if node.op_type == "Concat":
        along = (node.attributes.get_int("axis") or 0) % rank
        newest = node.inputs[-1]
        is_computed = newest is not None and newest.producer() is not None
        return rank >= 4 and (index, along) == (0, axis) and is_computed
    is_attention = node.op_type.endswith("Attention")
    return is_attention and index >= 3 and (rank, axis) == (4, 2) and len(node.outputs) > 1


def _halvings(scale: Scale) -> Iterator[Scale]:
    yield scale
    while scale.length > 1:
        scale = replace(scale, length=scale.length // 2 | 1, past=scale.past // 2)
        yield scale
