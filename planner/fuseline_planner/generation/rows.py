"""Tells whether the tokens of different sequences may share a step."""

from fuseline_planner.contract import generation as ports
from fuseline_planner.generation.step_model import ROWS, SEQUENCES
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.independence.rows import RowTracker, required_inputs


def why_rows_mix(step: SemanticGraph) -> str | None:
    """None if, but for attention within a sequence, no row affects another."""
    inputs = required_inputs(step)
    (selection,) = (use.operation for use in step.uses(inputs[ports.LAST_ROWS]) if use.operation)
    layers = RowTracker(step, ROWS, {inputs[ports.TOKENS]: 1, inputs[ports.POSITIONS]: 1})
    head = RowTracker(step, SEQUENCES, {inputs[ports.LAST_ROWS]: 1})
    layers.run()
    head.run()
    logits = step.values[step.model.graph.outputs[0]]
    return layers.mixed.get(selection.inputs[0].root) or head.mixed.get(logits.root)
