import numpy as np
import pytest

from benchmarks.conformance.accuracy import start
from benchmarks.conformance.cases import B, N
from fuseline_kernels.problems.unpadding import Unpadding
from fuseline_kernels.tensors import Tensor


def unpadded(backend, mask, fixed_reads=()):
    """The kernel's outputs, once they have matched the reference's."""
    problem = Unpadding.of(Tensor(mask.dtype, (B, N)), fixed_reads)
    actual = start(backend, problem, {})(mask)
    expected = problem.reference([mask], {}, dict(zip("bn", mask.shape, strict=True)))
    np.testing.assert_equal(actual, expected)
    return [each.tolist() for each in actual]


def test_real_tokens_are_laid_end_to_end_and_a_hidden_one_takes_its_rows_last(backend):
    planes, starts, count = unpadded(backend, np.array([[0, 1, 1], [1, 0, 0]]))
    assert planes == [[[1, 2, 3], [0, 0, 0]], [[1, 2, 0], [0, 0, 0]], [[1, 0, 1], [2, 2, 2]]]
    assert (starts, count) == ([0, 2, 3], [3, 0])


@pytest.mark.parametrize("row", [[0, 0, 0], [0, 2, 1], [1, -1, 0], [0, 0.5, 0], [1, np.nan, 0]])
def test_a_row_that_is_no_plain_mask_is_kept_whole(backend, row):
    assert unpadded(backend, np.float32([row, [0, 1, 0]]))[1] == [0, 3, 4]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64, np.float32])
@pytest.mark.parametrize("fixed_reads", [(), (0,), (-1, 0)])
def test_every_mask_matches_the_reference(backend, dtype, fixed_reads):
    for shape in [(0, 4), (3, 0), (1, 1), (40, 5)]:
        mask = np.random.default_rng(0).random(shape) < 0.6
        unpadded(backend, mask.astype(dtype), fixed_reads)
