"""Moves a model's numbers as rounding would: at its inputs, or at tensors inside it."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Array
from fuseline_planner.graph.rules.opaque import reads
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.lowering.writer import Writer
from fuseline_planner.probes.contents import is_float, limits


def nudged(feeds: Mapping[str, Array], rng: np.random.Generator, ulp: float) -> dict[str, Array]:
    """Each float moved up or down by `ulp` of itself, or by its type's if that is more.

    Whole numbers stay: they are masks, counts and fill values, which nothing has rounded.
    """

    def nudge(array: Array) -> Array:
        if not is_float(array.dtype):
            return array
        wide = array.astype(float)
        step = max(ulp, float(limits(array.dtype).eps))
        with np.errstate(all="ignore"):
            moved = wide * (1 + rng.choice([-step, step], array.shape))
            return np.where(wide == np.round(wide), wide, moved).astype(array.dtype)

    return {name: nudge(array) for name, array in feeds.items()}


def first_float_tensors(graph: SemanticGraph) -> list[ir.Value]:
    """The first rounded results that follow from inputs that are no floats, such as embeddings."""
    exact = {value for value in graph.model.graph.inputs if not _holds_floats(graph, value)}
    found = []
    for node in graph.model.graph:
        if node.op_type in ("Shape", "Size") or exact.isdisjoint(reads(node)):
            continue
        for value in node.outputs:
            # Integers that were only cast or rearranged are still whole numbers.
            is_computed = node.op_type != "Cast"
            if is_computed and _holds_floats(graph, value) and graph.values[value].base is None:
                found.append(value)
            else:
                exact.add(value)
    return found


def _holds_floats(graph: SemanticGraph, value: ir.Value) -> bool:
    known = graph.values.get(value)
    return known is not None and is_float(known.dtype)


class NudgedModel:
    """A copy of the model in which some tensors move, by amounts that each run is given.

    Each element x becomes x + x * (drift * steps ± jitter), and whole numbers stay.
    """

    def __init__(self, graph: SemanticGraph, steps: Mapping[ir.Value, int]) -> None:
        """`steps` has the tensors to move, each with the number of roundings that it stands for."""
        self.model = graph.model.clone()
        copy, self._writer = self.model.graph, Writer(graph.names)
        scalar = ir.TensorType(ir.DataType.FLOAT)
        self._controls = [
            ir.Value(name=self._writer.name(), type=scalar, shape=ir.Shape([])) for _ in range(3)
        ]
        copy.inputs.extend(self._controls)
        values = {value.name: value for node in copy for value in node.outputs}
        values |= {value.name: value for value in copy.inputs}
        for original, count in steps.items():
            value = values.get(original.name)
            if value and _holds_floats(graph, original):
                readers = list(value.uses())
                dtype = ir.DataType.from_numpy(graph.values[original].dtype)
                moved = self._moved(value, dtype, count)
                if node := value.producer():
                    copy.insert_after(node, self._writer.nodes)
                else:
                    copy.insert_before(copy[0], self._writer.nodes)
                self._writer.nodes.clear()
                for reader, index in readers:
                    reader.replace_input_with(index, moved)

    def controls(self, drift: float = 0, jitter: float = 0, seed: int = 0) -> dict[str, Array]:
        """The extra inputs of a run. With the defaults nothing moves."""
        frequency = np.random.default_rng(seed).uniform(1e4, 2e4)
        amounts = zip(self._controls, (drift, jitter, frequency), strict=True)
        return {value.name or "": np.array(amount, np.float32) for value, amount in amounts}

    def _moved(self, value: ir.Value, dtype: ir.DataType, steps: int) -> ir.Value:
        apply = self._writer.apply
        drift, jitter, frequency = self._controls
        x = apply("Cast", value, to=int(ir.DataType.FLOAT))
        # The direction is a hash of the number, so equal numbers move alike, as in rounding.
        direction = apply("Sign", apply("Sin", apply("Mul", x, frequency)))
        count = apply("Constant", value=np.array(steps, np.float32))
        share = apply("Add", apply("Mul", drift, count), apply("Mul", jitter, direction))
        moved = apply("Add", x, apply("Mul", x, share))
        is_whole = apply("Equal", apply("Round", x), x)
        return apply("Cast", apply("Where", is_whole, x, moved), to=int(dtype))
