"""Puts new nodes in the place of old ones."""

from typing import Any

import onnx_ir as ir

from fuseline_kernels.tensors import Array
from fuseline_planner.rewriting.names import Names
from fuseline_planner.rewriting.origins import expansion_of, forward, mark_added, mark_standing_for
from fuseline_planner.rewriting.quantised.patterns import constant


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self._graph, self._names = model.graph, Names(model)
        self._expansions = {found for node in model.graph if (found := expansion_of(node))}

    def add(
        self,
        before: ir.Node,
        op_type: str,
        *operands: ir.Value | Array | None,
        stands_for: ir.Node | None = None,
        **attributes: Any,
    ) -> ir.Value:
        name = self._names.new(f"{before.name}/{op_type}")
        inputs = [x if x is None or isinstance(x, ir.Value) else self._weight(x) for x in operands]
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
        if stands_for is None:
            mark_added(node)
        else:
            mark_standing_for(node, stands_for)
        self._graph.insert_before(before, node)
        return node.outputs[0]

    def again(self, before: ir.Node, node: ir.Node, x: ir.Value) -> ir.Value:
        """Adds a copy of the node with `x` as its first operand."""
        attributes: dict[str, Any] = dict(node.attributes)
        return self.add(before, node.op_type, x, *node.inputs[1:], stands_for=node, **attributes)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """An Identity takes over the old value's name. Nodes that are no longer needed go."""
        node = old.producer()
        assert node is not None
        unused = [*node.inputs]
        identity = ir.node("Identity", [new], name=self._names.new(f"{node.name}/Identity"))
        mark_standing_for(identity, node)
        ir.convenience.replace_nodes_and_values(
            self._graph, node, [node], [identity], [old], identity.outputs
        )
        forward(old, identity.outputs[0], self._expansions)
        while unused:
            value = unused.pop()
            last = None if value is None or constant(value) is not None else value.producer()
            if last is None or last.graph is None:
                continue
            if not any(result.uses() or result.is_graph_output() for result in last.outputs):
                unused += last.inputs
                self._graph.remove(last, safe=True)

    def _weight(self, elements: Array) -> ir.Value:
        tensor, name = ir.tensor(elements), self._names.new("constant")
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value
