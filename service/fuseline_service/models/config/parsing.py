"""Parses a configuration, and sorts its fields into those obeyed, ignored and refused."""

import io
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, TypeAlias

from google.protobuf import json_format, text_format

from fuseline_planner.contract.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.protocol.messages import message_class, to_dict

Fields: TypeAlias = dict[str, Any]  # those that are set, under their names in model_config.proto

PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"

_CONFIG = message_class("inference.ModelConfig")
_NO_RAGGED_BATCHES = "Fuseline pads the rows of a batch, and adds no tensors that describe it"
_REFUSED = {
    "ensemble_scheduling": "Fuseline has no ensembles; export the steps as one model",
    "sequence_batching": "Fuseline has no sequences; pass the state as inputs and outputs",
    "batch_input": _NO_RAGGED_BATCHES,
    "batch_output": _NO_RAGGED_BATCHES,
    "cc_model_filenames": "Fuseline plans one file for every card; use default_model_filename",
    "model_operations.op_library_filename": "Fuseline loads no custom operator libraries",
    "model_repository_agents.agents": "Fuseline runs no repository agents",
    "model_transaction_policy.decoupled": "Fuseline gives one response to each request",
    "input.is_shape_tensor": "only TensorRT has shape tensors",
    "output.is_shape_tensor": "only TensorRT has shape tensors",
}
_TUNING = (
    "dynamic_batching.max_queue_delay_microseconds",
    "dynamic_batching.preferred_batch_size",
    "dynamic_batching.preserve_ordering",
    "dynamic_batching.priority_levels",
    "dynamic_batching.default_priority_level",
    "dynamic_batching.priority_queue_policy",
    "input.allow_ragged_batch",
    "instance_group.host_policy",
    "instance_group.profile",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "metric_tags",
    "model_metrics",
    "optimization",
    "response_cache",
    "runtime",
)


def text_of(content: bytes) -> str:
    """The file may have a byte order mark, or another system's line ends."""
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "replace").read()


def parse_text(text: str) -> Fields:
    try:
        return to_dict(text_format.Parse(text, _CONFIG()))
    except text_format.ParseError as error:
        if len(fault := str(error)) > 300:  # it quotes the whole line before it gives the reason
            fault = f"{fault[:100]} ... {fault[-200:]}"
        raise invalid_config(f"config.pbtxt can't be parsed, at {fault}") from None


def parse_object(given: dict[str, Any]) -> Fields:
    """`given` is the JSON form."""
    try:
        return to_dict(json_format.ParseDict(given, _CONFIG()))
    except json_format.ParseError as error:
        fault = str(error).partition("\n")[0][:300].rstrip(".")
        if "parameters" in fault:
            fault += '; parameters are like {"tuning": {"string_value": "off"}}'
        raise ServiceError("invalid_request", f"the config can't be parsed: {fault}") from None


def refuse_unsupported(fields: Fields, name: str) -> None:
    for path, reason in _REFUSED.items():
        if any(_found(fields, path)):
            raise _unsupported(f"the config's {path!r} is not supported: {reason}")
    for field, ours in (("backend", BACKEND), ("platform", PLATFORM)):
        if (given := fields.get(field, ours)) != ours:
            raise _unsupported(f"the {field} is {given[:200]!r}, and only ONNX models are served")
    if fields.get("name", name) != name:
        message = f"the config's 'name' is {fields['name'][:200]!r}, but the model is {name!r}"
        raise _unsupported(message)
    if fields.get("max_batch_size", 0) < 0:
        raise invalid_config("the config's max_batch_size can't be negative")


def ignored_fields(fields: Fields) -> list[str]:
    """Those that only tune Triton Inference Server or its back end."""
    others = [key for key in fields.get("parameters", ()) if not is_plan_option(key)]
    tuning = [path for path in _TUNING if any(_found(fields, path))]
    return [*tuning, *(f"parameters.{key[:200]}" for key in others)]


def is_plan_option(parameter: str) -> bool:
    """A misspelt option counts, so that it is refused instead of ignored."""
    return bool(get_close_matches(parameter[:200], list(Options.model_fields), cutoff=0.85))


def invalid_config(message: str) -> ServiceError:
    return ServiceError("invalid_model_config", message)


def _found(fields: Fields, path: str) -> Iterator[bool]:
    """Whether a field is set, for each message that could have it."""
    outer, _, inner = path.partition(".")
    if not inner:
        yield outer in fields
    elif parts := fields.get(outer):
        yield from (inner in part for part in (parts if isinstance(parts, list) else [parts]))


def _unsupported(message: str) -> ServiceError:
    return ServiceError("unsupported_feature", message)
