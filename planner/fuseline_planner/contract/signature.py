"""A model's inputs and outputs, as its file declares them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, TypeAlias

from fuseline_planner.contract.record import Record

# The Open Inference Protocol's names, and two of ours for outputs that are not tensors.
Datatype: TypeAlias = Literal[
    "BOOL",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FP16",
    "BF16",
    "FP32",
    "FP64",
    "BYTES",
    "SEQUENCE",
    "MAP",
]


class Port(Record):
    name: str
    datatype: Datatype
    # An axis is a size, a name, or -1 if it has neither. None: the file does not give the rank.
    shape: tuple[int | str, ...] | None
    optional: bool = False  # an input that a request may leave out, as when it has a default

    @property
    def shape_text(self) -> str:
        """For messages, as in "[batch, 384]"."""
        return f"[{', '.join(map(str, self.shape or ()))}]"

    def takes(self, shape: Sequence[int]) -> bool:
        """Axes that share a name may differ: exporters reuse names, and models may not mind."""
        for declared, size in zip(self.shape or (), shape, strict=False):
            if declared not in (size, -1) and not isinstance(declared, str):
                return False
        return self.shape is None or len(shape) == len(self.shape)


class Signature(Record):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @cached_property
    def input_named(self) -> dict[str, Port]:
        return {port.name: port for port in self.inputs}

    @cached_property
    def output_named(self) -> dict[str, Port]:
        return {port.name: port for port in self.outputs}
