"""Whole models as a worker serves them on ORT's CUDA provider, beside stock ORT."""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.card.checks import build_without_defect, count_outcomes
from benchmarks.card.jobs import Result
from benchmarks.card.machine import Machine
from benchmarks.card.models import Model, Oracle, require_within
from benchmarks.card.networks import Transformer
from fuseline_planner.contract.options import Options
from fuseline_planner.runtime.card_session import open_as_served
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.tuning.model import warmed
from fuseline_planner.tuning.timing import time_interleaved

_RACE_SECONDS = 1.0
_TARGET, _TARGET_AT_BATCH_1 = 1.5, 3.0  # for a transformer on an H100


def race(machine: Machine, model: Model, tuned: bool = False) -> Result:
    """With the copies to and from the card. Stock runs both plainly and as a worker runs it."""
    errors, laps = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        source, built = model.save(machine, Path(scratch)), Path(scratch, "built")
        options = Options(tuning="measure" if tuned else "off")
        plan = build_without_defect(machine.backend(), source, built, options)
        settings = SessionSettings.of(plan, threads=1, device=machine.device)
        sessions = {"planned": open_as_served(built / "model.onnx", settings, our_kernels=True)}
        if not settings.source_on_cpu:
            stock = replace(settings, ort_fusions=True, deterministic=False)
            sessions["stock"] = Session(source, stock)
            sessions["stock_in_worker"] = open_as_served(source, stock)
        oracle, tolerance = Oracle(model, machine, Path(scratch)), plan.verification.tolerance
        is_transformer = isinstance(model.network(machine), Transformer)
        for batch, feeds in model.requests(machine):
            runs = [warmed(session, feeds) for session in sessions.values()]
            error = oracle.error(feeds, runs[0]())
            errors[batch] = require_within(error, tolerance, f"a batch of {batch}")
            times = time_interleaved(runs, _RACE_SECONDS)
            taken = {name: each.milliseconds for name, each in zip(sessions, times, strict=True)}
            laps[batch] = scores(taken, target(batch) if is_transformer else None)
    result = {
        "partitions": count_outcomes(plan),
        "placement": plan.placement and plan.placement.model_dump(),
        "error_by_batch": errors,
        "tolerance": tolerance,
    }
    return result | machine.reportable({"by_batch": laps})


def target(batch: int) -> float:
    return _TARGET_AT_BATCH_1 if batch == 1 else _TARGET


def scores(milliseconds: dict[str, float], target: float | None) -> Result:
    """The target is held against the faster way of running stock."""
    result: Result = {f"{name}_ms": taken for name, taken in milliseconds.items()}
    stock = [taken for name, taken in milliseconds.items() if name != "planned"]
    if not stock:
        return result
    speed = min(stock) / milliseconds["planned"]
    return result | {
        "speed_over_stock": round(speed, 3),
        "h100_target": target,
        "reaches_target": None if target is None else speed >= target,
    }
