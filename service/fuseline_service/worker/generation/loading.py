"""Loads a built model's step model and its cache, over the weights that /infer uses too."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fuseline_planner.contract.generation import STEP_MODEL, StepFormat
from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_planner.contract.plan import Plan
from fuseline_planner.runtime.ort_values import Held
from fuseline_planner.runtime.sessions import SessionSettings
from fuseline_planner.runtime.steps import StepSession, shared_weights
from fuseline_service.worker.admission import check_room
from fuseline_service.worker.generation.cache_size import cache_bytes, room_on_card
from fuseline_service.worker.generation.generator import Generator
from fuseline_service.worker.limits import cache_too_large, weight_bytes
from fuseline_service.worker.messages import Load


class Generating(NamedTuple):
    generator: Generator
    weights: Held  # by their names in the model that /infer runs
    max_device_bytes: int  # what is left for that model's runs; 0 is no limit


def load_generator(load: Load) -> Generating | None:
    built = Path(load.built)
    if not (load.our_kernels and (built / STEP_MODEL).exists()):
        return None
    plan = Plan.model_validate_json((built / "plan.json").read_bytes())
    assert plan.text and plan.text.generation
    generation, form = plan.text.generation, StepFormat.read(built)
    settings = SessionSettings.of(plan, threads=load.threads, device=load.device)
    settings = replace(settings, shares_cores=True, cuda_graphs=generation.cuda_graphs)
    room, weights_size = None, weight_bytes(built)
    if on_card := settings.provider == "cuda":
        check_room(load.device, weights_size + form.page_bytes, load.max_device_bytes)
        room = room_on_card(load, weights_size)
    size = cache_bytes(form, plan.options.max_cache_bytes, load, room)
    if on_card:
        check_room(load.device, weights_size + size, load.max_device_bytes)
    elif size + weights_size > load.max_bytes:
        raise cache_too_large(size, load.max_bytes)
    held = size + sum({w.name_in_model: w.size for w in form.shared}.values()) if on_card else 0
    if on_card and load.max_device_bytes:  # the two sessions' arenas share what is left
        settings = replace(settings, max_device_bytes=(load.max_device_bytes - held) // 2)
    weights, pages = shared_weights(built, form, settings), size // form.page_bytes
    events: list[GraphEvent] = []
    session = StepSession(built, form, settings, pages, weights.in_step, events.append)
    generator = Generator(session, form, pages, events, shares_steps=generation.batching)
    generator.warm_up()
    return Generating(generator, weights.in_model, settings.max_device_bytes)
