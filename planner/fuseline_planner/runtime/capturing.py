"""Decides whether a model's runs may be captured as CUDA graphs.

A replay repeats the launches of one run, with the same arguments, and does nothing on the host.
That is right only if the launches follow from the inputs' shapes alone.
"""

from fuseline_kernels import operator
from fuseline_planner.contract.errors import quoted
from fuseline_planner.runtime.sessions import AssignedNode, Session

# Exporters compute shapes with these, which ONNX Runtime leaves on the host.
_SHAPE_ARITHMETIC = """
    Add And Cast Ceil Concat Constant ConstantOfShape Div Equal Expand Floor Gather Greater Identity
    Less Max Min Mod Mul Neg Not Or Range ReduceProd Reshape Shape Size Slice Split Sqrt Squeeze Sub
    Unsqueeze Where
"""
# ONNX Runtime's kernels that take all their arguments by value, and read no result back. Among
# those left out, Concat, Split and a MatMul that broadcasts read tables from host memory that is
# freed after the run. Gemm adds its bias by a vector of ones, which any run with more rows frees.
# Conv keeps cuDNN's plan for its last shape only, and a random operator would repeat its seed.
_REPLAYABLE = """
    Abs Add And ArgMax ArgMin Cast Ceil Clip Constant ConstantOfShape Cos CumSum Div Equal Erf Exp
    Expand Flatten Floor Gather GatherElements Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Max Min Mul Neg Not
    Or Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Shape
    Sigmoid Sin Size Slice Softmax Softplus Sqrt Squeeze Sub Tanh Transpose Trilu Unsqueeze Where
"""
_ALLOWED = {"cpu": set(_SHAPE_ARITHMETIC.split()), "cuda": set(_REPLAYABLE.split())}
_CONTROL_FLOW = ("If", "Loop", "Scan")


def why_not_captured(session: Session, copies: int = 0) -> str | None:
    """`copies` counts the model's Memcpy nodes, which a session does not tell."""
    if not session.is_numeric:
        return "the model takes or gives strings, sequences or maps, which stay on the host"
    nodes = session.assigned_nodes()
    # An input that nothing reads is listed too, and only that can be if every node is ours.
    if (names := session.host_inputs) and not all(map(_is_our_launch, nodes)):
        return f"the values of the input {quoted(names[0])} are read on the host in each run"
    for node in nodes:
        if reason := _obstacle(node):
            return f"the {node.op_type} node {quoted(node.name)} {reason}"
    if names := session.host_outputs:
        return f"the output {quoted(names[0])} is computed on the host"
    if copies:
        return "each run copies values between the host and the card"
    return None


def _is_our_launch(node: AssignedNode) -> bool:
    return node.domain == operator.DOMAIN and node.provider == "cuda"


def _obstacle(node: AssignedNode) -> str | None:
    if _is_our_launch(node):
        return None
    if node.domain in ("", "ai.onnx") and node.op_type in _ALLOWED[node.provider]:
        return None
    if node.op_type in _CONTROL_FLOW:
        return "decides on the host what runs next"
    if node.provider == "cpu":
        return "runs on the host"
    return "runs on a kernel of ONNX Runtime's that is not known to be safe to replay"
