"""The fixture models, and inputs for them."""

from pathlib import Path

import numpy as np

from fuseline_kernels.extents import evaluate
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
VARIED = ["minilm", "smollm_cache", "mixtral", "preprocessed_resnet18"]
WHOLLY_OURS = ["minilm", "vit", "gpt2", "smollm", "resnet50"]  # on a card, they need no ORT kernel


def feeds_for(path):
    """Two short sequences, one of them padded."""
    graph, random = capture(load_model(path)), np.random.default_rng(0)
    known = {"batch": 2, "past": 3, "total": 14, "height": 41, "width": 37}
    sizes = {name: known.get(name, 11) for name in graph.symbols}
    feeds = {}
    for value in graph.model.graph.inputs:
        tensor = graph.tensor(value)
        shape = [evaluate(extent, sizes) for extent in tensor.shape]
        array = random.normal(size=shape)
        if "mask" in value.name:
            array = np.ones(shape)
            array[-1, -4:] = 0
        elif tensor.dtype.kind != "f":
            array = random.integers(0, 2 if "type" in value.name else 60, shape)
        feeds[value.name] = array.astype(tensor.dtype)
    return feeds
