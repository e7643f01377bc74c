"""Runs an inference request, whichever transport it came by."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import msgspec

from fuseline_planner.contract.signature import Signature
from fuseline_service.api.budget import Share
from fuseline_service.api.checks import check_inputs, check_outputs
from fuseline_service.errors import ServiceError
from fuseline_service.metrics import RequestMetrics
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.serving.batch_tensors import size_of
from fuseline_service.serving.dispatcher import QueueEntry
from fuseline_service.serving.worker import RunOutputs
from fuseline_service.tensors.raw_codec import Array

T = TypeVar("T")


class InferRequest(msgspec.Struct, Generic[T], frozen=True):
    model: str
    version: int | None
    # Still in the API's own form, since their types come from the model. `infer` empties this, so
    # that a large body is not kept beside its answer.
    inputs: dict[str, T]
    decode: Callable[[str, T, str], Array]
    outputs: Sequence[str] | None
    timeout_ms: float | None
    tensors_only: bool = False  # the API has no form for sequences and maps


class InferResult(msgspec.Struct, frozen=True):
    version: int
    signature: Signature
    outputs: RunOutputs
    queue_seconds: float
    batched: bool  # axis 0 of each tensor counts rows


async def infer(
    registry: ModelRegistry, request: InferRequest[T], metrics: RequestMetrics, share: Share
) -> InferResult:
    model = registry.model(request.model)
    metrics.model = model.name
    metrics.version = number = model.number(request.version)
    deployment = registry.answering(model, request.version)
    usage, start = deployment.usage, time.monotonic()
    usage.last_at, outcome = time.time(), usage.failed
    timeout_ms = min(request.timeout_ms or model.settings.timeout_ms, model.settings.timeout_ms)
    try:
        built = deployment.built or await asyncio.wait_for(deployment.load(), timeout_ms / 1000)
        inputs = check_inputs(built.signature, request.inputs, request.decode)
        request.inputs.clear()
        share.keep_inputs(inputs.values())
        names = check_outputs(built.signature, request.outputs, request.tensors_only)
        entry = QueueEntry(inputs, names, start + timeout_ms / 1000)
        outputs = await deployment.pool.run(entry, model.settings.max_queue)
        size = sum(map(size_of, outputs.tensors.values()))
        share.keep_answer(size + sum(map(len, outputs.collections.values())))
        outcome = usage.succeeded
    except TimeoutError:
        whose = "request's" if timeout_ms < model.settings.timeout_ms else "model's"
        message = f"there was no answer in {timeout_ms:g} ms; raise the {whose} timeout_ms"
        raise ServiceError("deadline_exceeded", message) from None
    finally:
        outcome.count += 1
        outcome.seconds += time.monotonic() - start
    queue_seconds = entry.started - entry.queued
    usage.queue_seconds += queue_seconds
    usage.compute_seconds += outputs.compute_seconds
    metrics.seconds = (queue_seconds, outputs.compute_seconds)
    metrics.runtime_fallback, metrics.fallback_partitions = outputs.fallback, deployment.fallbacks
    return InferResult(number, built.signature, outputs, queue_seconds, built.plan.batching.enabled)
