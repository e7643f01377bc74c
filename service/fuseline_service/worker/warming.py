"""Inputs for a worker's first run, which pays for what ONNX Runtime and CUDA set up lazily."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fuseline_planner.contract.plan import Shapes
from fuseline_planner.contract.signature import Signature
from fuseline_service.tensors.raw_codec import Array, Layout, dtype_of


def warm_up_layouts(signature: Signature, verified: Sequence[Shapes]) -> list[Layout]:
    """The smallest shapes with any data that the model is known to run on; else free axes are 1."""
    sizes = [(sum(map(math.prod, shapes.values())), shapes) for shapes in verified]
    known = min(sizes, key=lambda each: each[0] or math.inf)[1] if sizes else {}
    layouts = []
    for port in signature.inputs:
        if not port.optional and port.datatype not in ("SEQUENCE", "MAP"):
            least = tuple(n if isinstance(n, int) and n >= 0 else 1 for n in port.shape or ())
            layouts.append(Layout(port.name, port.datatype, known.get(port.name, least)))
    return layouts


def warm_up_inputs(layouts: Sequence[Layout], sample: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """The sample's values, or else ones, which as masks hide nothing and as divisors are safe."""
    inputs = {}
    for layout in layouts:
        dtype = dtype_of(layout.datatype)
        if layout.name in sample:
            inputs[layout.name] = np.asarray(sample[layout.name]).astype(dtype)
        else:
            inputs[layout.name] = np.full(layout.shape, "1" if dtype.hasobject else 1, dtype)
    return inputs
