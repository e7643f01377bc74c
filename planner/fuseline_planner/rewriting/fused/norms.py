"""Norms that come with the sum before them: of a residual stream, or of embeddings."""

from functools import partial

import onnx_ir as ir

from fuseline_planner.rewriting.fused.node import FusedNode, FusedOperator, Results

_EPSILON = 1e-12  # the default of all three


def _normalised(node: FusedNode, op_type: str, total: ir.Value) -> ir.Value:
    affine = filter(None, (node["gamma"], node.optional("beta")))
    return node.apply(op_type, total, *affine, epsilon=node.attribute("epsilon", _EPSILON))


def _is_product(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and producer.op_type == "MatMul"


def skip_norm(op_type: str, node: FusedNode) -> Results:
    # The bias is added to the product that it came from, whose kernel then takes it.
    branch, stream = sorted((node["input"], node["skip"]), key=_is_product, reverse=True)
    total = node.apply("Add", node.plus(branch, node.optional("bias")), stream)
    return {0: _normalised(node, op_type, total), 3: total}


def _lengths(node: FusedNode) -> ir.Value:
    """For each row, how many entries of the mask are 1."""
    ones = node.apply("Equal", node.as_int64(node["mask"]), 1)
    counted = node.apply("Cast", ones, to=int(ir.DataType.INT32))
    return node.over_axes("ReduceSum", counted, [1], keepdims=0)


def embed_norm(node: FusedNode) -> Results:
    ids = node["input_ids"]
    positions = node.optional("position_ids") or node.count(node.extent(ids, 1))
    total = node.apply("Gather", node["word_embedding"], ids)
    if node.has("segment_ids"):
        segments = node.apply("Gather", node["segment_embedding"], node["segment_ids"])
        total = node.apply("Add", total, segments)
    total = node.apply("Add", total, node.apply("Gather", node["position_embedding"], positions))
    results = {0: _normalised(node, "LayerNormalization", total), 2: total}
    node.ignore("mask_index_type")  # it is for shape inference alone
    return results | ({1: _lengths(node)} if node.has("mask") else {})


OPERATORS = {
    "EmbedLayerNormalization": FusedOperator(
        "residual_norm",
        "input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta mask "
        "position_ids",
        embed_norm,
    ),
    "SkipLayerNormalization": FusedOperator(
        "residual_norm", "input skip gamma beta bias", partial(skip_norm, "LayerNormalization")
    ),
    "SkipSimplifiedLayerNormalization": FusedOperator(
        "residual_norm",
        "input skip gamma bias",
        partial(skip_norm, "SimplifiedLayerNormalization"),
    ),
}
