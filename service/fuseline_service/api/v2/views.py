"""A model's metadata, configuration, state and statistics, in the protocol's forms."""

from typing import Any

from fuseline_planner.contract.signature import Port
from fuseline_service.api.checks import is_tensor
from fuseline_service.api.views import describe
from fuseline_service.models.deployment import Deployment
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.store.records import BuiltModel, Model

PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"

# Any number of rows is taken, since a large request is split. The field has no way to say so.
_ANY_BATCH_SIZE = 2**31 - 1


def metadata(model: Model, asked: int | None, built: BuiltModel) -> dict[str, Any]:
    def tensors(ports: tuple[Port, ...]) -> list[dict[str, Any]]:
        return [
            {"name": port.name, "datatype": port.datatype, "shape": _sizes(port)}
            for port in filter(is_tensor, ports)
        ]

    ready = [number for number, version in model.versions.items() if version.state == "ready"]
    return {
        "name": model.name,
        "versions": [*map(str, sorted(ready) if asked is None else [asked])],
        "platform": PLATFORM,
        "inputs": tensors(built.signature.inputs),
        "outputs": tensors(built.signature.outputs),
    }


def configuration(name: str, built: BuiltModel) -> dict[str, Any]:
    batched = built.plan.batching.enabled
    required = [port for port in built.signature.inputs if not port.optional]
    batch_axes = {port.shape[0] for port in required if port.shape}

    def has_batch_axis(port: Port) -> bool:
        """An optional input is never batched, so it may be anything, such as a weight."""
        first = port.shape[0] if port.shape else None
        return batched and (not port.optional or (isinstance(first, str) and first in batch_axes))

    def tensor(port: Port) -> dict[str, Any]:
        datatype = "STRING" if port.datatype == "BYTES" else port.datatype
        dims = _sizes(port)[has_batch_axis(port) :]
        return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": dims}

    return {
        "name": name,
        "platform": PLATFORM,
        "backend": BACKEND,
        "max_batch_size": _ANY_BATCH_SIZE if batched else 0,
        "input": [
            # Triton's image client reads the format.
            tensor(port) | {"format": "FORMAT_NONE", "optional": port.optional}
            for port in filter(is_tensor, built.signature.inputs)
        ],
        "output": [*map(tensor, filter(is_tensor, built.signature.outputs))],
        **({"dynamic_batching": {}} if batched else {}),
    }


def index_entry(registry: ModelRegistry, name: str, number: int) -> dict[str, str]:
    view = describe(registry, name, number)
    entry = {"name": name, "version": str(number)}
    if view.state in ("ready", "building"):
        return entry | {"state": "READY" if view.state == "ready" else "LOADING"}
    return entry | {"state": "UNAVAILABLE", "reason": view.error or view.state}


def statistics(name: str, number: int, deployment: Deployment) -> dict[str, Any]:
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
