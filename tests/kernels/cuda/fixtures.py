"""Import `standin` into a test module or a conftest.py to use it there."""

import ctypes

import pytest

from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from tests.kernels.cuda.standin import library
from tests.kernels.cuda.standin.driver import DRIVER


@pytest.fixture
def standin(monkeypatch):
    """The stand-in driver with empty logs, in force for this test and the processes it starts."""
    path = str(library())
    monkeypatch.setenv(DRIVER_VARIABLE, path)
    DRIVER.calls.clear()
    DRIVER.launches.clear()
    yield DRIVER
    ctypes.CDLL(path).cuCtxSetCurrent(None)  # or the next test would start on this one's card
