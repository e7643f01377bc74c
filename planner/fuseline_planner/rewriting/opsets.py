"""Facts about ONNX opsets, for the stages that read or write standard operators."""

OLDEST_OPSET = 11  # the nodes of an older model are neither expanded nor fused

_AXES_AS_INPUT_SINCE = {
    "ReduceL2": 18,
    "ReduceMax": 18,
    "ReduceMin": 18,
    "ReduceSum": 13,
    "Unsqueeze": 13,
}


def takes_axes_as_input(op_type: str, opset: int) -> bool:
    """Whether the operator's `axes` is an input in this opset. In older ones it is an attribute."""
    return opset >= _AXES_AS_INPUT_SINCE[op_type]
