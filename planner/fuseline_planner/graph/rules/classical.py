"""The types and shapes that the ai.onnx.ml operators give, which shape inference does not know."""

import numpy as np

from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules.site import Site
from fuseline_planner.graph.values import Value

_FLOAT, _LABEL = np.dtype(np.float32), np.dtype(np.int64)


def results(site: Site) -> list[Value] | None:
    """For a matrix with one sample in each row."""
    node, x = site.node, site.optional(0)
    if node.domain != "ai.onnx.ml" or x is None or not x.ranked or len(x.shape) != 2:
        return None

    def scores() -> Value:
        assert x is not None
        return Value(
            None, _FLOAT, Layout.dense((x.shape[0], site.symbols.fresh(node.outputs[-1], 1)))
        )

    match node.op_type, [bool(output.name) for output in node.outputs]:
        case "Scaler" | "Normalizer", [True]:
            return [Value(None, _FLOAT, Layout.dense(x.shape))]
        case "Imputer" | "Binarizer", [True]:
            return [Value(None, x.dtype, Layout.dense(x.shape))]
        case "LinearRegressor" | "SVMRegressor" | "TreeEnsembleRegressor", [True]:
            return [scores()]
        case "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier", [True, True]:
            if not site.attribute("classlabels_strings"):
                return [Value(None, _LABEL, Layout.dense(x.shape[:1])), scores()]
    return None
