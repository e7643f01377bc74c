"""Lowering: a pure function of the graph and of the choice for each call.

It starts from the outputs and writes only what they need. So the nodes that a kernel replaces
vanish, unless something else needs one of their results, and then they compute it again.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import cycle
from typing import TypeAlias

import onnx_ir as ir

from fuseline_kernels import operator
from fuseline_kernels.backend import Backend, Candidate
from fuseline_kernels.extents import symbols
from fuseline_kernels.program import Program
from fuseline_kernels.tensors import Tensor
from fuseline_planner.graph.rules.opaque import reads
from fuseline_planner.graph.rules.site import is_small
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import FLOATS, Derived
from fuseline_planner.independence.packing import Form, Packing
from fuseline_planner.lowering.arithmetic import Arithmetic
from fuseline_planner.lowering.card import Card, Conversions
from fuseline_planner.lowering.card_packing import CardPacker
from fuseline_planner.lowering.formats import Formats
from fuseline_planner.lowering.packing import Packer
from fuseline_planner.lowering.programs import Operators, lazy_weights
from fuseline_planner.lowering.views import Views, Wanted
from fuseline_planner.lowering.writer import Writer, describe
from fuseline_planner.partition.partitions import Call, Partition
from fuseline_planner.rewriting.origins import Expansion, can_be_put_back, expansion_of

# Writes something, after first yielding each thing that must be written before it.
Task: TypeAlias = Iterator["Task"]


def run_task(task: Task) -> None:
    """A stack of generators stands in for recursion, which a deep model would exhaust."""
    stack = [task]
    while stack:
        if (inner := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(inner)


def lower(
    graph: SemanticGraph,
    backend: Backend,
    choices: Mapping[Call, Candidate],
    only: Partition | None = None,
    packing: Packing | None = None,
    conversions: Conversions | None = None,
) -> ir.Model:
    """With `only`, the model is cut down to that partition, and its edge keeps its names.

    The kernels that are used beside the chosen ones are added to `conversions`.
    """
    source = graph.model
    if only and packing and not packing.packs(only):
        packing = None
    lowering = _Lowering(graph, backend, choices, only, packing)
    wanted = only.outputs if only else source.graph.outputs
    given = lowering.packing_inputs if only else source.graph.inputs
    run_task(map(lowering.native, [*given, *wanted]))

    finished = {value: lowering.output(value) for value in dict.fromkeys(wanted)}
    outputs = [finished[value] for value in wanted]
    for value, output in zip(wanted, outputs, strict=True):
        if only:
            describe(output, graph.values[value].tensor)
        elif output.type is None or output.shape is None:
            output.type, output.shape = value.type, value.shape
    if lowering.card and conversions is not None:
        conversions.update(lowering.card.conversions)
    lowered = ir.Graph(
        lowering.inputs,
        outputs,
        nodes=lowering.writer.nodes,
        initializers=lowering.writer.initializers,
        opset_imports={**source.opset_imports, operator.DOMAIN: operator.VERSION},
        name=source.graph.name,
    )
    functions = list(source.functions.values())
    return ir.Model(lowered, ir_version=source.ir_version, functions=functions)


class _Lowering:
    def __init__(
        self,
        graph: SemanticGraph,
        backend: Backend,
        choices: Mapping[Call, Candidate],
        only: Partition | None,
        packing: Packing | None,
    ) -> None:
        self.graph, self.backend, self.choices, self.only = graph, backend, choices, only
        self.packing = packing
        self.packed_calls = packing.calls if packing else {}
        self.writer = Writer(graph.names)
        self.inputs: list[ir.Value] = []
        self.written: dict[Wanted, ir.Value] = {}  # in the model's own form
        self.weights: dict[object, list[ir.Value]] = {}
        self.arithmetic = Arithmetic(self.writer, self._witness)
        self.operators = Operators(self.writer, graph, self._written)
        self.build = cache(backend.build)
        on_card = backend.kind == "cuda" and choices
        self.card = Card(self.operators, self.arithmetic, backend) if on_card else None
        self.formats = Formats(self.writer, self.card)
        self.packed_formats = Formats(self.writer, self.card)  # of the real tokens alone
        self.results = set(only.outputs if only else graph.model.graph.outputs)
        self.calls = {value: call for call in choices for value in call.outputs}
        self.done: set[Call] = set()
        self.rewrites = {value: how for call in choices for value, how in call.rewrites.items()}
        self.edge: set[ir.Value] = set()
        if only:
            self.edge.update(packing.edge(graph, only) if packing else only.inputs)
            self.edge.update(value for value, _ in graph.symbols.values())
        # One kernel checks that the inputs have the shapes that the plan took them to have.
        varying = (v for v in graph.model.graph.inputs if symbols(*graph.values[v].shape))
        self.unchecked: list[ir.Value] = [] if only else list(varying)

    def _written(self, value: ir.Value) -> ir.Value:
        run_task(self.native(value))
        return self.written[value]

    def _witness(self, name: str) -> tuple[ir.Value, int]:
        value, axis = self.graph.symbols[name]
        return self._written(value), axis

    @property
    def packing_inputs(self) -> list[ir.Value]:
        """What the packer reads: the mask, and the inputs that give its two axes their sizes."""
        if self.packing is None:
            return []
        axes = sorted(symbols(self.packing.batch, self.packing.tokens))
        return [self.packing.mask, *(self.graph.symbols[name][0] for name in axes)]

    @cached_property
    def packer(self) -> Packer:
        assert self.packing is not None
        mask, opset = self.written[self.packing.mask], self.graph.model.opset_imports[""]
        parts = (self.writer, self.arithmetic, self.packing, mask, opset)
        return CardPacker(*parts, self.card) if self.card else Packer(*parts)

    def output(self, value: ir.Value) -> ir.Value:
        written, packing = self.written[value], self.packing
        if packing and self.only and (form := packing.results.get(value)):
            return self.packer.refilled(written, self.graph.values[value].tensor, form)
        if packing and not self.only and (axis := packing.outputs.get(value.name or "")):
            return self.packer.zeroed(written, self.graph.values[value].tensor, axis)
        return written

    def native(self, wanted: Wanted) -> Task:
        """Makes `written[wanted]`."""
        if wanted in self.written:
            return
        if self.card and (wanted in self.results or isinstance(wanted, Derived)):
            yield self._native_on_card(wanted)
            if wanted in self.written:
                return
        if isinstance(wanted, Derived):
            yield self._derive(wanted, wanted, None)
        elif wanted in self.calls:
            yield self._call(self.calls[wanted])
            self._unpack(wanted)
            tensor = self.graph.values[wanted].tensor
            self.written[wanted] = self.formats.get(wanted, tensor, wanted.name)
        elif wanted in self.rewrites:
            yield self._derive(self.rewrites[wanted], wanted, wanted.name)
        elif wanted in self.edge or wanted.producer() is None:
            self.written[wanted] = self._external(wanted)
        elif (self.choices or self.only) and self._is_arithmetic(wanted):
            self.written[wanted] = self.arithmetic.tensor(self.graph.values[wanted], wanted.name)
        elif (fused := self._fused_node(wanted)) is not None:
            node = fused.node
            yield from map(self.native, filter(None, fused.inputs))
            self._write(node, node.op_type, fused.inputs, node.attributes.values(), fused.outputs)
        else:
            yield self._copy(wanted)

    @cached_property
    def views(self) -> Views:
        return Views(self.graph, {*self.calls, *self.rewrites, *self.edge})

    def _native_on_card(self, wanted: Wanted) -> Task:
        """Makes `written[wanted]`, if it is a view or a recipe that `_on_card` can make."""
        value = self.views.value(wanted)
        if value and not value.is_constant:
            yield self._on_card(wanted, value.tensor)
            if self.formats.has(wanted, value.tensor):
                name = wanted.name if isinstance(wanted, ir.Value) else None
                self.written[wanted] = self.formats.get(wanted, value.tensor, name)

    def _on_card(self, key: Wanted, wanted: Tensor) -> Task:
        """Adds a constant, a view or a recipe to `formats` without a kernel of ORT's, if it can."""
        assert self.card is not None
        if self.formats.has(key, wanted):
            return
        made = None
        if (constant := self.views.constant(key, wanted)) is not None:
            made = self.writer.constant(constant)
        elif found := self.views.formula(key, wanted):
            problem, sources = found
            operands, tensors = [], []
            for source, own in zip(sources, problem.inputs, strict=True):
                yield self._provide(source, own, own)
                tensors.append(replace(own, dtype=self.formats.best(source, wanted.dtype)[0].dtype))
                operands.append(self.formats.get(source, tensors[-1]))
            made = self.card.compute(replace(problem, inputs=tuple(tensors)), operands)
        if made is not None:
            self.formats.add(key, wanted, made)

    @cached_property
    def _replaced(self) -> set[Expansion | None]:
        """The fused nodes whose work a kernel does, wholly or in part."""
        producers = (self.graph.values[value].root.producer for value in self.calls)
        return {expansion_of(node) for producer in producers if producer for node in producer.nodes}

    def _fused_node(self, wanted: ir.Value) -> Expansion | None:
        """The fused node of the upload that is put back to compute this, if one is."""
        found = None if self.only else expansion_of(wanted.producer())
        if found is None or found in self._replaced or wanted not in found.outputs:
            return None
        return found if can_be_put_back(found) else None

    def _is_arithmetic(self, wanted: ir.Value) -> bool:
        value, node = self.graph.values[wanted], wanted.producer()
        alone = node is not None and len(node.outputs) == 1 and not wanted.is_graph_output()
        return alone and value.dtype not in FLOATS and value.ranked and is_small(value)

    def _external(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
        if value in self.edge or value.is_graph_input():
            self.inputs.append(copy)
        if self.only and copy in self.inputs[-1:]:
            return describe(copy, tensor) if (tensor := self.graph.tensor(value)) else copy
        if value.const_value is not None:
            copy.const_value = value.const_value
            self.writer.initializers.append(copy)
        return copy

    def _copy(self, wanted: ir.Value) -> Task:
        node = wanted.producer()
        assert node is not None
        op_type, inputs, attributes = node.op_type, node.inputs, list(node.attributes.values())
        if op_type == "CastLike" and not node.domain and (tensor := self.graph.tensor(wanted)):
            # Its second input is there for its type alone, and may have been fused away.
            op_type, inputs = "Cast", inputs[:1]
            attributes.append(ir.AttrInt64("to", int(ir.DataType.from_numpy(tensor.dtype))))
        yield from map(self.native, reads(node) if inputs is node.inputs else filter(None, inputs))
        self._write(node, op_type, inputs, attributes, node.outputs)

    def _write(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Iterable[ir.Value | None],
        attributes: Iterable[ir.Attr],
        results: Iterable[ir.Value | None],
    ) -> None:
        outputs = []
        for result, own in zip(results, node.outputs, strict=True):
            elsewhere = result in self.edge or result in self.calls or result in self.rewrites
            if result is None or elsewhere:
                outputs.append(ir.Value(name=own.name and self.writer.name()))
            else:
                outputs.append(ir.Value(name=result.name))
                self.written[result] = outputs[-1]
        operands = [value and self.written[value] for value in inputs]
        self.writer.nodes.append(
            ir.Node(
                node.domain,
                op_type,
                operands,
                [self._with_own_bodies(attribute) for attribute in attributes],
                overload=node.overload,
                outputs=outputs,
                name=node.name,
            )
        )

    def _with_own_bodies(self, attribute: ir.Attr) -> ir.Attr:
        """A body that still read the source's values would leave a model that can't be cloned."""
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        body = attribute.as_graph().clone(allow_outer_scope_values=True)
        for node in body.all_nodes():
            for place, value in enumerate(node.inputs):
                if value is not None and value in self.written:
                    node.replace_input_with(place, self.written[value])
        return ir.AttrGraph(attribute.name, body)

    def _derive(self, recipe: Derived, key: Wanted, name: str | None) -> Task:
        operands = []
        for operand in recipe.inputs:
            if isinstance(operand, ir.Value | Derived):
                yield self.native(operand)
                operands.append(self.written[operand])
            else:
                operands.append(self.writer.constant(operand))
        attributes = dict(recipe.attributes)
        self.written[key] = self.writer.apply(recipe.op_type, *operands, name=name, **attributes)

    def _weights(self, call: Call, program: Program) -> list[ir.Value]:
        problem, candidate = call.problem, self.choices[call]
        key = (problem, candidate, call.weight_key or call)
        if key not in self.weights:
            lazy = lazy_weights(
                program, lambda: self.backend.pack(problem, candidate, call.weights())
            )
            self.weights[key] = [self.writer.constant(tensor) for tensor in lazy]
        return self.weights[key]

    def _unpack(self, value: ir.Value) -> None:
        """Adds a call's output to `formats`, if its kernel wrote the real tokens alone."""
        if not self.formats.has(value):
            call = self.calls[value]
            form = self.packed_calls[call].outputs[call.outputs.index(value)]
            assert form is not None
            tensor = self.graph.values[value].tensor
            held, packed = self.packed_formats.best(value, tensor.dtype)
            tensor = replace(tensor, dtype=held.dtype)
            self.formats.add(value, tensor, self.packer.unpack(packed, tensor, form))

    def _provide(self, key: Wanted, own: Tensor, wanted: Tensor) -> Task:
        """Adds a tensor to `formats`: in the wanted form, or in one that it is converted from."""
        if isinstance(key, ir.Value) and key in self.calls:
            yield self._call(self.calls[key])
            self._unpack(key)
            return
        if self.card:
            yield self._on_card(key, wanted)
        if not (self.formats.has(key, wanted) or self.formats.has(key, own)):
            yield self.native(key)
            tensor = self.graph.tensor(key) if isinstance(key, ir.Value) else None
            self.formats.add(key, tensor or own, self.written[key])

    def _provide_packed(self, key: Wanted, own: Tensor, form: Form) -> Task:
        """Adds a tensor's real tokens to `packed_formats`."""
        if isinstance(key, ir.Value) and key in self.calls:
            yield self._call(self.calls[key])
        if not self.packed_formats.has(key):
            yield self._provide(key, own, own)
            tensor = replace(own, dtype=self.formats.best(key, own.dtype)[0].dtype)
            packed = self.packer.pack(self.formats.get(key, tensor), tensor, form)
            self.packed_formats.add(key, self.packer.packing.packed(tensor), packed)

    def _call(self, call: Call) -> Task:
        """Writes the call's outputs, in the forms that its kernel gives them."""
        if call in self.done:
            return
        self.done.add(call)
        candidate, packed = self.choices[call], self.packed_calls.get(call)
        checked, self.unchecked = self.unchecked, []
        program, operands = self.build(call.problem, candidate), []
        for slot, own in enumerate((packed.padded if packed else call.problem).inputs):
            key, wanted = call.derived.get(slot, call.inputs[slot]), program.inputs[slot]
            form = packed.inputs[slot] if packed else None
            yield self._provide_packed(key, own, form) if form else self._provide(key, own, wanted)
            operands.append((self.packed_formats if form else self.formats).get(key, wanted))
        if len(call.problem.inputs) > len(operands):
            operands.append(self.packer.starts)
        operands += self._weights(call, program)
        outputs = self.operators.write(program, operands, candidate.kernel, checked)
        for value, output, tensor in zip(cycle(call.outputs), outputs, program.outputs):
            (self.packed_formats if packed else self.formats).add(value, tensor, output)
