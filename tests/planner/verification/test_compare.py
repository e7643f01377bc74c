import ml_dtypes
import numpy as np
import pytest

from fuseline_planner.verification.compare import UNRELATED, distance, non_finite, relative_error

NAN, INF, LOWEST = np.nan, np.inf, -3.4e38


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([NAN, INF, -INF, 3, 4.5], [NAN, INF, -INF, 3, 4], 0.1),
        ([LOWEST, 3, 4.5], [LOWEST, 3, 4], 0.1),
        ([LOWEST / 2, 4], [LOWEST, 4], 0.5),
        ([NAN, 1], [1, 1], UNRELATED),
        ([1, 1], [NAN, 1], UNRELATED),
        ([INF, 1], [-INF, 1], UNRELATED),
        ([0, 0], [0, 0], 0),
        ([1e-9, 0], [0, 0], UNRELATED),
        ([], [], 0),
        ([1], [1, 1], UNRELATED),
    ],
)
def test_floats_are_compared_where_they_are_ordinary_and_must_coincide_elsewhere(
    actual, expected, error
):
    assert relative_error(np.float32(actual), np.float32(expected)) == pytest.approx(error)


def test_other_results_are_compared_in_their_own_way():
    assert relative_error(np.int64([1, 2, 3, 1000]), np.int64([1, 2, 3, 1001])) == 0.25
    assert relative_error(np.array(["a"], object), np.array(["a"], object)) == 0
    assert relative_error([{3: 1.0, 4: 0.0}], [{4: 0.0, 3: 2.0}]) == 0.5
    assert relative_error([np.ones(2)], [np.ones(2)] * 2) == UNRELATED
    assert relative_error(np.ones(2, np.float16), np.ones(2, np.float32)) == UNRELATED
    assert relative_error(*(np.array([x], ml_dtypes.bfloat16) for x in (1, 2))) == 0.5


def test_the_distance_has_no_ceiling_that_a_high_noise_floor_could_reach():
    assert distance(np.float32([3003, 4004]), np.float32([3, 4])) == pytest.approx(1000)
    assert distance(np.float32([NAN, 1]), np.float32([1, 1])) == INF


def test_nan_and_infinities_are_found_in_every_kind_of_result():
    assert non_finite(np.array([1, NAN], ml_dtypes.bfloat16)) == {"NaN"}
    assert non_finite([{3: -INF}, {3: NAN}]) == {"NaN", "an infinity"}
    assert non_finite([np.float32([LOWEST]), np.int64([1]), np.array(["nan"], object)]) == set()
