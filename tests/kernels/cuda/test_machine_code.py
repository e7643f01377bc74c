"""What the compiler makes of every configuration. The interpreter can't show any of this."""

from dataclasses import replace

import pytest

from benchmarks.conformance.cuda_accuracy import everywhere
from benchmarks.conformance.real_sizes import REAL_SIZED
from fuseline_kernels import targets
from fuseline_kernels.cuda.compiler import Compiler
from fuseline_kernels.cuda.limits import ARCHITECTURES
from fuseline_kernels.cuda.specialization import read_cubins
from tests.kernels.cuda.machine_code import (
    instructions,
    launches,
    listing,
    resources,
    wgmma_races,
)

# The two half types differ in their instructions' suffixes alone, so the targets take turns.
HALVES = dict(zip(ARCHITECTURES, ["bf16", "fp16", "bf16", "fp16", "bf16", "fp16"], strict=True))
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
MATRIX_KERNELS = {"linear", "attention", "convolution", "expert_product"}


def tile_of(launch):
    (cubin,) = read_cubins(launch.code.cubin)
    return cubin.source.bind(lambda path, value: value)["tile"]


def has(code, prefix):
    return any(instruction.startswith(prefix) for instruction in code)


@pytest.mark.parametrize(
    ("capability", "precision"),
    [
        pytest.param(sm, precision, marks=SLOW if (sm, precision) == (90, "auto") else EXHAUSTIVE)
        for sm in ARCHITECTURES
        for precision in ("auto", HALVES[sm], "fp32")
    ],
)
def test_every_candidate_compiles_fits_and_has_no_spills(capability, precision):
    backend = targets.select(f"sm_{capability}")
    offered = {problem: backend.candidates(problem, precision) for problem in REAL_SIZED.values()}
    backend.prepare((problem, one) for problem, each in offered.items() for one in each)
    spilling = []
    for name, problem in REAL_SIZED.items():
        for launch in launches(backend, problem, offered[problem]):
            assert launch.code.shared_bytes <= ARCHITECTURES[capability].shared_bytes
            used = resources(launch)
            assert used["REG"] * launch.code.block <= 65536
            if capability == 90 and precision != "fp32" and launch.entry in MATRIX_KERNELS:
                assert not wgmma_races(listing(launch)), (name, tile_of(launch))
            if used["STACK"] or used["LOCAL"]:
                spilling.append((name, used["STACK"], tile_of(launch)))
    assert not spilling


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=() if (name, precision) == ("gated", "fp16") else SLOW)
        for name in ("gated", "attention-32", "convolution", "experts")
        for precision in ("auto", "fp16", "bf16")
    ],
)
def test_sm_90_uses_warpgroup_products_and_loads_weights_by_tma(name, precision):
    backend, problem = targets.select("sm_90"), REAL_SIZED[name]
    found = launches(backend, problem, [everywhere(backend.candidates(problem, precision)[0])])
    products = [launch for launch in found if launch.entry in MATRIX_KERNELS]
    assert products
    for launch in products:
        code = instructions(launch)
        assert has(code, "HGMMA")
        assert has(code, "UTMALDG")
    for launch in found:  # the exchange is how a TMA descriptor is published
        atomics = {
            each for each in instructions(launch) if each.startswith(("ATOM", "RED.", "REDG"))
        }
        assert all(".EXCH" in each for each in atomics)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [100, 120])
def test_later_cards_load_by_tma_with_no_call_into_the_driver(capability):
    backend, problem = targets.select(f"sm_{capability}"), REAL_SIZED["gated"]
    (launch,) = launches(backend, problem, [everywhere(backend.candidates(problem, "fp16")[0])])
    assert has(instructions(launch), "UTMALDG")
    assert b"__cuda_syscall" not in launch.code.cubin


def test_no_tf32_operand_is_overwritten_while_a_wgmma_reads_it():
    backend, problem = targets.select("sm_90"), REAL_SIZED["gated"]
    (launch,) = launches(backend, problem, [everywhere(backend.candidates(problem, "auto")[0])])
    assert not wgmma_races(listing(launch))

    # Told that it is for another card, the kernel leaves out its wait, and ptxas's fault shows.
    (cubin,) = read_cubins(launch.code.cubin)
    signature = cubin.source.signature.replace('"CAPABILITY": 90', '"CAPABILITY": 80')
    unguarded = Compiler().cubin(replace(cubin.source, signature=signature))
    assert wgmma_races(listing(replace(launch, code=replace(launch.code, cubin=unguarded.elf))))


@pytest.mark.parametrize("name", ["norm-384", "rotary", "elementwise"])
def test_kernels_bound_by_memory_move_whole_vectors(name):
    backend, problem = targets.select("sm_90"), REAL_SIZED[name]
    (launch,) = launches(backend, problem, backend.candidates(problem, "auto")[:1])
    accesses = {each for each in instructions(launch) if each.startswith(("LDG", "STG"))}
    assert accesses == {"LDG.E.128", "STG.E.128"}


@pytest.mark.slow
def test_exact_fp32_stays_off_the_tensor_cores():
    backend = targets.select("sm_90")
    for name in ("gated", "attention-32", "convolution", "routing"):
        candidate = everywhere(backend.candidates(REAL_SIZED[name], "fp32")[0])
        for launch in launches(backend, REAL_SIZED[name], [candidate]):
            assert not has(instructions(launch), ("HMMA", "HGMMA"))
