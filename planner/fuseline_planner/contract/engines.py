"""The one list of engines, in the order in which they claim operations.

Each has a module of its name in `fuseline_planner.engines`.
"""

ENGINE_NAMES = (
    "grouped_moe",
    "attention",
    "gated_ffn",
    "qkv_projection",
    "vision_preprocess",
    "convolution",
    "residual_norm",
    "linear_epilogue",
    "pooling",
    "elementwise",
)
