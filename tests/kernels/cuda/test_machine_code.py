"""What the compiler makes of every configuration. The interpreter can't show any of this."""

import re
from dataclasses import replace

import pytest

from benchmarks.conformance.cuda_accuracy import everywhere
from benchmarks.conformance.real_sizes import REAL_SIZED
from fuseline_kernels import targets
from fuseline_kernels.cuda.compiler import Compiler
from fuseline_kernels.cuda.limits import ARCHITECTURES
from fuseline_kernels.cuda.specialization import read_cubins
from fuseline_kernels.problems.linear import Linear
from tests.kernels.cuda.machine_code import (
    configured,
    instructions,
    launches,
    listing,
    resources,
    wgmma_races,
)

# The two half types differ in their instructions' suffixes alone, so the targets take turns.
HALVES = dict(zip(ARCHITECTURES, ["bf16", "fp16", "bf16", "fp16", "bf16", "fp16"], strict=True))
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
MATRIX_KERNELS = {"linear", "persistent_linear", "attention", "convolution", "expert_product"}


def tile_of(launch):
    (cubin,) = read_cubins(launch.code.cubin)
    return cubin.source.bind(lambda path, value: value).get("tile")


def has(code, prefix):
    return any(instruction.startswith(prefix) for instruction in code)


def real_sized(precision):
    """The precision int8 changes only the products with float weights."""
    if precision != "int8":
        return REAL_SIZED
    linear = {name: each for name, each in REAL_SIZED.items() if isinstance(each, Linear)}
    return {name: each for name, each in linear.items() if not each.integers}


def assert_fit_without_spills(capability, precision, problems, most_candidates=None):
    backend = targets.select(f"sm_{capability}")
    offered = {
        problem: backend.candidates(problem, precision)[:most_candidates]
        for problem in problems.values()
    }
    backend.prepare((problem, one) for problem, each in offered.items() for one in each)
    spilling = []
    for name, problem in problems.items():
        for launch in launches(backend, problem, offered[problem]):
            assert launch.code.shared_bytes <= ARCHITECTURES[capability].shared_bytes
            used = resources(launch)
            assert used["REG"] * launch.code.block <= 65536
            if capability == 90 and precision != "fp32" and launch.entry in MATRIX_KERNELS:
                assert not wgmma_races(listing(launch)), (name, tile_of(launch))
            if used["STACK"] or used["LOCAL"]:
                spilling.append((name, launch.entry, used["STACK"], tile_of(launch)))
    assert not spilling


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("capability", "precision"),
    [(sm, precision) for sm in ARCHITECTURES for precision in ("auto", HALVES[sm], "fp32", "int8")],
)
def test_every_candidate_compiles_fits_and_has_no_spills(capability, precision):
    assert_fit_without_spills(capability, precision, real_sized(precision))


@SLOW
def test_the_defaults_for_sm_90_compile_fit_and_have_no_spills():
    """A problem's other candidates are mostly the defaults of its other buckets."""
    assert_fit_without_spills(90, "auto", REAL_SIZED, most_candidates=1)


@pytest.mark.parametrize(
    ("capability", "name", "precision"),
    [
        pytest.param(sm, *case, marks=SLOW if sm == 90 or (sm, i) == (80, 0) else EXHAUSTIVE)
        for sm in ARCHITECTURES
        for i, case in enumerate(
            [("dynamic-int8", "auto"), ("static-int8", "auto"), ("gated", "int8")]
        )
    ],
)
def test_bytes_meet_on_the_integer_tensor_cores(capability, name, precision):
    backend, problem = targets.select(f"sm_{capability}"), REAL_SIZED[name]
    default = backend.candidates(problem, precision)[0]
    for bucket in (0, -1):
        *rounding, product = launches(backend, problem, [everywhere(default, bucket)])
        code = instructions(product)
        # Warpgroups and tensor memory take tiles of 64 rows or more.
        large = {90: "IGMMA", 100: ("UTCIMMA", "IMMA")}.get(capability, "IMMA")
        assert has(code, large if tile_of(product).M >= 64 else "IMMA")
        assert not has(code, ("HMMA", "HGMMA", "UTCHMMA", "IDP"))
        assert has(code, "UTMALDG") == (capability >= 90)
        assert not any(resources(launch)["STACK"] for launch in (*rounding, product))


@pytest.mark.slow
def test_4_bit_weights_are_widened_for_the_tensor_cores_with_no_conversion_instruction():
    backend, problem = targets.select("sm_90"), REAL_SIZED["4-bit"]
    for launch in launches(backend, problem, backend.candidates(problem, "auto")[:1]):
        code = listing(launch).values()
        assert has(instructions(launch), "HGMMA" if tile_of(launch).M >= 64 else "HMMA")
        assert not any(waits(launch))  # the next step overwrites the one widened tile
        tile = tile_of(launch)
        for_each_thread = tile.N * tile.K // launch.code.block
        assert sum(name.startswith("I2F") for _, name, _ in code) < for_each_thread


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
    for launch in found:  # an atomic sum of floats would depend on the blocks' order
        atomics = {each for each in instructions(launch) if each.startswith(("ATOM", "RED"))}
        assert not any(re.search(r"\.B?F(16|32)", each) for each in atomics)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [100, 120])
def test_later_cards_load_by_tma_with_no_call_into_the_driver(capability):
    backend, problem = targets.select(f"sm_{capability}"), REAL_SIZED["gated"]
    (launch,) = launches(backend, problem, [everywhere(backend.candidates(problem, "fp16")[0])])
    assert has(instructions(launch), "UTMALDG")
    assert b"__cuda_syscall" not in launch.code.cubin


def waits(launch):
    """For each wait for warpgroup products, how many groups of them it lets run on."""
    code = listing(launch).values()
    return [int(found[1], 16) for _, name, found in code if name.startswith("WARPGROUP.DEPBAR")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated", "pointwise"])
def test_the_default_tf32_product_neither_rounds_in_registers_nor_waits_for_each_step(name):
    backend, problem = targets.select("sm_90"), REAL_SIZED[name]
    found = launches(backend, problem, backend.candidates(problem, "auto")[:1])
    assert len(found) > 2
    for launch in found:
        code = instructions(launch)
        assert has(code, "UTMALDG") and not has(code, ("F2FP.TF32", "LDGSTS"))
        if tile_of(launch).M >= 64:
            assert has(code, "HGMMA")
            # The loop leaves a step in flight; only the epilogue waits for all.
            assert waits(launch).count(1) == 1 and waits(launch).count(0) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "specialized"), [(90, 0), (100, 0), (100, 1)])
def test_the_persistent_product_stores_by_tma(capability, specialized):
    backend, problem = targets.select(f"sm_{capability}"), REAL_SIZED["qkv"]
    candidate = configured(backend, problem, "fp16", persistent=1, specialized=specialized)
    (launch,) = launches(backend, problem, [candidate])
    code = instructions(launch)
    assert has(code, "UTMASTG") and not has(code, "STG")
    assert has(code, "USETMAXREG") == bool(specialized)  # how groups of warps trade registers
    # One instruction stores to whichever output the tile is in, so their maps must be alike.
    (cubin,) = read_cubins(launch.code.cubin)
    assert len(cubin.boxes) == 5 and len(set(cubin.boxes[2:])) == 1


@pytest.mark.slow
def test_no_tf32_operand_is_overwritten_while_a_wgmma_reads_it():
    """A convolution gathers its pixels, so it has to round them in registers."""
    backend, problem = targets.select("sm_90"), REAL_SIZED["convolution"]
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
