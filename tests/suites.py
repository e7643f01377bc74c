"""Splits a test's parameters between `make test` and `make test-slow`."""

import pytest


def sampled(cases, *, fast):
    """Marks the cases as slow, except those in `fast`. A tuple is a case of several arguments."""
    cases = list(cases)
    assert all(case in cases for case in fast)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in fast else pytest.mark.slow,
        )
        for case in cases
    ]
