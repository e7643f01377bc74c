"""Follows one axis from the inputs to the outputs, for as long as no operation mixes along it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from fuseline_kernels.extents import Extent, exact_div, symbols
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.independence import places
from fuseline_planner.independence.flows import Flow, Labelled, flow_of

# Operators whose trouble deserves its own words.
_KNOWN_TROUBLE = {
    "DynamicQuantizeLinear": "quantises by the range of its whole input",
    "NonZero": "lists positions from its whole input",
}


class Lost(Exception):
    """Elements at one position along the axis may depend on those at another."""


@dataclass(frozen=True)
class Course:
    """Where the axis runs in an operation: along a labelled axis, `steps` elements at a time."""

    label: Hashable
    steps: Extent


class Follower:
    """A root that is in neither `places` nor `lost` has nothing to do with the axis."""

    noun: ClassVar[str]  # what the axis counts
    outermost: ClassVar[bool]  # where it probably is, in an axis that it was merged into
    may_count: ClassVar[bool]  # whether a result may depend on its own position along the axis

    def __init__(self, graph: SemanticGraph, axis: Extent, inputs: Mapping[Value, Extent]) -> None:
        self.graph, self.axis = graph, axis
        self.places = dict(inputs)
        self.lost: dict[Value, str] = {}
        self._varying = symbols(axis)  # and the extents that only a lost value can tell

    def run(self) -> None:
        for operation in self.graph.operations:
            try:
                self.step(operation)
            except Lost as loss:
                self.lose(operation, str(loss))

    def lose(self, operation: Operation, reason: str) -> None:
        self.lost |= dict.fromkeys(operation.outputs, reason)
        named = symbols(*(extent for result in operation.outputs for extent in result.shape))
        self._varying |= {n for n in named if not self.graph.symbols[n][0].is_graph_input()}

    def step(self, operation: Operation) -> None:
        if not any(map(self.is_touched, (*operation.inputs, *operation.outputs))):
            return
        if (flow := flow_of(self.graph, operation)) is None:
            for operand in operation.inputs:
                self.inherit(operand)
            trouble = _KNOWN_TROUBLE.get(
                operation.nodes[-1].op_type, "is not one we can see through"
            )
            raise Lost(f"{describe(operation)} {trouble}")
        self.advance(flow, operation)

    def advance(self, flow: Flow, operation: Operation) -> None:
        course = self.course(flow, operation)
        for result in flow.results:
            place = self._place(result, course)
            found = None if place is None else places.split(result.value.layout, self.axis, place)
            if found and not self._varying & symbols(found[0], found[1].size):
                self.places[result.value.root] = found[0]
        for value in operation.outputs:
            if value not in self.places and (course or self.is_touched(value)):
                self.lost[value] = self._mixing(operation)

    def course(self, flow: Flow, operation: Operation) -> Course | None:
        """The one course that all operands take or are indifferent to."""
        for operand in flow.operands:
            self.inherit(operand.value)
        found = [(operand, self.place(operand.value, operation)) for operand in flow.operands]
        courses = {self._course(operand, place) for operand, place in found if place is not None}
        if None in courses or len(courses) > 1:
            raise Lost(self._mixing(operation))
        course = courses.pop() if courses else self._likely_course(flow.results[0])
        for operand, place in found:
            if place is None and not self.is_indifferent(operand, course):
                raise Lost(f"{describe(operation)} depends on the number or order of {self.noun}")
        return course

    def inherit(self, value: Value) -> None:
        if reason := self.lost.get(value.root):
            raise Lost(reason)

    def place(self, value: Value, reader: Operation | None) -> Extent | None:
        """The axis's place in a view; None if its root does not carry the axis."""
        if (root_place := self.places.get(value.root)) is None:
            return None
        if (place := places.carried(value.layout, self.axis, root_place, value.root.size)) is None:
            who = describe(reader) if reader else "an output"
            raise Lost(f"{who} takes only some of {self.noun}, or takes them in another order")
        return place

    def is_touched(self, value: Value) -> bool:
        root = value.root
        if root in self.places or root in self.lost:
            return True
        return bool(self._varying & (places.mentions(_addresses(value)) | _contents(value)))

    def is_indifferent(self, operand: Labelled, course: Course | None) -> bool:
        """Whether an operand that does not carry the axis is the same, however long that is."""
        value, place = operand.value, self._place(operand, course)
        if value.root in self.places:  # `place` has let it pass
            return True
        layout = _addresses(value)
        if place is not None:
            found = places.split(layout, self.axis, place)
            if found is None or symbols(found[0]) or (found[0] != 0 and not self.may_count):
                return False
            layout = found[1]
        elif (
            course
            and dict(zip(operand.labels, operand.shape, strict=True)).get(course.label, 1) != 1
        ):
            return False  # a longer table, of which each position reads its own part
        return not self._varying & (places.mentions(layout) | _contents(value))

    def _course(self, tensor: Labelled, place: Extent) -> Course | None:
        for number, (extent, label) in enumerate(zip(tensor.shape, tensor.labels, strict=True)):
            steps = exact_div(place, places.place_of(tensor.shape, number))
            if steps is not None and exact_div(extent, self.axis * steps) is not None:
                return None if label is None else Course(label, steps)
        return None

    def _likely_course(self, result: Labelled) -> Course | None:
        """Where no operand carries the axis, any place will do that all of them are alike along."""
        likely = places.likely_places(result.value.shape, self.axis, outermost=self.outermost)
        return next(filter(None, (self._course(result, place) for place in likely)), None)

    def _place(self, tensor: Labelled, course: Course | None) -> Extent | None:
        if course is None or course.label not in tensor.labels:
            return None
        number = tensor.labels.index(course.label)
        if exact_div(tensor.shape[number], self.axis * course.steps) is None:
            return None
        return course.steps * places.place_of(tensor.shape, number)

    def _mixing(self, operation: Operation) -> str:
        return f"{describe(operation)} works across {self.noun}"


def describe(operation: Operation) -> str:
    return f"{operation.nodes[-1].op_type} '{operation.name}'"


def _addresses(value: Value) -> Layout:
    """A ramp's elements are its addresses, so one test of a layout serves ramps and tables."""
    return (value.root.ramp and ramps.ramp_of(value)) or value.layout


def _contents(value: Value) -> set[str]:
    """The symbols that its elements are computed from, where its layout does not show them."""
    root = value.root
    if root.symbolic:
        return symbols(*(value if value.is_known else root).array().flat)
    return places.mentions(root.ramp) if root.ramp and not ramps.ramp_of(value) else set()
