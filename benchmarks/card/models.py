"""Whole models with random weights, beside stock ORT's CUDA provider at the same precision."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from benchmarks.card.checks import require_no_defect
from benchmarks.card.jobs import Result
from benchmarks.card.machine import Machine
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.runtime.sessions import Placement, Session
from fuseline_planner.tuning.model import time_pair
from tests.planner.building import Workshop, outcomes
from tests.planner.nets import Net, Tensor

_HEAD = 64
_RACE_SECONDS = 0.5
_TRANSFORMER_TARGET = 1.5


def _attention(net: Net, x: Tensor, width: int, mask: Tensor | None, bias: bool) -> Tensor:
    q, k, v = (
        net.linear(x, width, width, bias).reshape(0, 0, width // _HEAD, _HEAD) for _ in range(3)
    )
    scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) / _HEAD**0.5
    mixed = net.Softmax(scores + mask if mask else scores, axis=-1) @ v.transpose(0, 2, 1, 3)
    return net.linear(mixed.transpose(0, 2, 1, 3).reshape(0, 0, width), width, width, bias)


def encoder(net: Net, width: int, layers: int) -> Tensor:
    """BERT's layers."""

    def norm(x: Tensor) -> Tensor:
        scale, shift = net.rng.normal([[1], [0]], 0.1, (2, width)).astype(np.float32)
        return net.LayerNormalization(x, scale, shift)

    x = net.input("x", "batch", "seq", width)
    for _ in range(layers):
        x = norm(x + _attention(net, x, width, None, bias=True))
        x = norm(x + net.linear(net.gelu(net.linear(x, width, 4 * width)), 4 * width, width))
    return x


def decoder(net: Net, width: int, layers: int) -> Tensor:
    """Llama's layers, without rotary embedding."""
    x, hidden = net.input("x", "batch", "seq", width), 3 * width
    places = net.positions(x.extent(1))
    mask = net.Where(net.LessOrEqual(places.unsqueeze(0), places.unsqueeze(1)), 0.0, -np.inf)
    for _ in range(layers):
        x = x + _attention(net, net.rms_norm(x, width), width, mask, bias=False)
        normed = net.rms_norm(x, width)
        gate, up = (net.linear(normed, width, hidden, bias=False) for _ in range(2))
        x = x + net.linear(net.silu(gate) * up, hidden, width, bias=False)
    return x


def residual_convolutions(net: Net, width: int, layers: int) -> Tensor:
    """ResNet's basic blocks."""

    def convolve(x: Tensor) -> Tensor:
        weight = net.rng.normal(0, (9 * width) ** -0.5, (width, width, 3, 3)).astype(np.float32)
        return net.Conv(x, weight, net.weight(width), pads=[1] * 4)

    x = net.input("x", "batch", width, 14, 14)
    for _ in range(layers):
        x = net.Relu(x + convolve(net.Relu(convolve(x))))
    return x


_SENTENCES = ((1, 128, 768), (16, 512, 768))
# What writes it, its width, its number of layers, and the shapes of its input.
_MODELS: dict[str, tuple[Callable[[Net, int, int], Tensor], int, int, tuple[tuple[int, ...], ...]]]
_MODELS = {
    "encoder": (encoder, 768, 6, _SENTENCES),
    "decoder": (decoder, 768, 6, _SENTENCES),
    "convolutions": (residual_convolutions, 256, 6, ((1, 256, 14, 14), (64, 256, 14, 14))),
}
# The model, its type, and whether it is tuned, which is slow and so comes last.
RACES = (
    ("encoder", "fp16", False),
    ("decoder", "fp16", False),
    ("encoder", "fp32", False),
    ("convolutions", "fp16", False),
    ("encoder", "fp16", True),
)


def _in_fp16(net: Net) -> None:
    for port in net.inputs:
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for tensor in net.initializers:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def race(machine: Machine, name: str, kind: str, tuned: bool) -> Result:
    """Both sides run a model of the one type; in fp32, both use TF32."""
    write, width, layers, shapes = _MODELS[name]
    if not machine.from_gpu:
        shapes = (tuple(_HEAD if n == width else min(n, 14) for n in shapes[0]),)
        width, layers = _HEAD, 1
    net = Net(opset=18)
    output = write(net, width, layers)
    if kind == "fp16":
        _in_fp16(net)
    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(Path(folder), net.model(output))
        plan = workshop.build(backend=machine.backend(), tuning="measure" if tuned else "off").plan
        require_no_defect(plan)
        placement = Placement.of(plan, threads=1, device=machine.device)
        planned = Session(workshop.output / "model.onnx", placement, our_kernels=True)
        stock = Session(workshop.source, replace(placement, ort_fusions=True))
    result: Result = {
        "partitions": dict(Counter(outcomes(plan))),
        "verification": plan.verification.model_dump(exclude={"shapes"}),
    }
    random, dtype = np.random.default_rng(0), np.float16 if kind == "fp16" else np.float32
    requests = [{"x": random.normal(size=shape).astype(dtype)} for shape in shapes]
    laps = [
        time_pair(planned, stock, feeds, _RACE_SECONDS).speedup(shapes_of(feeds))
        for feeds in requests
    ]
    target = None if write is residual_convolutions else _TRANSFORMER_TARGET
    speeds = [one.stock_ms / one.planned_ms for one in laps]
    timed = {
        "laps": [one.model_dump() for one in laps],
        "speed_over_stock": [round(speed, 3) for speed in speeds],
        "h100_target": target,
        "reaches_target": None if target is None else min(speeds) >= target,
    }
    return result | machine.reportable(timed)
