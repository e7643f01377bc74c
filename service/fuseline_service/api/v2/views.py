"""The server's and the models' metadata, state and statistics, in the protocol's forms."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fuseline_planner.contract.signature import Port
from fuseline_service.api.checks import is_tensor
from fuseline_service.errors import ServiceError
from fuseline_service.models.config.interface import Interface
from fuseline_service.models.config.parsing import BACKEND, PLATFORM
from fuseline_service.models.deployment import Deployment
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.states import state_of
from fuseline_service.store.records import BuiltModel, Model

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
]
# Any number of rows is taken, since a large request is split. The field has no way to say so.
_ANY_BATCH_SIZE = 2**31 - 1


def server_metadata() -> dict[str, Any]:
    return {"name": "fuseline", "version": version("fuseline"), "extensions": _EXTENSIONS}


async def model_metadata(registry: ModelRegistry, name: str, asked: int | None) -> dict[str, Any]:
    def tensors(ports: tuple[Port, ...]) -> list[dict[str, Any]]:
        return [
            {"name": port.name, "datatype": port.datatype, "shape": _sizes(port)}
            for port in filter(is_tensor, ports)
        ]

    model = registry.model(name)
    deployment = registry.answering(model, asked)
    await _built(deployment)
    ready = [n for n, each in model.versions.items() if each.state == "ready" and not each.excluded]
    return {
        "name": model.name,
        "versions": [*map(str, sorted(ready) if asked is None else [asked])],
        "platform": PLATFORM,
        "inputs": tensors(deployment.signature.inputs),
        "outputs": tensors(deployment.signature.outputs),
    }


async def model_config(registry: ModelRegistry, name: str, asked: int | None) -> dict[str, Any]:
    deployment = registry.answering(registry.model(name), asked)
    return configuration(name, await _built(deployment), deployment.interface)


def configuration(name: str, built: BuiltModel, interface: Interface | None) -> dict[str, Any]:
    """The version's config if it has one, completed from the model."""
    given = interface.config.fields if interface else {}
    signature, batched = (interface or built).signature, built.plan.batching.enabled
    if interface and interface.batched is not None:
        batched = interface.batched
    required = [port for port in signature.inputs if not port.optional]
    batch_axes = {port.shape[0] for port in required if port.shape}

    def has_batch_axis(port: Port) -> bool:
        """An optional input is never batched, so it may be anything, such as a weight."""
        first = port.shape[0] if port.shape else None
        return batched and (not port.optional or (isinstance(first, str) and first in batch_axes))

    def tensors(role: str, ports: tuple[Port, ...]) -> list[dict[str, Any]]:
        listed, found = {each["name"]: each for each in given.get(role, ())}, []
        for port in filter(is_tensor, ports):
            datatype = "STRING" if port.datatype == "BYTES" else port.datatype
            dims = _sizes(port)[has_batch_axis(port) :]
            own: dict[str, Any] = {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": dims}
            if role == "input":  # tritonclient's image example reads the format
                own |= {"format": "FORMAT_NONE", "optional": port.optional}
            found.append(own | listed.get(port.name, {}))
        return found

    return {
        "name": name,
        "platform": PLATFORM,
        "backend": BACKEND,
        **({"dynamic_batching": {}} if batched and built.plan.batching.enabled else {}),
        **given,
        "max_batch_size": given.get("max_batch_size") or _ANY_BATCH_SIZE * batched,
        "input": tensors("input", signature.inputs),
        "output": tensors("output", signature.outputs),
    }


def check_ready(registry: ModelRegistry, name: str, asked: int | None) -> None:
    model = registry.model(name)
    registry.answering(model, asked)
    entry = _index_entry(registry, model, model.number(asked))
    if entry["state"] != "READY":
        reason = entry.get("reason", "it is still building")
        raise ServiceError("not_ready", f"model {name!r} is not ready: {reason}")


def index(
    registry: ModelRegistry, new_folders: Mapping[str, bool], *, only_ready: bool
) -> list[dict[str, str]]:
    """`new_folders` says of each folder that was added since the start whether it is loading."""
    entries = [_index_entry(registry, model, n) for model, n, _ in registry.deployments()]
    waiting = sorted(registry.awaited - {entry["name"] for entry in entries})
    not_loaded = {"state": "UNAVAILABLE", "reason": "its folder is new; load it"}
    for name, loading in {**dict.fromkeys(waiting, True), **new_folders}.items():
        state = {"state": "LOADING"} if loading else not_loaded
        entries.append({"name": name, "version": "", **state})
    return [entry for entry in entries if entry["state"] == "READY" or not only_ready]


def statistics(registry: ModelRegistry, name: str | None, asked: int | None) -> dict[str, Any]:
    """Of one version, of each version of one model, or of all."""
    found = []
    for model in [registry.model(name)] if name else registry.models():
        numbers = sorted(model.versions) if asked is None else [model.number(asked)]
        found += [_statistics(model.name, n, registry.deployment(model, n)) for n in numbers]
    return {"model_stats": found}


async def _built(deployment: Deployment) -> BuiltModel:
    return deployment.built or await deployment.load()


def _index_entry(registry: ModelRegistry, model: Model, number: int) -> dict[str, str]:
    state, error = state_of(model, number, registry.deployment(model, number))
    entry = {"name": model.name, "version": str(number)}
    if state in ("ready", "building"):
        return entry | {"state": "READY" if state == "ready" else "LOADING"}
    return entry | {"state": "UNAVAILABLE", "reason": error or state}


def _statistics(name: str, number: int, deployment: Deployment) -> dict[str, Any]:
    usage, executions = deployment.usage, deployment.executions

    def span(count: int, seconds: float) -> dict[str, int]:
        return {"count": count, "ns": round(seconds * 1e9)}

    def compute(count: int, seconds: float) -> dict[str, Any]:
        # Copies to and from a device are part of the run.
        copies = dict.fromkeys(("compute_input", "compute_output"), span(count, 0))
        return {"compute_infer": span(count, seconds), **copies}

    answered = usage.succeeded.count
    return {
        "name": name,
        "version": str(number),
        "last_inference": round(usage.last_at * 1000),
        "inference_count": executions.rows,
        "execution_count": executions.count,
        "inference_stats": {
            "success": span(answered, usage.succeeded.seconds),
            "fail": span(usage.failed.count, usage.failed.seconds),
            "queue": span(answered, usage.queue_seconds),
            **compute(answered, usage.compute_seconds),
            **dict.fromkeys(("cache_hit", "cache_miss"), span(0, 0)),
        },
        "batch_stats": [
            {"batch_size": rows, **compute(runs.count, runs.seconds)}
            for rows, runs in sorted(executions.by_rows.items())
        ],
    }


def _sizes(port: Port) -> list[int]:
    """The protocol has no word for an unknown rank, so that looks like one axis of any size."""
    return [-1] if port.shape is None else [-1 if isinstance(n, str) else n for n in port.shape]
