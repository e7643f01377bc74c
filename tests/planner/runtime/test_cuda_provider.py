import pytest

from fuseline_planner.runtime.cuda_provider import (
    WrongResult,
    compare_with_cpu,
    cuda_provider_problem,
    ort_kernel_problem,
)
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin.runtime import RUNTIME

pytestmark = pytest.mark.usefixtures("card")


def test_a_provider_may_start_on_a_card_that_runs_none_of_its_kernels():
    assert cuda_provider_problem(0) is None
    assert "no kernel image" in ort_kernel_problem(0)


def test_kernels_that_report_success_are_judged_by_their_results(monkeypatch):
    monkeypatch.setattr(RUNTIME, "ortKernel", lambda name: None)
    with pytest.raises(WrongResult, match="from the CPU's"):
        compare_with_cpu("ort_kernels", 0)
