"""Whole models with random weights, beside stock ORT's CUDA provider at the same precision."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.card.checks import build_without_defect, count_outcomes
from benchmarks.card.jobs import Result
from benchmarks.card.machine import Machine
from benchmarks.card.networks import (
    HEAD,
    Architecture,
    Network,
    decoder,
    encoder,
    residual_convolutions,
)
from fuseline_planner.contract.options import Options
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.tuning.model import time_pair

_RACE_SECONDS = 0.5
_TRANSFORMER_TARGET = 1.5


_SENTENCES = ((1, 128, 768), (16, 512, 768))
# What writes it, its width, its number of layers, and the shapes of its input.
_MODELS: dict[str, tuple[Architecture, int, int, tuple[tuple[int, ...], ...]]] = {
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


def race(machine: Machine, name: str, kind: str, tuned: bool) -> Result:
    """Both sides run a model of the one type; in fp32, both use TF32."""
    write, width, layers, shapes = _MODELS[name]
    if not machine.from_gpu:
        shapes = (tuple(HEAD if n == width else min(n, 14) for n in shapes[0]),)
        width, layers = HEAD, 1
    dtype = np.float16 if kind == "fp16" else np.float32
    shape = ("batch", *shapes[0][1:]) if write is residual_convolutions else ("batch", "seq", width)
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "source.onnx"), Path(folder, "built")
        ir.save(Network(dtype, width).model(write, layers, shape), source)
        options = Options(tuning="measure" if tuned else "off")
        plan = build_without_defect(machine, source, built, options)
        settings = SessionSettings.of(plan, threads=1, device=machine.device)
        planned = Session(built / "model.onnx", settings, our_kernels=True)
        stock = Session(source, replace(settings, ort_fusions=True))
    result: Result = {
        "partitions": count_outcomes(plan),
        "verification": plan.verification.model_dump(exclude={"shapes"}),
    }
    random = np.random.default_rng(0)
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
