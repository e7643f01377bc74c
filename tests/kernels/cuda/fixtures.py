"""Import these into a test module or a conftest.py to use them there."""

import ctypes
import gc
import os

import pytest

from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from tests.kernels.cuda.standin.building import library, named_libraries
from tests.kernels.cuda.standin.card import Card
from tests.kernels.cuda.standin.driver import DRIVER
from tests.kernels.cuda.standin.runtime import RUNTIME


def _fresh_driver(monkeypatch):
    monkeypatch.setenv(DRIVER_VARIABLE, str(library()))
    DRIVER.calls.clear()
    DRIVER.launches.clear()


def _leave_driver():
    DRIVER.forget_faults()
    RUNTIME.last_errors.clear()
    DRIVER.stack.clear()  # or the next test would start on this one's card


@pytest.fixture
def standin(monkeypatch):
    """The stand-in driver with empty logs, in force for this test and the processes it starts."""
    _fresh_driver(monkeypatch)
    yield DRIVER
    _leave_driver()


@pytest.fixture
def card(monkeypatch, tmp_path_factory):
    """A `Card` with ORT's CUDA provider, for this test's process and the processes it starts."""
    _fresh_driver(monkeypatch)
    card = Card(tmp_path_factory.mktemp("card"))
    for name, value in card.environment.items():
        monkeypatch.setenv(name, value)
    for path in named_libraries():
        ctypes.CDLL(path, os.RTLD_GLOBAL)
    yield card
    _leave_driver()
    gc.collect()  # a session that ended during a later test's capture would break it
