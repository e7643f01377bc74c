"""Appends pooling to a model, so that one vector for each text leaves the worker.

token vectors, mask -> a sum or maximum over the real tokens -> Dense and Normalize layers

Each mode multiplies by the mask, so the analyses can show that padding changes no vector.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from fuseline_planner.contract.errors import InvalidCompanion, quoted
from fuseline_planner.contract.text import Pooling
from fuseline_planner.lowering.writer import Writer
from fuseline_planner.rewriting.names import Names
from fuseline_planner.rewriting.opsets import takes_axes_as_input
from fuseline_planner.text.companions import NoTask
from fuseline_planner.text.sentence_transformers import Dense, Layer

_CUMSUM_SINCE = 11  # the first opset with CumSum
_TINY = 1e-12  # for a row with no token, and a vector of zeros


def append_pooling(
    model: ir.Model,
    tokens: ir.Value,
    width: int,
    mask: ir.Value | None,
    modes: Sequence[Pooling],
    layers: Sequence[Layer],
    *,
    has_cache: bool,
) -> tuple[str, int]:
    """Adds an output to the model, and returns its name and its width."""
    if (opset := model.opset_imports.get("", 0)) < _CUMSUM_SINCE:
        raise NoTask(
            f"pooling needs opset {_CUMSUM_SINCE} or later, and the model has {opset}; export it"
            " with a newer one"
        )
    names = Names(model)
    head = _Head(Writer(names, prefix="pooling/"), opset, tokens, mask, has_cache)
    pooled, width = [head.pool(mode) for mode in modes], width * len(modes)
    vector = head.apply("Concat", *pooled, axis=1) if len(pooled) > 1 else pooled[0]
    for layer in layers:
        if not isinstance(layer, Dense):
            vector = head.normalized(vector)
            continue
        if layer.weight.shape[1] != width:
            raise InvalidCompanion(
                f"{quoted(layer.file)} takes vectors of {layer.weight.shape[1]} numbers, but the"
                f" pooling gives {width}; upload files that all come from the same model"
            )
        vector, width = head.dense(vector, layer), len(layer.weight)
    vector.name, vector.type = names.new("pooling/embedding"), ir.TensorType(ir.DataType.FLOAT)
    vector.shape = ir.Shape([None, width])
    for constant in head.writer.initializers:
        model.graph.register_initializer(constant)
    model.graph.extend(head.writer.nodes)
    model.graph.outputs.append(vector)
    return vector.name, width


class _Head:
    def __init__(
        self, writer: Writer, opset: int, tokens: ir.Value, mask: ir.Value | None, has_cache: bool
    ) -> None:
        self.writer, self.apply = writer, writer.apply
        self._opset, self._mask, self._has_cache = opset, mask, has_cache
        is_float = tokens.dtype == ir.DataType.FLOAT
        self._tokens = tokens if is_float else self._cast(tokens, ir.DataType.FLOAT)

    def pool(self, mode: Pooling) -> ir.Value:
        apply = self.apply
        match mode:
            case "cls":
                return apply("Gather", self._tokens, self._integers(0), axis=1)
            case "max":
                lowest = self._float(float(np.finfo(np.float32).min))
                kept = apply("Where", self._over("Unsqueeze", self._real, 2), self._tokens, lowest)
                return self._over("ReduceMax", kept, 1, keepdims=0)
            case "mean":
                return apply("Div", self._sum(self._ones), self._total(self._ones))
            case "mean_sqrt_len":
                return apply("Div", self._sum(self._ones), apply("Sqrt", self._total(self._ones)))
            case "weighted_mean":
                weights = apply("Mul", self._ones, self._cast(self._numbers, ir.DataType.FLOAT))
                return apply("Div", self._sum(weights), self._total(weights))
            case "last":
                is_last = apply("Equal", self._numbers, self._over("ReduceSum", self._counts, 1))
                return self._sum(apply("Mul", self._ones, self._cast(is_last, ir.DataType.FLOAT)))

    def dense(self, vector: ir.Value, layer: Dense) -> ir.Value:
        vector = self.apply("MatMul", vector, self.writer.constant(layer.weight.T.copy()))
        if layer.bias is not None:
            vector = self.apply("Add", vector, self.writer.constant(layer.bias))
        return vector if layer.activation == "Identity" else self.apply(layer.activation, vector)

    def normalized(self, vector: ir.Value) -> ir.Value:
        length = self.apply("Max", self._over("ReduceL2", vector, 1), self._float(_TINY))
        return self.apply("Div", vector, length)

    @cached_property
    def _real(self) -> ir.Value:
        """Booleans of [batch, tokens]."""
        apply, mask = self.apply, self._mask
        if mask is None:
            return apply(
                "Expand", self.writer.constant(np.array(True)), self._axes(self._tokens, 0)
            )
        if self._has_cache:  # /infer may send a past, for which the mask has entries too
            end = self._axes(mask, 1)
            start = apply("Sub", end, self._axes(self._tokens, 1))
            mask = apply("Slice", mask, start, end, self._integers([1]))
        return self._cast(mask, ir.DataType.BOOL)

    @cached_property
    def _ones(self) -> ir.Value:
        return self._cast(self._real, ir.DataType.FLOAT)

    @cached_property
    def _counts(self) -> ir.Value:
        return self._cast(self._real, ir.DataType.INT64)

    @cached_property
    def _numbers(self) -> ir.Value:
        """The real tokens of a row are numbered from 1."""
        return self.apply("CumSum", self._counts, self._integers(1))

    def _sum(self, weights: ir.Value) -> ir.Value:
        weighted = self.apply("Mul", self._tokens, self._over("Unsqueeze", weights, 2))
        return self._over("ReduceSum", weighted, 1, keepdims=0)

    def _total(self, weights: ir.Value) -> ir.Value:
        return self.apply("Max", self._over("ReduceSum", weights, 1), self._float(_TINY))

    def _axes(self, x: ir.Value, first: int) -> ir.Value:
        """The sizes of the axes from `first` up to that of the tokens."""
        return self.apply("Slice", self.apply("Shape", x), *map(self._integers, ([first], [2])))

    def _over(self, op_type: str, x: ir.Value, axis: int, **attributes: int) -> ir.Value:
        if not takes_axes_as_input(op_type, self._opset):
            return self.apply(op_type, x, name=None, axes=[axis], **attributes)
        return self.apply(op_type, x, self._integers([axis]), name=None, **attributes)

    def _cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.apply("Cast", x, to=int(dtype))

    def _integers(self, numbers: int | list[int]) -> ir.Value:
        return self.writer.constant(np.array(numbers, np.int64))

    def _float(self, number: float) -> ir.Value:
        return self.writer.constant(np.array(number, np.float32))
