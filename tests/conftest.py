import gc
import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle BLAS threads would otherwise spin on the cores that the other test processes need.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
pytest.register_assert_rewrite("tests.service.harness", "tests.service.datatypes")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Nearly all that collection makes stays, so the garbage collector would search it in vain."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Hides what earlier files left from the collector, which runs after each test on a card."""
    gc.collect()
    gc.freeze()
