"""Remembers which node of the upload each rewritten node stands for."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

_EXPANSION, _ADDED, _SOURCE = "fuseline.expansion", "fuseline.added", "fuseline.source"
_WIDENED, _ORIGINAL = "fuseline.widened", "fuseline.original"


@dataclass(eq=False)
class Expansion:
    """A fused node that was spelled out, with what it takes to put it back."""

    node: ir.Node  # it is in no graph now, and has no inputs
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value | None, ...]  # None for one that nothing reads
    changed: bool = False  # its nodes no longer compute what it did


def copy_to_rewrite(source: ir.Model) -> ir.Model:
    """The copy shares the source's weights."""
    copy = source.clone()
    copy.meta.update(source.meta)
    copy.meta[_SOURCE] = source
    return copy


def source_of(model: ir.Model) -> ir.Model:
    """The model as it was before rewriting."""
    source: ir.Model = model.meta.get(_SOURCE, model)
    return source


def mark_expanded(nodes: Iterable[ir.Node], expansion: Expansion) -> None:
    for node in nodes:
        node.meta[_EXPANSION] = expansion


def forward(old: ir.Value, new: ir.Value, expansions: Iterable[Expansion]) -> None:
    """Tells the fused nodes that a later pass has replaced a value."""
    for each in expansions:
        each.inputs = tuple(new if value is old else value for value in each.inputs)
        each.outputs = tuple(new if value is old else value for value in each.outputs)


def can_be_put_back(expansion: Expansion) -> bool:
    """Not if a later pass has changed its meaning, or taken out a node at its edge."""
    edge = (value.producer() for value in (*expansion.inputs, *expansion.outputs) if value)
    return not expansion.changed and all(node is None or node.graph is not None for node in edge)


def mark_added(node: ir.Node) -> None:
    """The node stands for none of the upload's."""
    node.meta[_ADDED] = True


def is_added(node: ir.Node) -> bool:
    return _ADDED in node.meta


def mark_standing_for(node: ir.Node, original: ir.Node) -> None:
    """The node does the work of another, in another place or with other operands."""
    node.meta.update(original.meta)
    node.meta[_ORIGINAL] = original.meta.get(_ORIGINAL, original)


def mark_widened(node: ir.Node, narrow: ir.DataType) -> None:
    node.meta[_WIDENED] = narrow


def type_before_widening(node: ir.Node) -> ir.DataType | None:
    """The narrow type that the node names in the upload, as a Cast does."""
    return node.meta.get(_WIDENED)


def expansion_of(node: ir.Node | None) -> Expansion | None:
    return None if node is None else node.meta.get(_EXPANSION)


def uploaded(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """The nodes as the upload has them, each once."""
    origins = (
        expansion.node if (expansion := expansion_of(node)) else node.meta.get(_ORIGINAL, node)
        for node in nodes
        if not is_added(node)
    )
    return list(dict.fromkeys(origins))
