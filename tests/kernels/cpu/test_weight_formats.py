from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance.accuracy import check, start
from benchmarks.conformance.cases import CASES, Case, linear
from fuseline_kernels import targets
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.weight_formats import STORED_TYPES

PRODUCTS = [case for case in CASES if isinstance(case.problem, Linear | Experts)]

narrow_formats = pytest.mark.parametrize("weight_format", ["fp16", "bf16"])


def stored_as(case, weight_format):
    return replace(case, problem=replace(case.problem, weight_format=weight_format))


@narrow_formats
@pytest.mark.parametrize("case", PRODUCTS, ids=str)
def test_narrow_weights_agree_with_the_reference(backend, case, weight_format):
    check(backend, stored_as(case, weight_format))


@narrow_formats
@pytest.mark.parametrize("rows", [1, 5, 64])
def test_every_narrow_value_is_widened_exactly(backend, weight_format, rows):
    """Subnormals, infinities and NaN are among the 65,536; three more make the width odd."""
    bits = np.arange(2**16 + 3).astype(np.uint16)
    weight = bits.view(STORED_TYPES[weight_format])[None]
    run = start(backend, linear(1, bits.size, weight_format=weight_format), {"weight0": weight})
    (actual,) = run(np.ones((rows, 1), np.float32))
    np.testing.assert_array_equal(actual, weight.astype(np.float32).repeat(rows, 0))


@narrow_formats
def test_narrow_weights_give_the_bits_of_their_fp32_copy_from_half_the_memory(
    backend, weight_format
):
    wide = Case("", linear(401, 100, has_bias=True, activation="gelu"), ())
    narrow = stored_as(wide, weight_format)
    weights, sizes = narrow.weights(), []
    for problem in (wide.problem, narrow.problem):
        (packed,) = backend.pack(problem, backend.candidates(problem, "auto")[0], weights)
        sizes.append(packed.nbytes)
    assert sizes[1] / sizes[0] == pytest.approx((401 * 2 + 4) / (401 * 4 + 4))
    runs = [start(backend, each.problem, weights) for each in (wide, narrow)]
    for rows in (1, 9, 70):
        np.testing.assert_array_equal(*(run(*wide.inputs({"n": rows})) for run in runs))


@pytest.mark.parametrize("weight_format", STORED_TYPES)
@pytest.mark.parametrize("planned_on", ["avx2", "avx512"])
@pytest.mark.parametrize("name", ["linear-deep", "linear-gated-bias", "experts-spread"])
def test_weights_packed_for_another_machine_agree_with_the_reference(
    backend, name, planned_on, weight_format
):
    case = stored_as(next(each for each in PRODUCTS if each.name == name), weight_format)
    foreign = targets.select("cpu")
    foreign.hardware = planned_on
    check(foreign, case)
