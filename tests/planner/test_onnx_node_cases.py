"""ONNX's own node tests, through the planner, wherever stock ORT passes them."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from fuseline_planner.errors import ModelError
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Placement, Session
from tests.planner.unverified import Unverified

pytestmark = pytest.mark.slow


def check(case, session, feeds):
    (_, expected), names = case.data_sets[0], [port.name for port in case.model.graph.output]
    actual = session.run(feeds)
    for name, wanted in zip(names, expected, strict=True):
        pairs = (
            zip(actual[name], wanted, strict=True)
            if isinstance(wanted, list)
            else [(actual[name], wanted)]
        )
        for got, want in pairs:
            want = onnx.numpy_helper.to_array(want) if isinstance(want, onnx.TensorProto) else want
            assert np.shape(got) == np.shape(want)
            if np.asarray(want).dtype.kind == "f":
                np.testing.assert_allclose(got, want, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(got, want)


def variants(case):
    """As it is, and with all inputs but the first as constants, which lets the engines at it."""
    given = [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for x in case.data_sets[0][0]
    ]
    feeds = dict(zip((port.name for port in case.model.graph.input), given, strict=False))
    yield case.model, {name: np.asarray(x) if np.isscalar(x) else x for name, x in feeds.items()}
    if len(given) > 1 and all(isinstance(x, np.ndarray | np.generic) for x in given):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        first, *others = feeds
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(feeds[n]), n) for n in others
        )
        del model.graph.input[1:]
        yield model, {first: np.asarray(feeds[first])}


def test_the_planner_passes_what_stock_ort_passes(tmp_path):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = collect_testcases()
    failures, passed, fused = [], 0, 0
    for case in cases:
        for model, feeds in variants(case):
            onnx.save(model, tmp_path / "stock.onnx")
            try:
                check(case, Session(tmp_path / "stock.onnx", Placement(threads=1).literal()), feeds)
            except (SessionFailure, AssertionError, TypeError, ValueError):
                continue
            try:
                plan = Unverified(tmp_path / "stock.onnx")
                check(case, plan.planned, feeds)
            except (SessionFailure, ModelError, AssertionError) as error:
                failures.append(f"{case.name}: {error!r:.300}")
            else:
                passed, fused = passed + 1, fused + bool(plan.applied)
    print(f"{passed} cases passed, {fused} of them on our kernels")
    assert not failures, "\n".join(failures)
    assert passed > 1000
    assert fused > 100
