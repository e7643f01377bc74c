"""GroupQueryAttention: causal attention over a cache in which each row has its own length.

    past buffer    | the row's past | unused |
    keys read      | the row's past | unused | new |        a mask hides the unused part
    present        | the row's past | new | zeros |

Attention reads the plain concatenation, so its mask stays key padding under a diagonal.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from fuseline_planner.rewriting.fused import heads
from fuseline_planner.rewriting.fused.node import FusedNode, FusedOperator, Results, require
from fuseline_planner.rewriting.fused.rotary import Rotation


@dataclass(frozen=True)
class _Lengths:
    new: ir.Value  # scalars
    buffer: ir.Value
    keys: ir.Value  # that are read
    longest: ir.Value
    past: ir.Value  # (batch, 1), for each row
    total: ir.Value
    positions: ir.Value  # (batch, new), of the new tokens


def _lengths(node: FusedNode) -> _Lengths:
    apply, new = node.apply, node.extent(node["query"], 1)
    longest = apply("Reshape", node.as_int64(node["total_sequence_length"]), [])
    total = apply("Add", apply("Reshape", node.as_int64(node["seqlens_k"]), [-1, 1]), 1)
    # A first prompt has no past, and may be padded on the right. Later tokens are never padded.
    past = apply("Where", apply("Equal", longest, new), 0, apply("Sub", total, new))
    cache = node.optional("past_key")
    buffer = apply("Identity", 0) if cache is None else node.extent(cache, 2)
    keys, positions = apply("Add", buffer, new), apply("Add", past, node.count(new))
    return _Lengths(new, buffer, keys, longest, past, total, positions)


def _new_tokens(node: FusedNode, counts: tuple[int, int, int]) -> tuple[list[ir.Value], int]:
    """Q, K and V by head, and the head size."""
    if node.has("key"):
        size = heads.head_size(node.width("query"), counts[0])
        flat = [node["query"], node["key"], node["value"]]
    else:
        size = heads.head_size(node.width("query"), sum(counts))
        starts = (0, counts[0], counts[0] + counts[1])
        spans = zip(starts, counts, strict=True)
        flat = [node.cut(node["query"], 2, start * size, count * size) for start, count in spans]
    return [heads.split_heads(node, *pair, size) for pair in zip(flat, counts, strict=True)], size


def _normalised(node: FusedNode, x: ir.Value, which: str) -> ir.Value:
    """Each head of Q or K alone, as in Qwen3."""
    epsilon = node.attribute(f"{which}_norm_epsilon", node.attribute("qk_norm_epsilon", 1e-6))
    if (weight := node.optional(f"{which}_norm_weight")) is None:
        return x
    return node.apply("SimplifiedLayerNormalization", x, weight, epsilon=epsilon)


def _kept_keys(node: FusedNode, lengths: _Lengths) -> ir.Value:
    """Over (batch, 1, queries or 1, keys read)."""
    apply = node.apply
    keys = node.count(lengths.keys)
    is_past = apply("Less", keys, lengths.buffer)
    unused = apply("Sub", lengths.buffer, lengths.past)
    positions = apply("Where", is_past, keys, apply("Sub", keys, unused))
    filled = apply("Less", positions, apply("Where", is_past, lengths.past, lengths.total))
    kept = node.unsqueeze(filled, 1, 2)
    if (window := node.attribute("local_window_size", -1)) < 0:
        return kept
    require(window > 0, "its local_window_size is 0")
    before = node.unsqueeze(apply("Sub", lengths.positions, window), 1, 3)
    return apply("And", kept, apply("Less", before, node.unsqueeze(positions, 1, 2)))


def _repeated(node: FusedNode, x: ir.Value, groups: int, count: int, size: int) -> ir.Value:
    if groups == count:
        return x
    copies = node.apply("Expand", node.unsqueeze(x, 2), [1, 1, count // groups, 1, 1])
    return node.apply("Reshape", copies, [0, count, -1, size])


def _present(node: FusedNode, lengths: _Lengths, groups: int, size: int, x: ir.Value) -> ir.Value:
    """The keys or the values that were read, without the unused part of the buffer."""
    apply = node.apply
    slots = node.count(apply("Max", lengths.longest, lengths.buffer))
    skipped = apply("Add", slots, apply("Sub", lengths.buffer, lengths.past))
    sources = apply("Where", apply("Less", slots, lengths.past), slots, skipped)
    filled = apply("Less", slots, apply("Add", lengths.past, lengths.new))
    sources = node.unsqueeze(apply("Where", filled, sources, lengths.buffer), 1)
    all_heads = node.count(apply("Mul", node.extent(node["query"], 0), groups))
    starts = apply("Mul", apply("Reshape", all_heads, [-1, groups, 1]), lengths.keys)
    rows = apply("Gather", apply("Reshape", x, [-1, size]), apply("Add", starts, sources))
    kind = ir.DataType.from_numpy(node.tensor("query").dtype)
    return apply("Mul", rows, apply("Cast", node.unsqueeze(filled, 1, 3), to=int(kind)))


def group_query_attention(node: FusedNode) -> Results:
    node.require_opset(12)
    count, groups = node.attribute("num_heads"), node.attribute("kv_num_heads")
    require(groups > 0 and count % groups == 0, "num_heads is not a multiple of kv_num_heads")
    require(node.attribute("causal", 1), "no kernel supports it without a causal mask")
    (q, k, v), size = _new_tokens(node, (count, groups, groups))
    q, k = _normalised(node, q, "q"), _normalised(node, k, "k")
    lengths = _lengths(node)
    interleaved = node.attribute("rotary_interleaved")
    if node.attribute("do_rotary"):
        rotation = Rotation.at(node, lengths.positions, 1, interleaved)
        q, k = rotation.turn(q, size), rotation.turn(k, size)
    node.ignore("cos_cache", "sin_cache")
    k = heads.after(node, node.optional("past_key"), k)
    v = heads.after(node, node.optional("past_value"), v)

    scores = heads.scaled_scores(node, q, _repeated(node, k, groups, count, size), size)
    earlier = heads.is_not_later(node, lengths.new, lengths.keys, lengths.buffer)
    seen = node.apply("And", _kept_keys(node, lengths), earlier)
    scores = node.apply("Where", seen, scores, -math.inf)
    values = _repeated(node, v, groups, count, size)
    # A prompt's padding may have no key in its window, and then gets zeros.
    windowed = node.attribute("local_window_size", -1) > 0
    results = {0: heads.weighted_values(node, scores, values, count * size, zeroes_nan=windowed)}
    if node.is_used(1) or node.is_used(2):
        results[1], results[2] = (_present(node, lengths, groups, size, x) for x in (k, v))
    return results


OPERATORS = {
    "GroupQueryAttention": FusedOperator(
        "attention",
        "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache "
        "position_ids attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight "
        "query_seqlens",
        group_query_attention,
    )
}
