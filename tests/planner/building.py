"""Small models written as text, and short ways to build and run them."""

from pathlib import Path

import numpy as np
import onnx

from fuseline_kernels.targets import select
from fuseline_planner.contract.options import Options
from fuseline_planner.pipeline import build as pipeline
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_service.worker.runner import Runner

FIXTURES = Path(__file__).parents[1] / "fixtures"

# The two middle layers have one signature, and the first and the last have one each.
LAYERS = """
(float[batch, seq, 32] x) => (float[batch, seq, 8] y) {
    a = MatMul(x, w0)
    b = Add(a, b0)
    c = Relu(b)
    d = MatMul(c, w1)
    e = Add(d, b1)
    f = Relu(e)
    g = MatMul(f, w2)
    h = Add(g, b2)
    i = Relu(h)
    j = LayerNormalization<epsilon = 1e-5>(i, scale, shift)
    y = MatMul(j, w3)
}
"""


def parse(text, opset=18, ir_version=9, **weights):
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "local" : 1'
    model = onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{imports}]> model {text}"
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def save(folder, model, name="model.onnx", **how):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **how)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def layers(text=LAYERS, seed=0, **more):
    shapes = {"w0": (32, 48), "w1": (48, 48), "w2": (48, 48), "w3": (48, 8)}
    shapes |= dict.fromkeys(["b0", "b1", "b2", "scale", "shift"], (48,))
    weights = {
        name: normal(*shape, seed=10 * seed + i) / 4
        for i, (name, shape) in enumerate(shapes.items())
    }
    return parse(text, **weights | more)


class Workshop:
    """Builds one source model, and runs both it and what was built."""

    def __init__(self, folder, model):
        self.source = model if isinstance(model, Path) else save(folder / "source", model)
        self.output = folder / "built"

    def build(self, *, backend=None, samples=(), cache=None, journal=None, **options):
        return pipeline.build(
            self.source,
            self.output,
            backend=backend or select("cpu"),
            options=Options(**{"tuning": "off"} | options),
            threads=1,
            samples=samples,
            cache=cache,
            journal=journal,
        )

    def runner(self, **settings):
        return Runner(self.output, lambda: self.source, threads=1, **settings)

    def expected(self, feeds):
        return Session(self.source, SessionSettings(threads=1).literal()).run(feeds)

    def error(self, feeds, **settings):
        """Of the built model, which must serve the request itself."""
        result = self.runner(**settings).run(feeds)
        assert result.fallback is None
        return max(
            np.linalg.norm(result.outputs[name].astype(float) - wanted)
            / np.linalg.norm(wanted.astype(float))
            for name, wanted in self.expected(feeds).items()
        )


class MemoryCache(dict):
    put = dict.__setitem__


def outcomes(plan):
    """For each recognised partition, its fallback's code or else its state."""
    return [
        part.fallback.code if part.fallback else part.state
        for part in plan.partitions
        if part.engine != "portable"
    ]
