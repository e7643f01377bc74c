"""Reports where ONNX Runtime runs a built model's nodes, and the copies that follow from that."""

import tempfile
from pathlib import Path

import onnx

from fuseline_planner.contract.plan import Placement
from fuseline_planner.loading.walk import bodies_in, nested
from fuseline_planner.runtime.capturing import why_not_captured
from fuseline_planner.runtime.sessions import Session, SessionSettings

_TO_CARD, _TO_HOST = "MemcpyFromHost", "MemcpyToHost"


def placement_of(path: Path, settings: SessionSettings) -> Placement:
    # ONNX Runtime's record of assignments lacks the copies, which only its optimised graph has.
    with tempfile.TemporaryDirectory(prefix="fuseline-") as folder:
        saved = Path(folder, "optimised.onnx")
        session = Session(path, settings, our_kernels=True, save_as=saved)
        written, optimised = (onnx.load(p, load_external_data=False).graph for p in (path, saved))
    nodes = [node for node, _ in nested(optimised.node)]
    sent = {node.input[0] for node in nodes if node.op_type == _TO_CARD}
    # The record is made midway through optimising, so it names nodes of either graph.
    free = _shape_arithmetic(written) | _shape_arithmetic(optimised)
    free -= {node.name for node in nodes if not sent.isdisjoint(node.output)}
    on_host = (node.name for node in session.assigned_nodes() if node.provider == "cpu")
    copies = sum(node.op_type in (_TO_CARD, _TO_HOST) for node in nodes)
    reason = why_not_captured(session, copies)
    return Placement(
        host_nodes=tuple(name for name in on_host if name not in free),
        copies=copies,
        cuda_graphs=reason is None,
        reason=reason,
    )


def _shape_arithmetic(graph: onnx.GraphProto, outer_data: frozenset[str] = frozenset()) -> set[str]:
    """The nodes whose results follow from shapes and constants, whatever the inputs hold."""
    constants = {tensor.name for tensor in graph.initializer}
    data = {*outer_data, *(port.name for port in graph.input)} - constants
    names = set()
    for node in graph.node:
        bodies = list(bodies_in(node.attribute))
        for body in bodies:
            names |= _shape_arithmetic(body, frozenset(data))
        if node.op_type in ("Shape", "Size") or (data.isdisjoint(node.input) and not bodies):
            names.add(node.name)
        else:
            data.update(filter(None, node.output))
    return names
