import pytest

from fuseline_kernels import targets
from fuseline_kernels.cpu.backend import instruction_sets


@pytest.fixture(params=instruction_sets())
def backend(request, monkeypatch):
    """The CPU back end, held to each instruction set that this machine runs."""
    monkeypatch.setenv("FUSELINE_CPU_ISA", request.param)
    return targets.select("cpu")
