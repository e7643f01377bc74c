"""Tells whether a worker may be given a model's files as hard links into the store.

Links cost no disk, and workers that map one file share its memory. But ONNX Runtime runs ONNX's
checker on the attributes and subgraphs of nodes, and that refuses a data file with a second link.
"""

from collections.abc import Iterable
from pathlib import Path

import onnx

from fuseline_planner.loading.walk import all_tensors


def linkable(model: Path) -> bool:
    """True if only initializers of the main graph lie in data files. The model is a valid one."""
    if all(path == model for path in model.parent.iterdir()):
        return True  # it has no data file, and may be large to parse
    proto = onnx.load_model_from_string(model.read_bytes())
    return _count_external(all_tensors(proto)) == _count_external(proto.graph.initializer)


def _count_external(tensors: Iterable[onnx.TensorProto]) -> int:
    return sum(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors)
