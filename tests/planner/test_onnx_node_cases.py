"""ONNX's own node tests, through the planner, wherever stock ORT passes them."""

import warnings
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from fuseline_planner.contract.errors import ModelError
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.verification.compare import relative_error
from tests.planner.unverified import Unverified

pytestmark = pytest.mark.slow

# Making the cases takes seconds, so collection knows only the number of shards, not their names.
SHARDS = 8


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


@pytest.fixture(scope="session")
def all_cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return sorted(collect_testcases(), key=lambda case: case.name)


@pytest.fixture(params=range(SHARDS))
def cases(request, all_cases):
    """An operator's cases are dealt among the shards, so each holds its share of every count."""
    return all_cases[request.param :: SHARDS]


@contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"in ONNX's case {case.name}")
        raise


def test_the_planner_passes_what_stock_ort_passes(cases, tmp_path):
    failures, passed, fused = [], 0, 0
    for case in cases:
        for model, feeds in variants(case):
            onnx.save(model, tmp_path / "stock.onnx")
            try:
                check(
                    case,
                    Session(tmp_path / "stock.onnx", SessionSettings(threads=1).literal()),
                    feeds,
                )
            except (SessionFailure, AssertionError, TypeError, ValueError):
                continue
            try:
                with naming(case):
                    plan = Unverified(tmp_path / "stock.onnx")
                    check(case, plan.planned, feeds)
            except (SessionFailure, ModelError, AssertionError) as error:
                failures.append(f"{case.name}: {error!r:.300}")
            else:
                passed, fused = passed + 1, fused + bool(plan.applied)
    print(f"{passed} cases passed, {fused} of them on our kernels")
    assert not failures, "\n".join(failures)
    assert passed > 1000 / SHARDS
    assert fused > 100 / SHARDS


def with_a_batch_axis(model):
    dynamic = onnx.ModelProto()
    dynamic.CopyFrom(model)
    dynamic.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    for port in dynamic.graph.output:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    return dynamic


def test_no_operator_is_wrongly_shown_to_keep_rows_apart(cases):
    independent = 0
    for case in cases:
        *_, (model, feeds) = variants(case)
        if len(feeds) != 1 or not model.graph.input[0].type.tensor_type.shape.dim:
            continue
        ((name, x),) = feeds.items()
        x = np.concatenate([x, np.flip(x)]) if len(x) == 1 else x
        try:
            with naming(case):
                plan = Unverified(with_a_batch_axis(model))
                whole = plan.source.run({name: x})
        except (SessionFailure, ModelError):
            continue
        if plan.independence.batching.enabled and len(x):
            independent += 1
            with naming(case):
                for output, last in plan.source.run({name: x[-1:]}).items():
                    assert relative_error(last, whole[output][-1:]) < 1e-3
    print(f"{independent} cases keep their rows apart")
    assert independent > 200 / SHARDS
