"""Checking a request against the model's signature, before it takes a place in the queue."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeVar

from fuseline_planner.contract.signature import Port, Signature
from fuseline_service.errors import ServiceError, suggest
from fuseline_service.tensors.empty import check_empty_shape
from fuseline_service.tensors.raw_codec import Array

T = TypeVar("T")


def check_inputs(
    signature: Signature, given: Mapping[str, T], decode: Callable[[str, T, str], Array]
) -> dict[str, Array]:
    """`decode` takes an input's name, its form on the wire and the model's datatype for it."""
    ports, tensors = signature.input_named, {}
    if given.keys() != ports.keys():
        _refuse_unknown("input", given, ports)
        _refuse_missing(given, ports)
    for name, value in given.items():
        tensors[name] = decode(name, value, ports[name].datatype)
        if not ports[name].takes(tensors[name].shape):
            raise _misshapen(ports[name], tensors[name].shape)
        check_empty_shape(name, tensors[name], ports[name].shape)
    return tensors


def check_outputs(
    signature: Signature, asked: Sequence[str] | None, tensors_only: bool
) -> list[str]:
    ports = signature.output_named
    if asked:
        _refuse_unknown("output", asked, ports)
    names = list(dict.fromkeys(asked) if asked else ports)
    if not tensors_only or all(map(is_tensor, signature.outputs)):
        return names
    kept = [name for name in names if is_tensor(ports[name])]
    if len(kept) < len(names) and (asked or not kept):
        port = next(ports[name] for name in names if name not in kept)
        message = f"output {port.name!r} is a {port.datatype}, which only POST /infer can return"
        raise ServiceError("invalid_input", message)
    return kept


def is_tensor(port: Port) -> bool:
    return port.datatype not in ("SEQUENCE", "MAP")


def _refuse_unknown(role: str, names: Iterable[str], ports: Mapping[str, Port]) -> None:
    for name in names:
        if name not in ports:
            message = f"the model has no {role} {name[:200]!r}; {suggest(name, ports)}"
            raise ServiceError("invalid_input", message)


def _refuse_missing(given: Container[str], ports: Mapping[str, Port]) -> None:
    if missing := [repr(name) for name, p in ports.items() if not (p.optional or name in given)]:
        noun = "input" if len(missing) == 1 else "inputs"
        raise ServiceError("invalid_input", f"the request lacks the {noun} {', '.join(missing)}")


def _misshapen(port: Port, shape: tuple[int, ...]) -> ServiceError:
    remedy = '; send an empty tensor as {"shape": [...], "data": []}' if 0 in shape else ""
    return ServiceError(
        "invalid_input",
        f"input {port.name!r} has the shape {list(shape)}, but the model takes"
        f" {port.shape_text}{remedy}",
    )
