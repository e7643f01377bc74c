"""A BERT-like encoder with random weights, spelled out as an exporter would spell it."""

import re

import numpy as np
import onnx

VOCABULARY = 2000
_HEAD_WIDTH = 32

_EMBEDDING = """
    words = Gather(vocabulary, input_ids)
    x0 = LayerNormalization(words, embedding_gain, embedding_shift)
    live = Cast<to=1>(attention_mask)
    dead = Sub(one, live)
    penalty = Mul(dead, lowest)
    mask = Unsqueeze(penalty, mask_axes)
"""

# An underscore at the end of a name stands for the layer's number.
_LAYER = """
    q_heads_ = Reshape(q_, split)
    k_heads_ = Reshape(k_, split)
    v_heads_ = Reshape(v_, split)
    queries_ = Transpose<perm=[0, 2, 1, 3]>(q_heads_)
    keys_ = Transpose<perm=[0, 2, 3, 1]>(k_heads_)
    values_ = Transpose<perm=[0, 2, 1, 3]>(v_heads_)
    scores_ = MatMul(queries_, keys_)
    scaled_ = Div(scores_, temperature)
    masked_ = Add(scaled_, mask)
    probabilities_ = Softmax<axis=-1>(masked_)
    context_ = MatMul(probabilities_, values_)
    by_token_ = Transpose<perm=[0, 2, 1, 3]>(context_)
    attended_ = Reshape(by_token_, merge)
"""


def small_transformer(layers: int = 4, width: int = 256, seed: int = 0) -> onnx.ModelProto:
    random = np.random.default_rng(seed)
    weights = {}

    def weight(name: str, *shape: int, mean: float = 0, spread: float = 0.1) -> str:
        weights[name] = random.normal(mean, spread, shape).astype(np.float32)
        return name

    def linear(y: str, x: str, depth: int, outputs: int) -> str:
        matrix = weight(f"{y}_weight", depth, outputs, spread=depth**-0.5)
        bias = weight(f"{y}_bias", outputs)
        return f"{y}_product = MatMul({x}, {matrix})\n{y} = Add({y}_product, {bias})\n"

    def residual_norm(y: str, x: str, skip: str) -> str:
        gain, shift = weight(f"{y}_gain", width, mean=1), weight(f"{y}_shift", width)
        return f"{y}_sum = Add({x}, {skip})\n{y} = LayerNormalization({y}_sum, {gain}, {shift})\n"

    weight("vocabulary", VOCABULARY, width)
    weight("embedding_gain", width, mean=1)
    weight("embedding_shift", width)
    body = _EMBEDDING
    for n in range(layers):
        body += "".join(linear(f"{part}{n}", f"x{n}", width, width) for part in "qkv")
        body += re.sub(r"_\b", str(n), _LAYER)
        body += linear(f"mixed{n}", f"attended{n}", width, width)
        body += residual_norm(f"middle{n}", f"mixed{n}", f"x{n}")
        body += linear(f"up{n}", f"middle{n}", width, 4 * width)
        body += f"active{n} = Gelu(up{n})\n"
        body += linear(f"down{n}", f"active{n}", 4 * width, width)
        body += residual_norm(f"x{n + 1}", f"down{n}", f"middle{n}")
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        encoder (int64[batch, seq] input_ids, int64[batch, seq] attention_mask)
            => (float[batch, seq, {width}] x{layers})
        <
            float one = {{1}}, float lowest = {{-3.4e38}},
            float temperature = {{{_HEAD_WIDTH**0.5}}},
            int64[2] mask_axes = {{1, 2}}, int64[3] merge = {{0, 0, {width}}},
            int64[4] split = {{0, 0, {width // _HEAD_WIDTH}, {_HEAD_WIDTH}}}
        > {{ {body} }}
    """)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model
