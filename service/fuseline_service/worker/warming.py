"""Inputs for a worker's first run, which pays for what ONNX Runtime and CUDA set up lazily."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fuseline_planner.contract.plan import Shapes
from fuseline_planner.contract.signature import Signature
from fuseline_service.tensors.raw_codec import Array, TensorHeader, dtype_of


def warm_up_headers(signature: Signature, verified: Sequence[Shapes]) -> list[TensorHeader]:
    """The smallest shapes with any data that the model is known to run on; else free axes are 1."""
    sizes = [(sum(map(math.prod, shapes.values())), shapes) for shapes in verified]
    known = min(sizes, key=lambda each: each[0] or math.inf)[1] if sizes else {}
    headers = []
    for port in signature.inputs:
        if not port.optional and port.datatype not in ("SEQUENCE", "MAP"):
            least = tuple(n if isinstance(n, int) and n >= 0 else 1 for n in port.shape or ())
            headers.append(TensorHeader(port.name, port.datatype, known.get(port.name, least)))
    return headers


def warm_up_inputs(
    headers: Sequence[TensorHeader], sample: Mapping[str, ArrayLike]
) -> dict[str, Array]:
    """The sample's values, or else ones, which as masks hide nothing and as divisors are safe."""
    inputs = {}
    for header in headers:
        dtype = dtype_of(header.datatype)
        if header.name in sample:
            inputs[header.name] = np.asarray(sample[header.name]).astype(dtype)
        else:
            inputs[header.name] = np.full(header.shape, "1" if dtype.hasobject else 1, dtype)
    return inputs
