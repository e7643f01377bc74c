"""Writes decisions down as the parts of a plan."""

from collections.abc import Sequence

from fuseline_planner.contract.plan import Counts, PartitionPlan, tally
from fuseline_planner.decisions.decision import Decision, Decisions, applied
from fuseline_planner.decisions.flops import node_flops
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.decisions.precision import product_type
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.rewriting.origins import source_of, uploaded


def describe(graph: SemanticGraph, decisions: Decisions, policy: Policy) -> list[PartitionPlan]:
    owners = {node: part.id for part in decisions for node in part.nodes}

    def reads(part: Partition) -> tuple[int, ...]:
        # By the root, since a view belongs to its first reader and not to what computed it.
        producers = (graph.values[value].root.producer for value in part.inputs)
        nodes = (node for producer in producers if producer for node in producer.nodes[-1:])
        return tuple(sorted({owners[node] for node in nodes if node in owners} - {part.id}))

    flops = node_flops(graph, policy.sizes)
    return [
        _describe(part, reads(part), sum(flops[node] for node in part.nodes), made, policy)
        for part, made in decisions.items()
    ]


def _describe(
    partition: Partition, reads: tuple[int, ...], flops: int, decision: Decision, policy: Policy
) -> PartitionPlan:
    chosen = list(zip(partition.calls, decision.candidates, strict=decision.state == "applied"))
    nodes = uploaded(partition.nodes) or partition.nodes
    return PartitionPlan(
        id=partition.id,
        engine=partition.engine,
        state=decision.state,
        nodes=tuple(node.name or "" for node in nodes),
        operators=tuple(node.op_type for node in nodes),
        reads=reads,
        flops=flops,
        kernel=" + ".join(dict.fromkeys(candidate.kernel for _, candidate in chosen)) or None,
        precision=product_type(chosen, policy.backend),
        saved=tuple(value.name or "" for value in partition.saved) if chosen else (),
        workspace_bytes=max(
            (policy.workspace_bytes(call.problem, candidate) for call, candidate in chosen),
            default=0,
        ),
        deterministic=all(candidate.deterministic for _, candidate in chosen),
        timing=dict(decision.timing),
        fallback=decision.fallback,
        note=decision.note,
    )


def count(graph: SemanticGraph, decisions: Decisions, described: Sequence[PartitionPlan]) -> Counts:
    source = graph.model.graph
    external = {*source.inputs, *source.outputs, *source.initializers.values()}
    produced = {value for node in source for value in node.outputs if value.name}
    virtual = {
        value
        for part in applied(decisions)
        if not part.recomputed
        for value in produced.intersection(v for node in part.nodes for v in node.outputs)
        if value not in part.outputs
    }
    return Counts(
        source_operations=len(source_of(graph.model).graph),
        captured_operations=len(graph.operations),
        values=len(external | produced),
        external_values=len(external),
        virtual_values=len(virtual - external),
        **tally(described),
    )
