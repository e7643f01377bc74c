"""The fixture models, and inputs for them."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from fuseline_kernels.extents import evaluate
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from fuseline_planner.rewriting.saturation import exact
from fuseline_planner.runtime.sessions import Session, SessionSettings

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
VARIED = ["minilm", "smollm_cache", "mixtral", "preprocessed_resnet18"]
WHOLLY_OURS = ["minilm", "vit", "gpt2", "smollm", "resnet50"]  # on a card, they need no ORT kernel
QUANTISED = [
    *(f"published/minilm.{kind}" for kind in ("int8", "O2_int8", "static", "q4")),
    *(f"published/smollm.{kind}" for kind in ("int8", "genai")),
]


def exact_outputs(model, feeds):
    """What a model's bytes give on the CPU, with no fusion and no sum that saturates."""
    mended = ir.to_proto(exact(ir.from_proto(onnx.load_from_string(model))))
    return Session(mended.SerializeToString(), SessionSettings(threads=1).literal()).run(feeds)


def feeds_for(path):
    """Two short sequences, one of them padded; or just one, if the model takes no more."""
    graph, random = capture(load_model(path)), np.random.default_rng(0)
    known = {"batch": 2, "past": 3, "total": 14, "height": 41, "width": 37}
    # ORT's GroupQueryAttention takes several tokens after a past only in a batch of one.
    grouped = {"past_sequence_length": 3, "total_sequence_length": 14, "kv_cache_dim": 16}
    alone = "kv_cache_dim" in graph.symbols
    known |= grouped | {"batch_size": 1} if alone else {"batch_size": 2}
    sizes = {name: known.get(name, 11) for name in graph.symbols}
    feeds = {}
    for value in graph.model.graph.inputs:
        tensor = graph.tensor(value)
        shape = [evaluate(extent, sizes) for extent in tensor.shape]
        array = random.normal(size=shape)
        if "mask" in value.name:
            array = np.ones(shape)
            array[-1, -4:] = alone
        elif tensor.dtype.kind != "f":
            array = random.integers(0, 2 if "type" in value.name else 60, shape)
        feeds[value.name] = array.astype(tensor.dtype)
    return feeds
