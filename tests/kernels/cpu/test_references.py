import numpy as np
import pytest

from benchmarks.conformance import cases, paged_cases
from benchmarks.conformance.accuracy import check, start
from fuseline_kernels import targets

CASES = [*cases.CASES, *paged_cases.CASES]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernel_agrees_with_its_reference(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_number_of_threads_changes_no_bit(case):
    backend, inputs = targets.select("cpu"), case.inputs(case.sizes[-1])
    one, many = (start(backend, case.problem, case.weights(), threads=n)(*inputs) for n in (1, 5))
    for alone, shared in zip(one, many, strict=True):
        np.testing.assert_array_equal(alone, shared)
