"""The inputs and outputs that a configuration shows to clients, and their way to the model's."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuseline_planner.contract.signature import Port, Signature
from fuseline_service.errors import ServiceError, suggest
from fuseline_service.models.config.parsing import Fields, invalid_config, text_of
from fuseline_service.store.records import TritonConfig
from fuseline_service.tensors.raw_codec import Array


class _Reshape(NamedTuple):
    """Neither shape has the batch axis. Their axes of any size, -1, pair up in order."""

    source: Sequence[int]
    target: Sequence[int]

    def apply(self, name: str, array: Array, batch_axes: int) -> Array:
        own = array.shape[batch_axes:]
        if not _agree(own, self.source):
            raise invalid_config(
                f"the model gave {name!r} the shape {list(array.shape)}, which the config's"
                f" reshape, {list(self.source)}, does not describe"
            )
        free = (size for size, declared in zip(own, self.source, strict=True) if declared == -1)
        sizes = [next(free) if size == -1 else size for size in self.target]
        return array.reshape((*array.shape[:batch_axes], *sizes))


class Interface:
    """Raises `ServiceError` if the configuration does not fit the model.

    An input that it leaves out is as the model has it. So are the outputs, if it lists none.
    """

    def __init__(self, config: TritonConfig, model: Signature) -> None:
        self.config, fields = config, config.fields
        self.max_rows: int = fields.get("max_batch_size", 0)
        # Whether shapes have a batch axis before the config's `dims`. None if it does not say.
        self.batched = _has_batch_axis(fields, model)
        self._model = model
        self._reshapes: dict[tuple[str, str], _Reshape] = {}
        listed = self._ports("input", model.input_named)
        outputs = self._ports("output", model.output_named)
        self.signature = Signature(
            inputs=tuple(listed.get(port.name, port) for port in model.inputs),
            outputs=tuple(outputs.values()) or model.outputs,
        )
        with_rows = [port for port in model.inputs if port.name in listed or not port.optional]
        self._with_rows = {port.name for port in with_rows} if self.max_rows else set()
        for port in with_rows if self.max_rows else ():
            _check_batch_axis(port, self.max_rows)
        self.labels = {
            output["name"]: text_of(config.files[output["label_filename"]]).split("\n")
            for output in fields.get("output", ())
            if "label_filename" in output
        }

    def to_model(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """`inputs` fit `signature`."""
        rows = {name: len(x) for name, x in inputs.items() if name in self._with_rows and x.ndim}
        if len(set(rows.values())) > 1:
            counts = ", ".join(f"{name!r} has {count}" for name, count in rows.items())
            raise ServiceError("invalid_input", f"the inputs differ in their batch size: {counts}")
        if (count := max(rows.values(), default=0)) > self.max_rows:
            raise ServiceError(
                "invalid_input",
                f"the batch size is {count}, and the model's max_batch_size is {self.max_rows};"
                " send fewer rows at a time, or raise it in the config",
            )
        reshaped = self._reshaped("input", inputs)
        for name, array in reshaped.items():
            if not (port := self._model.input_named[name]).takes(array.shape):
                message = f"input {name!r} reaches the model as {list(array.shape)}"
                raise ServiceError("invalid_input", f"{message}, but it takes {port.shape_text}")
        return reshaped

    def from_model(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._reshaped("output", outputs)

    def _reshaped(self, role: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
        found = dict(tensors)
        for name, array in tensors.items():
            if reshape := self._reshapes.get((role, name)):
                found[name] = reshape.apply(name, array, int(bool(self.batched)))
        return found

    def _ports(self, role: str, known: Mapping[str, Port]) -> dict[str, Port]:
        ports = {}
        for given in self.config.fields.get(role, ()):
            if (name := given.get("name", "")) not in known:
                message = f"the config lists the {role} {name[:200]!r}, which the model lacks"
                raise invalid_config(f"{message}; {suggest(name, known)}")
            if name in ports:
                raise invalid_config(f"the config lists the {role} {name!r} twice")
            ports[name] = self._port(role, given, known[name])
        return ports

    def _port(self, role: str, given: Fields, port: Port) -> Port:
        subject = f"the config's {role} {port.name!r}"
        if (datatype := datatype_in(given) or port.datatype) != port.datatype:
            raise invalid_config(f"{subject} is {datatype}, but the model's is {port.datatype}")
        if not (dims := given.get("dims")):
            return port
        batch = [-1] if self.batched else []
        inner = given["reshape"].get("shape", []) if "reshape" in given else dims
        if inner == [1] and port.shape is not None and len(port.shape) == len(batch):
            inner = []  # `dims` can't be empty, so [1] stands for a scalar
        if min(dims + inner) < -1 or _elements(dims) != _elements(inner):
            raise invalid_config(f"{subject} has the dims {dims}, which can't become {inner}")
        if port.shape is not None and not _agree(batch + inner, port.shape):
            cause = f", with the batch axis of max_batch_size {self.max_rows}" * bool(batch)
            message = f"{subject} has the shape {batch + inner}{cause}"
            raise invalid_config(f"{message}, but the model's is {port.shape_text}")
        if inner != dims:
            shapes = (dims, inner) if role == "input" else (inner, dims)
            self._reshapes[role, port.name] = _Reshape(*shapes)
        shape = batch + dims
        if port.shape is not None and inner == dims:  # keep the model's names and sizes
            shape = [own if n == -1 else n for n, own in zip(shape, port.shape, strict=True)]
        return Port(
            name=port.name, datatype=port.datatype, shape=tuple(shape), optional=port.optional
        )


def datatype_in(given: Fields) -> str:
    """Under the protocol's name, or "" if none is given."""
    return str(given.get("data_type", "")).removeprefix("TYPE_").replace("STRING", "BYTES")


def _has_batch_axis(fields: Fields, model: Signature) -> bool | None:
    if fields.get("max_batch_size"):
        return True
    if "input" in fields and "output" in fields:
        return False
    # Triton Inference Server completes a partial config from the model, batch axis included.
    for role, ports in (("input", model.input_named), ("output", model.output_named)):
        for given in fields.get(role, ()):
            port = ports.get(given.get("name", ""))
            if port and port.shape is not None and "dims" in given:
                inner = given["reshape"].get("shape", ()) if "reshape" in given else given["dims"]
                return len(port.shape) == len(inner) + 1
    return None


def _check_batch_axis(port: Port, max_rows: int) -> None:
    if port.shape is not None and not (port.shape and _agree([max_rows], port.shape[:1])):
        raise invalid_config(
            f"max_batch_size is {max_rows}, but the model's input {port.name!r} has the shape"
            f" {port.shape_text}, with no first axis of any size; set max_batch_size to 0"
        )


def _agree(sizes: Sequence[int], others: Sequence[int | str]) -> bool:
    return len(sizes) == len(others) and all(
        isinstance(other, str) or -1 in (size, other) or size == other
        for size, other in zip(sizes, others, strict=True)
    )


def _elements(dims: Sequence[int]) -> tuple[int, int]:
    """The product of the fixed sizes, and the number of the others."""
    return abs(math.prod(dims)), dims.count(-1)
