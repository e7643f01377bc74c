"""Runs a configuration's `model_warmup` samples on a worker, before it takes requests."""

import asyncio
import math
import time

import numpy as np

from fuseline_service.errors import ServiceError, suggest
from fuseline_service.models.config.interface import Interface, datatype_in
from fuseline_service.models.config.parsing import Fields, invalid_config
from fuseline_service.serving.worker import Worker
from fuseline_service.tensors.raw_codec import Array, dtype_of, read_tensor

_SECONDS = 600  # for all samples together
_BYTES_IN_AN_ELEMENT = 8  # at most


async def warm_up(worker: Worker, interface: Interface, max_bytes: int) -> int:
    """Returns the number of runs. A sample that fails keeps the model from loading."""
    deadline, runs = time.monotonic() + _SECONDS, 0
    outputs = list(interface.signature.output_named)
    for sample in interface.config.fields.get("model_warmup", ()):
        try:
            inputs = await asyncio.to_thread(_inputs, sample, interface, max_bytes)
            for _ in range(max(sample.get("count", 1), 1)):
                worker.send(inputs, outputs, deadline, fall_back=True)
                if isinstance(answer := await worker.receive(), ServiceError):
                    raise answer
                runs += 1
        except ServiceError as error:
            name = sample.get("name", "")[:200]
            raise invalid_config(f"the model_warmup sample {name!r} failed: {error}") from None
    return runs


def _inputs(sample: Fields, interface: Interface, max_bytes: int) -> dict[str, Array]:
    ports, inputs = interface.signature.input_named, {}
    rows = max(sample.get("batch_size", 1), 1)
    for name, given in sample.get("inputs", {}).items():
        if name not in ports:
            raise invalid_config(f"the model has no input {name[:200]!r}; {suggest(name, ports)}")
        port, dims = ports[name], given.get("dims", [])
        if datatype_in(given) not in ("", port.datatype) or port.datatype in ("SEQUENCE", "MAP"):
            raise invalid_config(f"input {name!r} is {port.datatype} in the model")
        if min(dims, default=0) < 0 or math.prod(dims) * rows * _BYTES_IN_AN_ELEMENT > max_bytes:
            raise invalid_config(f"input {name!r} can't have the dims {dims}")
        array = _values(name, given, port.datatype, interface)
        # Where the config does not say, a batch axis is there if the model has room for it.
        unsaid = interface.batched is None and len(port.shape or ()) == len(dims) + 1
        inputs[name] = np.repeat(array[None], rows, 0) if interface.batched or unsaid else array
        if not port.takes(inputs[name].shape):
            raise invalid_config(f"input {name!r} can't have the shape {list(inputs[name].shape)}")
    return interface.to_model(inputs)


def _values(name: str, given: Fields, datatype: str, interface: Interface) -> Array:
    """For one row of a batch."""
    dims, dtype = given.get("dims", []), dtype_of(datatype)
    if file := given.get("input_data_file"):
        content = interface.config.files[f"warmup/{file}"]
        # A file may be longer than the tensor, as it may be for Triton Inference Server.
        end = None if dtype.hasobject else math.prod(dims) * dtype.itemsize
        return read_tensor(name, memoryview(content)[:end], datatype, dims)
    if dtype.hasobject:
        return np.full(dims, "", dtype)
    if given.get("random_data"):  # under 2, so that integers are valid as indices and masks
        return np.asarray(np.random.default_rng(0).uniform(0, 2, dims)).astype(dtype)
    return np.zeros(dims, dtype)
