"""Attention and QAttention, which hold their projections, and MultiHeadAttention."""

from itertools import accumulate

import onnx_ir as ir

from fuseline_kernels.extents import Extent
from fuseline_planner.rewriting.fused import heads
from fuseline_planner.rewriting.fused.node import FusedNode, FusedOperator, Results, require
from fuseline_planner.rewriting.fused.quantised import integer_product


def _kept_keys(node: FusedNode, name: str, batch: Extent, count: ir.Value) -> ir.Value:
    """Which keys the mask shows, over (batch, 1, queries or 1, keys)."""
    apply, mask, shape = node.apply, node.as_int64(node[name]), node.tensor(name).shape
    if len(shape) in (2, 3):
        return node.unsqueeze(apply("Less", 0, mask), *((1, 2) if len(shape) == 2 else (1,)))
    require(shape in ((batch,), (2 * batch,)), f"no kernel supports a {name} of this shape")
    keys = node.count(count)
    if shape == (batch,):  # how many keys each row has
        return apply("Less", keys, node.unsqueeze(mask, 1, 2, 3))
    bounds = apply("Reshape", mask, [2, -1, 1, 1, 1])
    end, start = apply("Gather", bounds, 0), apply("Gather", bounds, 1)
    return apply("And", apply("Less", keys, end), apply("Not", apply("Less", keys, start)))


def _masked(
    node: FusedNode,
    scores: ir.Value,
    mask: str,
    batch: Extent,
    queries: ir.Value,
    keys: ir.Value,
    past: ir.Value | None,
) -> ir.Value:
    fill = max(node.attribute("mask_filter_value", -10000.0), node.lowest)
    if node.has(mask):
        padding = node.apply("Where", _kept_keys(node, mask, batch, keys), 0.0, fill)
        scores = node.apply("Add", scores, padding)
    scores = node.plus(scores, node.optional("attention_bias"))
    if node.attribute("unidirectional"):
        seen = heads.is_not_later(node, queries, keys, 0 if past is None else node.extent(past, 2))
        scores = node.apply("Where", seen, scores, node.lowest)
    return scores


def attention(node: FusedNode) -> Results:
    product = node.apply("MatMul", node["input"], node["weights"])
    return _attend(node, node.plus(product, node.optional("bias")), node.width("weights"))


def quantised_attention(node: FusedNode) -> Results:
    rows = node["input"], node["input_scale"], node.optional("input_zero_point")
    return _attend(node, integer_product(node, *rows), node.width("B"))


def _attend(node: FusedNode, projected: ir.Value, total: int) -> Results:
    count = node.attribute("num_heads")
    widths = list(node.attribute("qkv_hidden_sizes", None) or [total // 3] * 3)
    require(len(widths) == 3 and sum(widths) == total, "its weights do not split into Q, K and V")
    sizes = [heads.head_size(width, count) for width in widths]
    q, k, v = (
        heads.split_heads(node, node.cut(projected, 2, start, width), count, size)
        for start, width, size in zip(accumulate(widths, initial=0), widths, sizes, strict=False)
    )
    past_k = past_v = None
    if past := node.optional("past"):
        past_k, past_v = node.apply("Gather", past, 0), node.apply("Gather", past, 1)
    k, v = heads.after(node, past_k, k), heads.after(node, past_v, v)

    batch = node.tensor("input").shape[0]
    scores = heads.scaled_scores(node, q, k, sizes[0])
    queries = node.extent(node["input"], 1)
    keys = queries if past_k is None else node.extent(k, 2)
    scores = _masked(node, scores, "mask_index", batch, queries, keys, past_k)
    results = {0: heads.weighted_values(node, scores, v, widths[2])}
    if node.is_used(1):
        results[1] = node.apply("Concat", node.unsqueeze(k, 0), node.unsqueeze(v, 0), axis=0)
    return results


def _operands(node: FusedNode, count: int) -> list[tuple[ir.Value, int]]:
    """Q, K and V by head, each with its head size."""
    found: list[tuple[ir.Value, int]] = []
    start = 0  # in the bias
    for name in ("query", "key", "value"):
        if not node.has(name) and node.rank("key" if node.has("key") else "query") == 5:
            break  # it was packed with the one before
        x, rank, width = node[name], node.rank(name), node.width(name)
        if rank == 5:  # (batch, tokens, heads, 3 or 2, size)
            require(not node.has("bias"), "no kernel adds its bias to packed heads")
            parts = (node.apply("Gather", x, i, axis=3) for i in range(3 - len(found)))
            found += [(node.apply("Transpose", part, perm=[0, 2, 1, 3]), width) for part in parts]
        elif rank == 4:  # the cached keys of cross-attention, to which no bias is added
            found.append((x, width))
        else:
            bias = node.optional("bias")
            x = node.plus(x, bias and node.cut(bias, 0, start, width))
            size = heads.head_size(width, count)
            found.append((heads.split_heads(node, x, count, size), size))
            start += width
    return found


def multi_head_attention(node: FusedNode) -> Results:
    count = node.attribute("num_heads")
    for name in filter(node.has, ("query", "key", "value")):
        require(node.rank(name) in (3, 4, 5), f"its {name} has too few or too many axes")
    if node.attribute("unidirectional") and node.has("key"):
        # Where the diagonal lies then differs between ONNX Runtime's own providers.
        keys = node.tensor("key").shape[2 if node.rank("key") == 4 else 1]
        queries = node.tensor("query").shape[1]
        require(keys == queries, "it is causal, and may have more or fewer new keys than queries")
    (q, size), (k, _), (v, value_size) = _operands(node, count)
    past_k, past_v = node.optional("past_key"), node.optional("past_value")
    k, v = heads.after(node, past_k, k), heads.after(node, past_v, v)

    batch = node.tensor("query").shape[0]
    scores = heads.scaled_scores(node, q, k, size)
    lengths = node.extent(q, 2), node.extent(k, 2)
    scores = _masked(node, scores, "key_padding_mask", batch, *lengths, past_k)
    results = {0: heads.weighted_values(node, scores, v, count * value_size)}
    by_head_already = node.has("key") and node.rank("key") == 4
    return results if by_head_already else results | {1: k, 2: v}


OPERATORS = {
    "Attention": FusedOperator(
        "attention",
        "input weights bias mask_index past attention_bias past_sequence_length",
        attention,
    ),
    "MultiHeadAttention": FusedOperator(
        "attention",
        "query key value bias key_padding_mask attention_bias past_key past_value "
        "past_sequence_length cache_indirection",
        multi_head_attention,
    ),
    "QAttention": FusedOperator(
        "attention",
        "input B bias input_scale b_scale mask_index input_zero_point b_zero_point past",
        quantised_attention,
    ),
}
