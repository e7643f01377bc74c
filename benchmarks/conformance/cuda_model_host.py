"""Runs a whole lowered model under the test host, where ORT has no CUDA provider to run it.

The model must be our nodes, views of their tensors, and arithmetic on sizes.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from benchmarks.conformance.cuda_host import Operator, Value, api
from fuseline_kernels import operator

_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
_SIZES = {"Shape", "Size"}


class NeedsOrt(Exception):
    pass


def _is_on_card(value):
    """A tensor on the card is a handle, and one on the host is an array."""
    return type(value) is int


class HostedModel:
    """Its weights and its operators last until the card is closed."""

    def __init__(self, path, card):
        model = onnx.load(path)
        self.graph, self.card = model.graph, card
        self.opsets = {each.domain: each.version for each in model.opset_import}
        self.constants = {each.name: numpy_helper.to_array(each) for each in self.graph.initializer}
        ours = [node for node in self.graph.node if node.domain == operator.DOMAIN]
        read = {name for node in ours for name in node.input} & self.constants.keys()
        self.weights = {name: card.upload(self.constants[name]) for name in read}
        described = (*self.graph.value_info, *self.graph.output)
        types = {each.name: each.type.tensor_type.elem_type for each in described}
        self.operators = {node.output[0]: self._operator(node, types) for node in ours}

    def _operator(self, node, types):
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        attributes["bytes"] = numpy_helper.to_array(attributes["bytes"])
        output_types = [helper.tensor_dtype_to_np_dtype(types[name]) for name in node.output]
        return Operator(self.card, attributes, len(node.input), output_types)


class Request:
    """A model's run on inputs of one shape. It is started at once, and can be repeated in place."""

    def __init__(self, model, feeds):
        self._model, self._card = model, model.card
        self._values = model.constants | {n: self._card.upload(a) for n, a in feeds.items()}
        self.runs = []  # of our nodes, each with its node's name
        for node in model.graph.node:
            results = self._start(node) if node.domain == operator.DOMAIN else self._evaluate(node)
            self._values.update(zip(node.output, results, strict=True))

    def _start(self, node):
        inputs = [self._model.weights.get(name, self._values[name]) for name in node.input]
        inputs = [x if _is_on_card(x) else self._card.upload(np.asarray(x)) for x in inputs]
        run = self._model.operators[node.output[0]].start(inputs)
        self.runs.append((node.name, run))
        return run.results

    def _evaluate(self, node):
        """On the host. A tensor that is on the card takes part with its shape alone."""
        inputs = {name: self._values[name] for name in node.input if name}
        on_card = {name: api().objects[x] for name, x in inputs.items() if _is_on_card(x)}
        if on_card and (node.op_type not in _VIEWS | _SIZES or list(on_card) != node.input[:1]):
            raise NeedsOrt(f"the plan leaves {node.op_type} '{node.name}' to ONNX Runtime")
        inputs |= {name: np.empty(value.shape, value.dtype) for name, value in on_card.items()}
        results = ReferenceEvaluator(node, opsets=self._model.opsets).run(None, inputs)
        if not on_card or node.op_type in _SIZES:
            return results
        (value,), (view,) = on_card.values(), results
        return [api().handle(Value(value.dtype, view.shape, value.address))]

    def feed(self, feeds):
        """Other inputs of the same shapes, for the next run."""
        self._card.wait()
        for name, array in feeds.items():
            self._card.write(api().objects[self._values[name]].address, array)

    def run(self):
        """Launches each node by itself, and waits."""
        for _, run in self.runs:
            run.compute()
        self._card.wait()

    def captured(self):
        """A function that does the same from a CUDA graph."""
        return self._card.captured(run for _, run in self.runs)

    def outputs(self):
        self._card.wait()
        values = {port.name: self._values[port.name] for port in self._model.graph.output}
        return {n: self._card.download(x) if _is_on_card(x) else x for n, x in values.items()}
