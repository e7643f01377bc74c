"""Finds a decoder's caches, token ids, mask, positions and logits, by where their values go."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, Shape, exact_div, symbol_name, symbols
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.errors import quoted
from fuseline_planner.engines.attention import attention_blocks
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import FLOATS, Derived, Value, scaled
from fuseline_planner.independence.rows import required_inputs
from fuseline_planner.independence.tokens import describe_attention

Role: TypeAlias = Literal["ids", "mask", "positions", "cache"]

ENCODER_DECODER = (
    "it is part of an encoder-decoder, and Fuseline generates with decoders alone; run it through"
    " /infer"
)
_NO_CACHE = (
    "it has no key-value cache; export it with `optimum-cli export onnx --task"
    " text-generation-with-past`"
)


class NoGeneration(Exception):
    """The message says why the model can't generate, and what to do about it."""


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one attention."""

    past: Value  # an input, (batch, groups, tokens, size)
    new: Value  # the same for the new tokens, or with the groups and the size as one last axis
    joined: tuple[Value, ...]  # the roots that hold both
    groups: int
    size: int
    factor: float  # that they are multiplied by on their way to attention


@dataclass(frozen=True)
class Layer:
    block: Block
    heads: int
    keys: Cache
    values: Cache


@dataclass(frozen=True)
class Decoder:
    graph: SemanticGraph
    layers: Sequence[Layer]
    roles: Mapping[Value, Role]  # of all the inputs that it needs
    presents: Mapping[str, str]  # for each cache's input, the output that is its next value
    ids: Value
    logits: Value
    vocabulary: int

    @cached_property
    def _inputs(self) -> dict[str, tuple[Value, Role]]:
        return {name_of(value): (value, role) for value, role in self.roles.items()}

    def feeds(
        self, tokens: Sequence[int], past: int, names: Iterable[str] | None = None
    ) -> dict[str, Array]:
        """For one sequence. The caches have the right shapes, and hold anything."""

        def feed(value: Value, role: Role) -> Array:
            if role == "cache":
                _, groups, _, size = value.shape
                assert isinstance(groups, int) and isinstance(size, int)
                return np.empty((1, groups, past, size), value.dtype)
            if role == "mask":
                return np.ones((1, past + len(tokens)), value.dtype)
            numbers = tokens if role == "ids" else range(past, past + len(tokens))
            return np.array(numbers, value.dtype, ndmin=len(value.shape))

        return {
            name: feed(*self._inputs[name]) for name in (self._inputs if names is None else names)
        }


def name_of(value: Value) -> str:
    assert isinstance(value.source, ir.Value)
    return value.source.name or ""


def find_decoder(graph: SemanticGraph, unrecognised: Sequence[str] = ()) -> Decoder:
    """`unrecognised` says why attention was nearly, but not, recognised. Raises `NoGeneration`."""
    inputs = list(required_inputs(graph).values())
    if not any(value.dtype in FLOATS and len(value.shape) > 2 for value in inputs):
        raise NoGeneration(_NO_CACHE)
    reads = _inputs_read(graph, inputs)
    if not (blocks := attention_blocks(graph).values()):
        raise NoGeneration(": ".join(["its attention was not recognised", *unrecognised[:1]]))
    behind_keys = (reads.get(block.k.root) for block in blocks)
    if any(found and all(x.dtype in FLOATS for x in found) for found in behind_keys):
        raise NoGeneration(ENCODER_DECODER)  # those keys come from no token of its own
    layers = [_layer(block, inputs) for block in blocks]
    caches = [cache for layer in layers for cache in (layer.keys, layer.values)]
    logits, vocabulary = _logits(graph)
    roles: dict[Value, Role] = {cache.past: "cache" for cache in caches}
    others = [value for value in inputs if value not in roles]
    ids = _token_ids(graph, others, reads, vocabulary)
    roles |= {value: _role(value, ids, layers[0], unrecognised) for value in others}
    presents = _presents(graph, caches)
    return Decoder(graph, layers, roles, presents, ids, logits, vocabulary)


def _inputs_read(graph: SemanticGraph, inputs: Iterable[Value]) -> dict[Value, frozenset[Value]]:
    """For each root, the inputs whose elements it depends on."""
    reads = {value: frozenset([value]) for value in inputs}
    for operation in graph.operations:
        found = frozenset[Value]().union(*(reads.get(x.root, ()) for x in operation.inputs))
        reads |= dict.fromkeys(operation.outputs, found)
    return reads


def _layer(block: Block, inputs: Sequence[Value]) -> Layer:
    keys, values = (_cache(block, place, inputs) for place in (1, 2))
    heads = exact_div(block.q.shape[0], keys.past.shape[0])
    if not isinstance(heads, int) or keys.groups != values.groups:
        raise NoGeneration(f"{describe_attention(block)} has no fixed number of heads")
    if block.score_grid or block.probability_grid:
        raise NoGeneration(
            f"{describe_attention(block)} quantises its scores; upload it with `precision: int8`"
        )
    return Layer(block, heads, keys, values)


def _before_casts(value: Value) -> tuple[Value, float]:
    """The same view of what it was cast or scaled from, and the factor."""
    factor = 1.0
    while operation := value.root.producer:
        found = (operation.inputs[0], 1.0) if operation.kind == "cast" else scaled(operation)
        if not (found and (inner := value.rebased(found[0]))):
            break
        value, factor = inner, factor * found[1]
    return value, factor


def _cache(block: Block, place: int, inputs: Sequence[Value]) -> Cache:
    """`place` is 1 for the keys and 2 for the values, as in the standard operator."""
    seen, factor = _before_casts(block.k if place == 1 else block.v)
    root, anchor, where = seen.root, block.operations[0], describe_attention(block)
    if isinstance(root.source, Derived):
        parts, axis = [anchor.attributes["operands"][place + n] for n in (3, 0)], 2
        joined = (root, *anchor.outputs[place : place + 1])
    elif root.producer and root.producer.kind == "concat" and len(root.producer.inputs) == 2:
        parts, axis, joined = list(root.producer.inputs), root.producer.attributes["axis"], (root,)
    else:
        raise NoGeneration(f"{where} does not read a cache with the new keys and values appended")
    past, rescaled = _before_casts(parts[0])
    match root.shape:
        case (batch, int(groups), tokens, int(size)) if axis == 2 and rescaled == 1:
            is_whole = past.root in inputs and past.layout == past.root.layout
            if is_whole and seen.layout == _by_head(root.shape, seen.shape, batch * groups, tokens):
                return Cache(past.root, parts[1], joined, groups, size, factor)
    raise NoGeneration(
        f"the cache of {where} is not an input of shape [batch, heads, tokens, head size]; export"
        " the"
        " model again with a recent optimum"
    )


def _by_head(cache: Shape, seen: Shape, groups: Extent, tokens: Extent) -> Layout | None:
    """A cache's layout as attention sees it, where neighbouring heads share a group."""
    members = exact_div(seen[0], groups)
    grouped = Layout.dense((groups, 1, tokens, cache[3]))
    return (
        grouped.broadcast((groups, members, tokens, cache[3])).reshaped(seen) if members else None
    )


def _logits(graph: SemanticGraph) -> tuple[Value, int]:
    outputs = [graph.values[output] for output in graph.model.graph.outputs]
    widths = {x: x.shape[2] for x in outputs if len(x.shape) == 3 and isinstance(x.shape[2], int)}
    if not widths:
        raise NoGeneration("it has no output of shape [batch, tokens, vocabulary]")
    return max(widths.items(), key=lambda pair: pair[1])


def _token_ids(
    graph: SemanticGraph,
    inputs: Sequence[Value],
    reads: Mapping[Value, frozenset[Value]],
    vocabulary: int,
) -> Value:
    """The input that indexes a table of about the vocabulary's size, as positions do not."""
    misfits: dict[Value, float] = {}
    for operation in graph.operations:
        if operation.kind == "gather" and not reads.get(operation.inputs[0].root):
            rows = operation.inputs[0].shape[operation.attributes["axis"]]
            match [*reads.get(operation.inputs[1].root, ())]:
                case [only] if only in inputs and len(only.shape) == 2 and isinstance(rows, int):
                    misfits[only] = min(misfits.get(only, math.inf), abs(rows - vocabulary))
    if not misfits:
        raise NoGeneration(
            "none of its inputs is looked up in an embedding table, as token ids are"
        )
    ids = min(misfits, key=misfits.__getitem__)
    batch, length = ids.shape
    if not symbol_name(batch) or not (length == 1 or symbol_name(length)):
        raise NoGeneration("its inputs have a fixed shape; export it with dynamic axes")
    return ids


def _role(value: Value, ids: Value, layer: Layer, unrecognised: Sequence[str]) -> Role:
    if value is ids:
        return "ids"
    if value.dtype.kind in "iu" and value.shape in (ids.shape, ids.shape[1:]):
        if "type" not in name_of(value):  # token types have the same shape, and index a table too
            return "positions"
    elif len(value.shape) == 2 and value.shape[0] == ids.shape[0] and symbols(value.shape[1]):
        return "mask"
    is_cache = value.dtype in FLOATS and len(value.shape) == len(layer.keys.past.shape)
    if is_cache and unrecognised:
        raise NoGeneration(f"some of its attention was not recognised: {unrecognised[0]}")
    raise NoGeneration(f"its input {quoted(name_of(value))} can't be made from a text")


def _presents(graph: SemanticGraph, caches: Sequence[Cache]) -> dict[str, str]:
    """Each is the nearest output behind a cache, which no product stands before."""
    joined = {root: cache for cache in caches for root in cache.joined}
    presents = {}
    for output in graph.model.graph.outputs:
        pending, seen = [graph.values[output].root], set()
        while pending:
            if cache := joined.get(root := pending.pop()):
                presents[name_of(cache.past)] = output.name or ""
            elif root.producer and root not in seen:
                seen.add(root)
                if root.producer.kind not in ("matmul", "attention"):
                    pending += (operand.root for operand in root.producer.inputs)
    for cache in caches:
        if name_of(cache.past) not in presents:
            raise NoGeneration(
                f"no output holds the updated key-value cache for {quoted(name_of(cache.past))}"
            )
    return presents
