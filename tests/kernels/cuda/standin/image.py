"""What a driver reads from a cubin's ELF file, and the label that names its source."""

import ctypes
import struct
from dataclasses import dataclass

from fuseline_kernels.cuda.specialization import Cubin, read_cubins
from tests.kernels.cuda.standin.errors import Code, require

_HEADER = struct.Struct("<4s4xB7x16xQQIHHHHHH")
_SECTION = struct.Struct("<I20xQQ24x")
_REQUIRED_THREADS, _PARAMETER, _REGISTERS = 0x10, 0x17, 0x2F


@dataclass(frozen=True)
class Image:
    cubin: Cubin
    capability: int
    entry: str
    threads: int
    registers: int
    parameter_bytes: tuple[int, ...]


def _attributes(section):
    """The records of a .nv.info section that carry a payload."""
    at = 0
    while at < len(section):
        form, kind, size = struct.unpack_from("<BBH", section, at)
        size = size if form == 4 else 0
        yield kind, section[at + 4 : at + 4 + size]
        at += 4 + size


def read_image(address):
    """A driver is given no length, so the ELF header has to say where the file ends."""
    require(ctypes.string_at(address, 4) == b"\x7fELF", Code.INVALID_IMAGE, "no ELF file")
    header = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    _, abi, programs_at, sections_at, flags, _, program_size, programs, _, count, names = header
    end = max(programs_at + programs * program_size, sections_at + count * _SECTION.size)
    label = ctypes.string_at(address + end).rindex(b"FSL2") + 16
    cubin = next(read_cubins(ctypes.string_at(address, end + label)), None)
    require(cubin, Code.INVALID_IMAGE, "the image is damaged")

    elf = cubin.elf
    table = [_SECTION.unpack_from(elf, sections_at + i * _SECTION.size) for i in range(count)]
    strings = elf[table[names][1] :]
    sections = {
        strings[name : strings.index(0, name)].decode(): elf[start : start + size]
        for name, start, size in table
    }
    (entry,) = (name.removeprefix(".text.") for name in sections if name.startswith(".text."))
    records = [*_attributes(sections[".nv.info"]), *_attributes(sections[f".nv.info.{entry}"])]
    parameters = sorted(
        struct.unpack("<4xH2xI", body) for kind, body in records if kind == _PARAMETER
    )
    return Image(
        cubin,
        capability=(flags >> 8 if abi >= 8 else flags) & 0xFF,
        entry=entry,
        threads=struct.unpack_from("<I", dict(records)[_REQUIRED_THREADS])[0],
        registers=struct.unpack_from("<4xI", dict(records)[_REGISTERS])[0],
        parameter_bytes=tuple(word >> 18 for _, word in parameters),
    )
