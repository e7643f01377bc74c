"""Runs an inference request, whichever transport it came by."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import msgspec

from fuseline_planner.contract.signature import Signature
from fuseline_service.api.attempt import Attempt
from fuseline_service.api.budget import Share
from fuseline_service.api.checks import check_inputs, check_outputs
from fuseline_service.metrics import RequestMetrics
from fuseline_service.models.config.interface import Interface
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
    interface: Interface | None  # if the version has a config


async def infer(
    registry: ModelRegistry, request: InferRequest[T], metrics: RequestMetrics, share: Share
) -> InferResult:
    with Attempt(registry, request.model, request.version, request.timeout_ms, metrics) as attempt:
        deployment, seconds = attempt.deployment, attempt.timeout_ms / 1000
        built = deployment.built or await asyncio.wait_for(deployment.load(), seconds)
        interface = deployment.interface
        signature = (interface or built).signature
        inputs = check_inputs(signature, request.inputs, request.decode)
        request.inputs.clear()
        if interface:
            inputs = interface.to_model(inputs)
        share.keep_inputs(inputs.values())
        names = check_outputs(signature, request.outputs, request.tensors_only)
        entry = QueueEntry(inputs, names, attempt.deadline)
        outputs = await deployment.pool.run(entry, attempt.model.settings.max_queue)
        if interface:
            outputs.tensors.update(interface.from_model(outputs.tensors))
        size = sum(map(size_of, outputs.tensors.values()))
        share.keep_answer(size + sum(map(len, outputs.collections.values())))
    waited, batched = entry.started - entry.queued, built.plan.batching.enabled
    attempt.ran(waited, outputs.compute_seconds, outputs.fallback)
    return InferResult(attempt.number, signature, outputs, waited, batched, interface)
