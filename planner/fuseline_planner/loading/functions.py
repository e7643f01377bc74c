"""A file's own functions: which node calls which, and the calls that can't be expanded."""

from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

import onnx

from fuseline_planner.contract.errors import ModelError, UnsupportedModel, quoted
from fuseline_planner.loading.walk import all_nodes, bodies_in, nested

FunctionId: TypeAlias = tuple[str, str, str]  # domain, name, overload
Functions: TypeAlias = dict[FunctionId, onnx.FunctionProto]


def callee(node: onnx.NodeProto) -> FunctionId:
    return _identify(node.domain, node.op_type, node.overload)


def functions_of(model: onnx.ModelProto) -> Functions:
    """Each comes after those that it calls. Raises a `ModelError` if there is no such order."""
    functions: Functions = {}
    for function in model.functions:
        key = _identify(function.domain, function.name, function.overload)
        if key in functions:
            raise ModelError(f"the model defines the function {quoted(function.name)} twice")
        functions[key] = function
    if functions:
        _refuse_graphs_as_arguments(model, functions)
    calls = {
        key: [callee(node) for node, _ in nested(function.node) if callee(node) in functions]
        for key, function in functions.items()
    }
    try:
        return {key: functions[key] for key in TopologicalSorter(calls).static_order()}
    except CycleError as error:
        _, name, _ = error.args[1][0]
        raise UnsupportedModel(
            f"the function {quoted(name)} is recursive, which ONNX forbids; write it as a Loop"
        ) from None


def _identify(domain: str, name: str, overload: str) -> FunctionId:
    return "" if domain == "ai.onnx" else domain, name, overload


def _refuse_graphs_as_arguments(model: onnx.ModelProto, functions: Functions) -> None:
    """They would hide from the count of nodes, and from the search for recursion."""
    arguments = [(function.name, function.attribute_proto) for function in functions.values()]
    arguments += [(n.op_type, n.attribute) for n in all_nodes(model) if callee(n) in functions]
    for name, attributes in arguments:
        if list(bodies_in(attributes)):
            raise UnsupportedModel(
                f"the function {quoted(name)} takes a graph as an attribute;"
                " inline it first, with onnx.inliner"
            )
