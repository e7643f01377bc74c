"""Names for the nodes and values that a pass adds to a model."""

from itertools import count

import onnx_ir as ir


class Names:
    def __init__(self, model: ir.Model) -> None:
        nodes = list(model.graph.all_nodes())
        ports = (
            v for graph in model.graphs() for v in (*graph.inputs, *graph.initializers.values())
        )
        results = (value for node in nodes for value in node.outputs)
        self._taken = {node.name for node in nodes} | {value.name for value in (*ports, *results)}

    def __contains__(self, name: object) -> bool:
        return name in self._taken

    def new(self, stem: str) -> str:
        """The stem, with a number after it if the model has that name already."""
        numbered = (f"{stem}_{number}" if number else stem for number in count())
        name = next(name for name in numbered if name not in self._taken)
        self._taken.add(name)
        return name
