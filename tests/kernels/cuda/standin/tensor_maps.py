"""Tensor maps: the driver's checks, as cuda.h lists them, and what TMA does with a map."""

import ctypes
import struct
from dataclasses import dataclass

import numpy as np

from tests.kernels.cuda.standin.errors import Code, require

MAP_BYTES = 128
TFLOAT32 = 11
# By CUtensorMapDataType: Triton's name for the elements, and their bytes.
_TYPES = {
    0: ("uint8", 1),
    3: ("int32", 4),
    5: ("int64", 8),
    6: ("fp16", 2),
    7: ("fp32", 4),
    9: ("bf16", 2),
    TFLOAT32: ("fp32", 4),
}
_SWIZZLE_BYTES = {0: 256 * 8, 1: 32, 2: 64, 3: 128}
_MAGIC = b"TMAP"
_LAYOUT = struct.Struct("<4sBBBxQQ5Q5Q5H")
# Some drivers set bit 85 for a small tensor too, with which Blackwell faults now and then.
_LARGE_FLAG, _LARGE_BYTES = 1 << 21, 128 * 1024


def _read(address, kind, count):
    return list((kind * count).from_address(address))


def encode(capability, out, data_type, rank, start, shape, strides, box, steps, *options):
    """Writes the map in a layout of our own, since a real one is opaque too."""

    def check(condition, detail):
        require(condition, Code.INVALID_VALUE, f"a tensor map's {detail}")

    interleave, swizzle, promotion, fill = options
    check(capability >= 90, f"card is sm_{capability}")
    check(out % 64 == 0, "own address is not aligned to 64 bytes")
    check(data_type in _TYPES, f"type {data_type}")
    check(1 <= rank <= 5, f"rank of {rank}")
    check(start and start % 16 == 0, f"tensor starts at {start:#x}")
    size = _TYPES[data_type][1]
    shape, box = _read(shape, ctypes.c_uint64, rank), _read(box, ctypes.c_uint32, rank)
    strides = _read(strides, ctypes.c_uint64, rank - 1)
    check(all(0 < length <= 2**32 for length in shape), f"shape {shape}")
    check(all(stride % 16 == 0 and stride < 2**40 for stride in strides), f"strides {strides}")
    check(all(0 < length <= 256 for length in box) and box[0] * size % 16 == 0, f"box {box}")
    check(box[0] * size <= _SWIZZLE_BYTES.get(swizzle, 0), f"box {box} with swizzle {swizzle}")
    check(promotion <= 3, f"L2 promotion {promotion}")
    plain = not interleave and not fill and set(_read(steps, ctypes.c_uint32, rank)) == {1}
    check(plain, "interleave, fill or element strides, which the stand-in lacks")
    axes = (n for each in (shape, [size, *strides], box) for n in (*each, *[0] * (5 - rank)))
    flags = _LARGE_FLAG if capability >= 100 else 0
    packed = _LAYOUT.pack(_MAGIC, data_type, swizzle, rank, flags, start, *axes)
    ctypes.memmove(out, packed.ljust(MAP_BYTES, b"\0"), MAP_BYTES)


@dataclass(frozen=True)
class Descriptor:
    """A kernel's parameter: the bytes of a map, and what the kernel was compiled to expect."""

    encoded: bytes
    element: str
    block: tuple[int, ...]
    box: object  # the cubin's `Box`

    @property
    def rounds(self):
        return _LAYOUT.unpack_from(self.encoded)[1] == TFLOAT32

    def locate(self, corner):
        """The addresses of the block's elements, and which of them lie inside the tensor."""
        magic, data_type, swizzle, rank, flags, start, *axes = _LAYOUT.unpack_from(self.encoded)
        require(magic == _MAGIC, Code.ILLEGAL_ADDRESS, "TMA was given no tensor map")
        shape, strides, box = (tuple(axes[at : at + rank][::-1]) for at in (0, 5, 10))
        last_byte = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        sound = last_byte >= _LARGE_BYTES or not flags & _LARGE_FLAG
        require(sound, Code.ILLEGAL_ADDRESS, "the map of a small tensor has bit 85 set")
        # A card would wait for bytes that never come, or read shared memory in the wrong order.
        given = (_TYPES[data_type][0], box, swizzle)
        element = "uint8" if self.element == "int8" else self.element  # TMA has no signed bytes
        expected = (element, self.box.shape, self.box.swizzle)
        require(given == expected, Code.LAUNCH_FAILED, f"a tensor map of {given}, not {expected}")
        require(corner[-1] * strides[-1] % 16 == 0, Code.MISALIGNED_ADDRESS, "a TMA box's start")
        spans = (
            first + np.arange(length) for first, length in zip(corner, self.block, strict=True)
        )
        addresses, inside = np.int64(start), True
        for index, length, stride in zip(np.ix_(*spans), shape, strides, strict=True):
            addresses = addresses + index * stride
            inside = inside & (index >= 0) & (index < length)
        return addresses.view(np.uint64), inside
