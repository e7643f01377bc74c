"""Describes a match in the model's own terms: its nodes, and the values that cross its edge."""

from collections.abc import Sequence

import onnx_ir as ir

from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.loading.normalise import subgraphs
from fuseline_planner.partition.claims import Claims, Match
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.rewriting.opsets import OLDEST_OPSET


class Boundaries:
    """Takes the matches in order: a view or a shared mask goes to the first that reads it."""

    def __init__(self, claims: Claims) -> None:
        self._claims, self._graph = claims, claims.graph
        self._position = {node: index for index, node in enumerate(claims.graph.model.graph)}
        self._placed = {node for operation in claims.graph.operations for node in operation.nodes}
        self._adopted: set[Operation] = set(claims.owners)

    def partition(self, number: int, engine: str, match: Match) -> Partition:
        shared = [part for part in dict.fromkeys(match.shared) if part not in self._adopted]
        self._adopted.update(shared)
        written = {
            self._graph.values[value].root: value
            for call in match.calls
            for value in (*call.outputs, *call.rewrites)
        }
        kept = {result for operation in match.kept for result in operation.outputs}
        outputs, saved, recomputed = [], [], []
        for root in self._graph.escaping(sorted(match.operations, key=lambda part: part.index)):
            value = written.get(root) or self._tensor_of(root)
            if match.calls and root not in written and root not in kept:
                recomputed.append(value)
                continue
            outputs.append(value)
            if root not in match.results:
                saved.append(value)
        nodes = self._nodes([*match.operations, *shared], outputs)
        return Partition(
            number,
            engine,
            nodes,
            self._inputs(match),
            tuple(outputs),
            tuple(match.calls),
            tuple(saved),
            tuple(recomputed),
            match.inherited_on,
            match.unsupported,
            match.defect,
            self._note(nodes) if engine == "portable" else None,
        )

    def _tensor_of(self, root: Value) -> ir.Value:
        assert root.producer is not None
        return (
            root.source if isinstance(root.source, ir.Value) else root.producer.nodes[-1].outputs[0]
        )

    def _inputs(self, match: Match) -> tuple[ir.Value, ...]:
        """One tensor for each root, however many views of it the nodes and the kernels read.

        Two views of one root would be filled independently when the partition is verified.
        """
        run_by_ort = match.kept if match.calls else match.operations
        reads = [operand for operation in run_by_ort for operand in operation.inputs]
        for call in match.calls:
            recipes = (*call.derived.values(), *call.rewrites.values())
            tensors = (*call.inputs, *(leaf for recipe in recipes for leaf in recipe.leaves()))
            reads += [self._graph.values[tensor] for tensor in tensors]
        inside = set(match.operations)
        found: list[ir.Value] = []
        for value in reads:
            if not (value.root.producer in inside or value.root.load or value.root.ramp):
                sources = (view.source for view in self._claims.in_memory(value))
                found += [source for source in sources if isinstance(source, ir.Value)][:1]
        return tuple(dict.fromkeys(found))

    def _nodes(
        self, operations: Sequence[Operation], outputs: list[ir.Value]
    ) -> tuple[ir.Node, ...]:
        """Those of the operations, with the views and the shape arithmetic that lead to them."""
        nodes = [node for operation in operations for node in operation.nodes]
        pending = [*outputs, *(value for node in nodes for value in node.inputs)]
        while pending:
            value = pending.pop()
            if value and (node := value.producer()) is not None and node not in self._placed:
                self._placed.add(node)
                nodes.append(node)
                pending += node.inputs
        return tuple(sorted(nodes, key=self._position.__getitem__))

    def _note(self, nodes: Sequence[ir.Node]) -> str | None:
        def reason(node: ir.Node) -> str | None:
            if any(True for _ in subgraphs(node)):
                return "control-flow bodies"
            if any(mark in node.op_type for mark in ("uantize", "Integer", "QLinear", "NBits")):
                return "quantised operators"
            if node.domain == "com.microsoft":
                return "operators that are already fused (com.microsoft)"
            if not node.domain and self._graph.model.opset_imports[""] < OLDEST_OPSET:
                return f"operators from before opset {OLDEST_OPSET}"
            return None

        reasons = list(dict.fromkeys(filter(None, map(reason, nodes))))
        return f"{' and '.join(reasons)} are left to ONNX Runtime" if reasons else None
