"""The engines, one to a file, in the order in which they claim operations."""

from fuseline_planner.engines import (
    attention,
    convolution,
    elementwise,
    gated_ffn,
    grouped_moe,
    linear_epilogue,
    qkv_projection,
    residual_norm,
    vision_preprocess,
)

ENGINES = (
    grouped_moe.ENGINE,
    attention.ENGINE,
    gated_ffn.ENGINE,
    qkv_projection.ENGINE,
    vision_preprocess.ENGINE,
    convolution.ENGINE,
    residual_norm.ENGINE,
    linear_epilogue.ENGINE,
    elementwise.ENGINE,
)
