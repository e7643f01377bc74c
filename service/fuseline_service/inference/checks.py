"""Checking a request against the model's signature, before it takes a place in the queue."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from fuseline_planner.signature import Port, Signature
from fuseline_service.errors import ServiceError, suggest
from fuseline_service.inference.raw_tensors import Array

T = TypeVar("T")


def check_inputs(
    signature: Signature, given: Mapping[str, T], decode: Callable[[str, T, str], Array]
) -> dict[str, Array]:
    """`decode` takes an input's name, its form on the wire and the model's datatype for it."""
    ports = {port.name: port for port in signature.inputs}
    _refuse_unknown("input", list(given), ports)
    if missing := [repr(name) for name, p in ports.items() if not (p.optional or name in given)]:
        noun = "input" if len(missing) == 1 else "inputs"
        raise ServiceError("invalid_input", f"the request lacks the {noun} {', '.join(missing)}")
    tensors = {name: decode(name, value, ports[name].datatype) for name, value in given.items()}
    for name, tensor in tensors.items():
        _check_shape(ports[name], tensor.shape)
    return tensors


def check_outputs(
    signature: Signature, asked: Sequence[str] | None, tensors_only: bool
) -> list[str]:
    ports = {port.name: port for port in signature.outputs}
    _refuse_unknown("output", asked or (), ports)
    names = list(dict.fromkeys(asked or ports))
    kept = [name for name in names if is_tensor(ports[name])] if tensors_only else names
    if len(kept) < len(names) and (asked or not kept):
        port = next(ports[name] for name in names if name not in kept)
        message = f"output {port.name!r} is a {port.datatype}, which only POST /infer can return"
        raise ServiceError("invalid_input", message)
    return kept


def is_tensor(port: Port) -> bool:
    return port.datatype not in ("SEQUENCE", "MAP")


def _refuse_unknown(role: str, names: Sequence[str], ports: Mapping[str, Port]) -> None:
    for name in names:
        if name not in ports:
            message = f"the model has no {role} {name[:200]!r}; {suggest(name, ports)}"
            raise ServiceError("invalid_input", message)


def _check_shape(port: Port, shape: tuple[int, ...]) -> None:
    # Axes that share a name may still differ: exporters reuse names, and the model may not mind.
    if port.shape is None or (
        len(shape) == len(port.shape)
        and all(
            isinstance(declared, str) or declared in (-1, size)
            for declared, size in zip(port.shape, shape, strict=True)
        )
    ):
        return
    remedy = '; send an empty tensor as {"shape": [...], "data": []}' if 0 in shape else ""
    raise ServiceError(
        "invalid_input",
        f"input {port.name!r} has the shape {list(shape)}, but the model takes"
        f" [{', '.join(map(str, port.shape))}]{remedy}",
    )
