"""Builds a decoder's step model: find, write, lower with the plan's decisions, and verify."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from fuseline_kernels.backend import Candidate
from fuseline_kernels.problems.paged_attention import PAGE_TOKENS, PagedAttention
from fuseline_kernels.tensors import DType
from fuseline_planner.contract.errors import InvalidCompanion, InvalidOptions
from fuseline_planner.contract.generation import STEP_MODEL, GenerationPlan, StepFormat
from fuseline_planner.contract.text import TOKENIZER, TextPlan
from fuseline_planner.decisions.decision import Decision, Decisions, choices
from fuseline_planner.decisions.policy import Policy, compiled
from fuseline_planner.engines import ENGINES
from fuseline_planner.generation import checking
from fuseline_planner.generation.decoder import Decoder, NoGeneration, find_decoder
from fuseline_planner.generation.rows import why_rows_mix
from fuseline_planner.generation.sharing import save_beside
from fuseline_planner.generation.step_model import StepModel, step_model
from fuseline_planner.graph.capture import capture
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.lowering.chains import join_chains
from fuseline_planner.lowering.lower import lower
from fuseline_planner.partition.partitioner import partition
from fuseline_planner.partition.partitions import Call, Partition
from fuseline_planner.pipeline.stages import Planned, Target
from fuseline_planner.rewriting.saturation import exact
from fuseline_planner.rewriting.source import may_change_host
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.runtime.steps import StepSession, shared_weights
from fuseline_planner.text.tasks import TextModel
from fuseline_planner.verification.compare import describe_error, distance
from fuseline_planner.verification.tolerance import bound

_log = logging.getLogger(__name__)

# Published tokenizers may end in a few tokens that the model lacks. A prompt with one is refused.
_SPARE_IDS = 8
_CARD_CACHE_TYPES: dict[str, DType] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


def with_generation(text: TextModel, planned: Planned, output: Path, target: Target) -> TextModel:
    """Adds the step model to the built folder of a decoder, or says why it can't generate."""
    if not (text.plan and text.plan.max_length and text.format and text.format.chat):
        return text
    try:
        plan, context = _planned(
            planned, text.plan.max_length, text.format.highest_id, output, target
        )
    except NoGeneration as reason:
        return _without_generation(text, str(reason), output)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as defect:
        _log.exception("planning generation failed")  # the model can still serve /infer
        cause = f"planning it raised {type(defect).__name__}, which is a bug in Fuseline"
        return _without_generation(text, cause, output)
    plan = plan.model_copy(update={"chat": text.format.chat.template is not None})
    return replace(
        text, plan=text.plan.model_copy(update={"generation": plan, "max_length": context})
    )


def _without_generation(text: TextModel, reason: str, output: Path) -> TextModel:
    for file in output.glob(f"{Path(STEP_MODEL).stem}.*"):
        file.unlink()
    return TextModel(text.source, TextPlan(reason=reason))


def _planned(
    planned: Planned, context: int, highest_id: int, output: Path, target: Target
) -> tuple[GenerationPlan, int]:
    """Returns the plan, and the model's context length."""
    target.say("planning generation")
    # Of a merged model's two branches, only the one with more inputs reads the cache.
    bench = max(planned.benches, key=lambda bench: len(bench.graph.model.graph.inputs))
    missed = [miss.message for miss in planned.plan.near_misses if miss.engine == "attention"]
    decoder = find_decoder(bench.graph, missed)
    if highest_id >= decoder.vocabulary + _SPARE_IDS:
        raise InvalidCompanion(
            f"{TOKENIZER} has ids up to {highest_id}, but the model knows {decoder.vocabulary}"
            " tokens; upload the tokenizer that the model was trained with"
        )
    on_card = target.backend.kind == "cuda"
    cache_type = _CARD_CACHE_TYPES.get(target.options.precision) if on_card else None
    step = step_model(decoder, context, cache_type)
    graph = capture(step.model)
    policy = replace(bench.policy, sizes=dict.fromkeys(graph.symbols, 1), conversions={})
    lowered = lower(graph, target.backend, _choices(graph, planned.decisions, policy))
    join_chains(lowered)
    lowered = exact(lowered, on_any_cpu=may_change_host(target.settings, offline=target.offline))
    form = StepFormat(
        caches=step.caches,
        page_bytes=sum(math.prod(c.page_shape) * np.dtype(c.dtype).itemsize for c in step.caches),
        context=step.context,
        vocabulary=decoder.vocabulary,
        shared=save_beside(lowered, output / STEP_MODEL, output / "model.onnx"),
    )
    form.write(output)
    if 0 < (limit := target.options.max_cache_bytes or 0) < form.page_bytes:
        raise InvalidOptions(
            f"max_cache_bytes is {limit:,}, but a page of {PAGE_TOKENS} tokens takes"
            f" {form.page_bytes:,} bytes in this model"
        )
    is_off = target.options.batching == "off"
    mixing = "the option batching is off" if is_off else why_rows_mix(graph)
    plan = GenerationPlan(
        layers=len(step.caches),
        windows=tuple(sorted(set(filter(None, step.windows)))),
        cache_bytes_per_token=form.page_bytes // PAGE_TOKENS,
        batching=mixing is None,
        reason=mixing,
        tolerance=bench.tolerance,
    )
    if not target.offline:
        target.say("verifying generation")
        try:
            plan = _verified(plan, planned, decoder, step, form, highest_id, output, target)
        except SessionFailure as failure:
            raise NoGeneration(
                f"it failed while generation was being verified ({failure})"
            ) from None
    return plan, step.context


def _choices(graph: SemanticGraph, decided: Decisions, policy: Policy) -> dict[Call, Candidate]:
    by_node = {
        (part.engine, node.name): made for part, made in decided.items() for node in part.nodes
    }
    parts = partition(graph, ENGINES, policy.backend.kind)
    decisions = compiled({p: _follow(p, by_node, policy) for p in parts.partitions}, policy.backend)
    attending = [part for part in decisions if any(map(_is_paged, part.calls))]
    for part in attending:
        if fallback := decisions[part].fallback:
            raise NoGeneration(f"it needs Fuseline's attention kernel: {fallback.message}")
    if len(attending) < sum(op.kind == "paged_attention" for op in graph.operations):
        raise NoGeneration(f"it needs Fuseline's attention kernel: {parts.near_misses[0].message}")
    return choices(decisions)


def _is_paged(call: Call) -> bool:
    return isinstance(call.problem, PagedAttention)


def _follow(
    part: Partition, by_node: Mapping[tuple[str, str | None], Decision], policy: Policy
) -> Decision:
    """What the plan decided for the same nodes, so that their packed weights are the same.

    That ONNX Runtime was faster on whole prompts says nothing of steps, so it is not followed.
    """
    known = (by_node.get((part.engine, node.name)) for node in reversed(part.nodes))
    made = None if any(map(_is_paged, part.calls)) else next(filter(None, known), None)
    if made and made.fallback and made.fallback.code != "slower":
        return made
    if not made or made.state != "applied":
        return policy.decide(part)
    own = policy.decide(part, made.precision)
    if own.state != "applied" or len(made.candidates) != len(part.calls):
        return own
    pairs = zip(part.calls, made.candidates, strict=True)
    fits = all(each in policy.allowed(call.problem, made.precision) for call, each in pairs)
    return replace(own, candidates=made.candidates) if fits else own


def _verified(
    plan: GenerationPlan,
    planned: Planned,
    decoder: Decoder,
    step: StepModel,
    form: StepFormat,
    highest_id: int,
    output: Path,
    target: Target,
) -> GenerationPlan:
    probes = checking.probes(min(decoder.vocabulary, highest_id + 1), step.context, plan.windows)
    source = Session(planned.source, target.settings.literal())
    expected = [checking.source_logits(source, decoder, planned.flag, probe) for probe in probes]
    shortest = min(range(len(probes)), key=lambda number: len(probes[number].tokens))
    again = checking.source_logits(source, decoder, planned.flag, probes[shortest], in_chunks=False)
    floor = max(distance(again, expected[shortest]), planned.plan.verification.noise_floor or 0)
    del source  # one copy of the weights at a time

    runtime = planned.plan.runtime.model_dump()
    settings = replace(target.settings, **runtime)
    settings = replace(settings, cuda_graphs=settings.provider == "cuda")
    weights, pages = shared_weights(output, form, settings), sum(len(p.pages) for p in probes)
    session = StepSession(output, form, settings, pages, weights.in_step)
    found = checking.step_logits(session, probes, together=plan.batching)
    error = distance(np.concatenate(found), np.concatenate(expected))
    if not error <= bound(plan.tolerance, floor):
        raise NoGeneration(
            f"when it generates, its logits differ from the source model's {describe_error(error)},"
            f" and the tolerance is {plan.tolerance:g}"
        )
    measured = {"relative_error": error, "noise_floor": floor, "cuda_graphs": session.replays}
    return plan.model_copy(update=measured)
