"""Runs lowering's own copies and conversions on our kernels, so that a card needs none of ORT's."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from fuseline_kernels.backend import Backend, Candidate
from fuseline_kernels.extents import Shape, product
from fuseline_kernels.problems.elementwise import Elementwise
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.program import Program
from fuseline_kernels.support import Execution, SupportError
from fuseline_kernels.tensors import Tensor, View
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules.site import known
from fuseline_planner.lowering.arithmetic import Arithmetic
from fuseline_planner.lowering.programs import Operators
from fuseline_planner.lowering.writer import describe

Conversions: TypeAlias = dict[Problem, Candidate]  # the kernels that were used

_log = logging.getLogger(__name__)


def _only_reshapes(problem: Elementwise) -> bool:
    match problem:
        case Elementwise(inputs=(source,), outputs=(result,), operands=(View() as view,), steps=()):
            layout = Layout.of(problem.shape, view.strides, view.offset)
            return source.dtype == result.dtype and layout.is_dense(product(source.shape))
    return False


class Card:
    """Each method gives None where there is no kernel, as for doubles. ORT then does the work."""

    def __init__(self, operators: Operators, arithmetic: Arithmetic, backend: Backend) -> None:
        self.operators, self._arithmetic, self._backend = operators, arithmetic, backend
        self._built = cache(self._build)
        self.conversions: Conversions = {}

    def copy(
        self, value: ir.Value, tensor: Tensor, layout: Layout, wanted: Tensor
    ) -> ir.Value | None:
        """The elements of `value` that the layout selects."""
        shape, strides = (tuple(factor[side] for factor in layout.flat) for side in (0, 1))
        problem = Elementwise(
            inputs=(tensor,),
            outputs=(wanted,),
            shape=shape,
            operands=(View(0, strides, layout.offset),),
            steps=(),
            results=(0,),
        )
        return self.compute(problem, [value])

    def compute(self, problem: Elementwise, operands: Sequence[ir.Value]) -> ir.Value | None:
        wanted = problem.outputs[0]
        if _only_reshapes(problem) and (view := self._reshaped(operands[0], wanted.shape)):
            return describe(view, wanted)
        if (built := self._built(problem)) is None:
            return None
        return self.operators.write(built[0], operands, built[1].kernel)[0]

    def _build(self, problem: Elementwise) -> tuple[Program, Candidate] | None:
        try:
            candidate = self._backend.candidates(problem, "auto")[0]
            program = self._backend.build(problem, candidate)
        except SupportError as refusal:
            if isinstance(refusal, Execution):
                _log.error("a conversion is left to ONNX Runtime: %s", refusal)
            return None
        self.conversions[problem] = candidate
        return program, candidate

    def _reshaped(self, value: ir.Value, shape: Shape) -> ir.Value | None:
        """Without allowzero, which older opsets lack, an extent of 0 would mean "as it was"."""
        exact = {}
        if 0 not in shape and sum(not isinstance(extent, int) for extent in shape) <= 1:
            shape = tuple(extent if isinstance(extent, int) else -1 for extent in shape)
        elif self.operators.graph.model.opset_imports[""] >= 14:
            exact = {"allowzero": 1}
        else:
            return None
        target = self._arithmetic.tensor(known(np.array(shape, object), np.dtype(np.int64)), None)
        return self.operators.writer.apply("Reshape", value, target, name=None, **exact)
