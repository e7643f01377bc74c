"""The types and shapes that the ai.onnx.ml operators give, which shape inference does not know."""

import numpy as np
import onnx_ir as ir

from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules.site import Site
from fuseline_planner.graph.values import UNKNOWN, Value

_FLOAT, _LABEL = np.dtype(np.float32), np.dtype(np.int64)


def results(site: Site) -> list[Value] | None:
    """Strings and maps have a shape here, though no type that a kernel could read."""
    node, x = site.node, site.optional(0)
    if x is None:
        return None
    if (node.domain, node.op_type) == ("ai.onnx.ml", "ArrayFeatureExtractor"):
        return _extracted(site)
    if not x.ranked:
        return None
    if (node.domain, node.op_type, x.dtype) == ("", "Cast", UNKNOWN):
        to_strings = site.attribute("to") == ir.DataType.STRING
        return [Value(None, UNKNOWN, Layout.dense(x.shape))] if to_strings else None
    return _by_sample(site, x) if node.domain == "ai.onnx.ml" and len(x.shape) == 2 else None


def _extracted(site: Site) -> list[Value] | None:
    x, indices = site[0], site.optional(1)
    stored = x.source.const_value if isinstance(x.source, ir.Value) else None
    is_list = stored is not None and len(stored.shape) == 1  # of strings, which have no shape here
    if not ((x.shape or is_list) and indices and indices.ranked):
        return None
    return [Value(None, x.dtype, Layout.dense((*(x.shape[:-1] or (1,)), indices.size)))]


def _by_sample(site: Site, x: Value) -> list[Value] | None:
    """For a matrix with one sample in each row."""
    node = site.node

    def scores() -> Value:
        classes = site.symbols.fresh(node.outputs[-1], 1)
        return Value(None, _FLOAT, Layout.dense((x.shape[0], classes)))

    match node.op_type, [bool(output.name) for output in node.outputs]:
        case "Scaler" | "Normalizer", [True]:
            return [Value(None, _FLOAT, Layout.dense(x.shape))]
        case "Imputer" | "Binarizer", [True]:
            return [Value(None, x.dtype, Layout.dense(x.shape))]
        case "LinearRegressor" | "SVMRegressor" | "TreeEnsembleRegressor", [True]:
            return [scores()]
        case "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier", [True, True]:
            label = UNKNOWN if site.attribute("classlabels_strings") else _LABEL
            return [Value(None, label, Layout.dense(x.shape[:1])), scores()]
        case "ZipMap", [True]:
            return [Value(None, UNKNOWN, Layout.dense(x.shape[:1]))]
    return None
