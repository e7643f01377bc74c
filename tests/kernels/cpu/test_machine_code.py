"""The inner loops of the 8-bit products, as built. Few machines run all the instruction sets."""

import platform
import re
import subprocess
from functools import cache

import pytest

from fuseline_kernels import library_path

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 instructions"),
]


@cache
def inner_loops():
    """The instructions from the target of each backward jump to that jump, with no loop inside."""
    command = ["objdump", "--disassemble", "--no-show-raw-insn", library_path()]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loops, since = [], {}
    for address, instruction in re.findall(r"^ +([0-9a-f]+):\t(.*)$", listing, re.MULTILINE):
        since[address] = instruction
        jump = re.match(r"j(?!mp)\w+ +([0-9a-f]+) ", instruction)
        if jump and jump[1] in since:
            loops.append(list(since.values())[list(since).index(jump[1]) :])
            since = {}
    return loops


@pytest.mark.parametrize(
    ("product", "sums"),
    [
        pytest.param(r"vpdpbusd .*zmm", 18, id="avx512_vnni"),
        pytest.param(r"\{vex\} vpdpbusd .*ymm", 12, id="avx2_vnni"),
        pytest.param(r"vpmaddubsw .*zmm", 18, id="avx512"),
        pytest.param(r"vpmaddubsw .*ymm", 12, id="avx2"),
    ],
)
def test_a_full_tile_keeps_its_sums_in_registers(product, sums):
    """A turn of the loop takes four steps, each with one product for each vector of sums."""
    loops = [
        loop
        for loop in inner_loops()
        if sum(bool(re.match(product, each)) for each in loop) == 4 * sums
    ]
    assert loops
    # It stores no vector, and loads only the weights: four steps of one row of the six.
    moves = re.compile(r"vmov\w+ +(.*\(.*\),%[yz]mm|%[yz]mm\d+,.*\()|.*\(%rsp\).*%[yz]mm")
    assert min(sum(bool(moves.match(each)) for each in loop) for loop in loops) == 4 * sums // 6
