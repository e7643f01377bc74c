"""The source of a quantised file at `precision: int8`: its weights, with activations in floats.

The option replaces the file's own rounding, so that can't be part of the right answer. Nor may it
come back when the source serves a request, for it would tie the rows of a batch to each other.
"""

from pathlib import Path

import onnx_ir as ir

from fuseline_kernels import operator
from fuseline_kernels.backend import Backend
from fuseline_planner.contract.options import Options
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.loading.weights import save_model
from fuseline_planner.lowering.lower import lower
from fuseline_planner.rewriting.saturation import exact
from fuseline_planner.verification.sensitivity import quantises


def needs_float_source(model: ir.Model, options: Options) -> bool:
    return options.precision == "int8" and any(map(quantises, model.graph.all_nodes()))


def write_float_source(unrounded: SemanticGraph, backend: Backend, path: Path) -> None:
    """Lowering with no kernels puts the fused nodes back, so that their expansions are verified."""
    model = lower(unrounded, backend, {})
    del model.opset_imports[operator.DOMAIN]
    for node in model.graph:
        if node.op_type == "MatMulNBits":
            node.attributes.pop("accuracy_level", None)
    save_model(exact(model, on_any_cpu=backend.mode == "offline"), path)
