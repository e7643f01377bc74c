"""What each of ONNX Runtime's fused operators computes, in standard operators.

Where the schema is silent, the meaning is that of ONNX Runtime's CPU kernel.
"""

from fuseline_planner.rewriting.fused import (
    attention,
    group_query,
    norms,
    products,
    quantised,
    rotary,
)

OPERATORS = attention.OPERATORS | group_query.OPERATORS | rotary.OPERATORS
OPERATORS |= norms.OPERATORS | products.OPERATORS | quantised.OPERATORS
