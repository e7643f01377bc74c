"""Tiny folders that stand in for what `optimum-cli export onnx` writes on the task pages."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests import decoders, text_models

PALACE = 698  # among ImageNet's classes


def _embedder(folder):
    """sentence-transformers' export takes no token types."""
    model = text_models.encoder()
    (types,) = (port for port in model.graph.input if port.name == "token_type_ids")
    model.graph.input.remove(types)
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["input_ids"] * 2, [types.name]))
    tokenizer = text_models.tokenizer_json() | {"truncation": None, "padding": None}
    text_models.export(folder, model, text_models.MEAN | {"tokenizer.json": tokenizer})


def _ranker(folder):
    text_models.export(folder, text_models.with_head(1), {})


def _sentiment(folder):
    """The larger score is the second, as the real model's is for the page's text."""
    model = text_models.with_head(2)
    if text_models.Stock(model)("What a lovely film !").argmax() == 0:
        (head,) = (tensor for tensor in model.graph.initializer if tensor.name == "head")
        head.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(head), "head"))
    config = {"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}
    text_models.export(folder, model, {"config.json": config})


def _decoder(folder):
    """Its tokens are letters, so the page's conversation needs a template that adds few."""
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    config = {"eos_token": {"content": "</s>"}, "chat_template": template}
    decoders.export(folder, decoders.load(), {"tokenizer_config.json": config})


def _image_classifier(folder):
    """It sees a palace in any picture that is more blue than red."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        g (float[batch_size, 3, height, width] pixel_values) => (float[batch_size, 1000] logits) {
            pooled = GlobalAveragePool(pixel_values)
            colours = Flatten(pooled)
            logits = MatMul(colours, head)
        }
    """)
    head = np.zeros((3, 1000), np.float32)
    head[:, PALACE] = -1, 0, 1
    model.graph.initializer.append(numpy_helper.from_array(head, "head"))
    labels = {str(n): "palace" if n == PALACE else "other" for n in range(1000)}
    text_models.export(folder, model, {"config.json": {"id2label": labels}, "tokenizer.json": None})


# By the model's name on the hub.
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": _embedder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": _ranker,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _sentiment,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _decoder,
    "microsoft/resnet-50": _image_classifier,
}
