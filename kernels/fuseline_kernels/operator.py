"""Writes a program as the attributes of an ONNX node. native/program/decode.cpp reads them."""

import struct
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import reduce
from typing import TypeAlias, TypeVar

import numpy as np

from fuseline_kernels.extents import Atom, Extent, Guard, symbol_name, terms
from fuseline_kernels.program import Argument, Bucket, Launch, Nonce, Pointer, Program, TensorMap
from fuseline_kernels.tensors import Array, Tensor

DOMAIN = "ai.fuseline"
VERSION = 1

Attributes: TypeAlias = dict[str, list[int] | Array]

_FORMAT = 1
OP_TYPES = {"cpu": "CpuProgram", "cuda": "CudaProgram"}
# fmt: off
_ONNX_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7,
    "object": 8, "bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13,
    "complex64": 14, "complex128": 15, "bfloat16": 16,
}
# fmt: on

_Term = IntEnum("_Term", "constant axis add multiply div min max", start=0)
_Kind = IntEnum("_Kind", "null integer real input output workspace nonce tensor_map", start=0)
_Item = TypeVar("_Item")


def encode(program: Program) -> tuple[str, Attributes]:
    """The node's op type and its attributes."""
    encoder = _Encoder(program)
    words = [int(word) for word in encoder.words()]
    return OP_TYPES[program.backend], {"words": words, "bytes": np.array(encoder.bytes, np.uint8)}


def _list(items: Sequence[_Item], write: Callable[[_Item], Iterable[int]]) -> list[int]:
    return [len(items), *(word for item in items for word in write(item))]


class _Encoder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs = (*program.inputs, *program.weights, *program.witnesses)
        self.bytes = bytearray()
        self.terms: dict[tuple[int, int, int], int] = {}
        self.extents: dict[Extent, int] = {}
        launches = [launch for bucket in program.buckets for launch in bucket.launches]
        self.cubins = list(dict.fromkeys(each.code.cubin for each in launches if each.code))
        self.axes: dict[str, tuple[int, int]] = {}
        for slot, tensor in enumerate(self.inputs):
            for axis, extent in enumerate(tensor.shape):
                if (name := symbol_name(extent)) is not None:
                    self.axes.setdefault(name, (slot, axis))

    def words(self) -> list[int]:
        body = [
            *_list(self.inputs, self.tensor),
            len(self.program.witnesses),
            *_list(self.program.outputs, self.tensor),
            *self.extent(self.program.rows),
            *_list(self.program.guards, self.guard),
            *_list(self.cubins, self.text),
            *_list(self.program.buckets, self.bucket),
        ]
        if self.program.updated:
            body += _list(self.program.updated, lambda slot: [slot])
        return [_FORMAT, *_list(list(self.terms), list), *body]

    def text(self, value: str | bytes) -> list[int]:
        data = value.encode() if isinstance(value, str) else value
        self.bytes += data
        return [len(self.bytes) - len(data), len(data)]

    def term(self, kind: _Term, a: int, b: int = 0) -> int:
        return self.terms.setdefault((kind, a, b), len(self.terms))

    def fold(self, kind: _Term, operands: Iterable[int]) -> int:
        return reduce(lambda a, b: self.term(kind, a, b), operands)

    def atom(self, atom: Atom) -> int:
        if atom.kind != "symbol":
            return self.fold(_Term[atom.kind], (self.extent(each)[0] for each in atom.operands))
        if atom.text not in self.axes:
            raise ValueError(f"no axis of an input or a witness gives the size of {atom.text}")
        return self.term(_Term.axis, *self.axes[atom.text])

    def extent(self, extent: Extent) -> list[int]:
        if extent not in self.extents:
            products = []
            for monomial, factor in terms(extent) or [((), 0)]:
                scale = [self.term(_Term.constant, factor)] if factor != 1 or not monomial else []
                products.append(self.fold(_Term.multiply, [*map(self.atom, monomial), *scale]))
            self.extents[extent] = self.fold(_Term.add, products)
        return [self.extents[extent]]

    def tensor(self, tensor: Tensor) -> list[int]:
        dtype = np.dtype(tensor.dtype)
        return [
            _ONNX_TYPES[dtype.name],
            dtype.itemsize,
            *self.text(f"{dtype.name}{list(tensor.shape)}"),
            *_list(tensor.shape, self.extent),
        ]

    def guard(self, guard: Guard) -> list[int]:
        sides = [*self.extent(guard.left), *self.extent(guard.right)]
        return [*sides, guard.relation == "==", *self.text(str(guard))]

    def argument(self, argument: Argument) -> list[int]:
        match argument:
            case None:
                return [_Kind.null]
            case float():
                with np.errstate(over="ignore"):
                    return [_Kind.real, *struct.unpack("=I", np.float32(argument).tobytes())]
            case Pointer("weight", slot, offset):
                return [_Kind.input, len(self.program.inputs) + slot, *self.extent(offset)]
            case Pointer():
                return [_Kind[argument.space], argument.slot, *self.extent(argument.offset)]
            case Nonce():
                return [_Kind.nonce]
            case TensorMap(start, data_type, swizzle, shape, strides, box):
                axes = _list(list(zip(shape, strides, box, strict=True)), self.map_axis)
                return [_Kind.tensor_map, *self.argument(start), data_type, swizzle, *axes]
            case _:
                return [_Kind.integer, *self.extent(argument)]

    def map_axis(self, axis: tuple[Extent, Extent, int]) -> list[int]:
        size, stride, box = axis
        return [*self.extent(size), *self.extent(stride), box]

    def launch(self, launch: Launch) -> list[int]:
        words = [*self.text(launch.entry), *_list(launch.arguments, self.argument)]
        if (code := launch.code) is None:
            return [*words, False]
        words += [True, self.cubins.index(code.cubin)]
        words += [self.extent(size)[0] for size in code.grid]
        return [*words, code.block, code.shared_bytes, len(code.alignments), *code.alignments]

    def bucket(self, bucket: Bucket) -> list[int]:
        return [
            -1 if bucket.max_rows is None else bucket.max_rows,
            *_list(bucket.workspace, self.extent),
            *_list(bucket.launches, self.launch),
        ]
