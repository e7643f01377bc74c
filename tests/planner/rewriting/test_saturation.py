"""Integer products that are left to ONNX Runtime are exact, however they are written."""

from itertools import product

import numpy as np
import onnx
import pytest

from fuseline_planner.loading.load import load_model
from fuseline_planner.loading.weights import save_model
from fuseline_planner.rewriting import saturation
from fuseline_planner.rewriting.saturation import exact, saturates
from fuseline_planner.runtime.sessions import Session, SessionSettings, loads
from tests.planner.integer_products import FORMS, Case, matmul_between_pairs, matmul_integer

SERVED = SessionSettings(threads=1)


def loaded(model, folder):
    onnx.save(model, folder / "upload.onnx")
    return load_model(folder / "upload.onnx")


@pytest.mark.parametrize("form", FORMS)
def test_a_product_is_exact_at_the_extremes_of_each_type(form, tmp_path):
    types, tried = (np.uint8, np.int8), 0
    for a_type, b_type, b_is_fed in product(types, types, (False, True)):
        case = Case(a_type, b_type, b_is_fed)
        model = case.model(expected := form(case))
        if not loads(model.SerializeToString()):  # it has no kernel for these two types
            continue
        tried += 1
        save_model(exact(loaded(model, tmp_path), on_any_cpu=True), path := tmp_path / "exact.onnx")
        for settings in (SERVED, SERVED.literal()):
            actual = Session(path, settings).run(case.feeds)["y"]
            told = f"{a_type} by {b_type}, {b_is_fed=}, {settings.ort_fusions=}"
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6, err_msg=told)
    assert tried >= 4


def test_the_fault_is_found_where_onnx_runtime_has_it():
    case = Case(np.uint8, np.int8)
    model = case.model(expected := matmul_integer(case)).SerializeToString()
    assert saturates() == (Session(model, SERVED).run(case.feeds)["y"] != expected).any()


def test_a_machine_without_the_fault_keeps_its_int8_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(saturation, "saturates", lambda: False)
    case = Case(np.uint8, np.int8)
    model = loaded(case.model(matmul_integer(case)), tmp_path)
    assert exact(model) is model
    assert exact(model, on_any_cpu=True) is not model


@pytest.mark.parametrize(("largest", "is_kept"), [(64, True), (65, False)])
def test_weights_that_are_too_small_to_saturate_are_kept(largest, is_kept, tmp_path):
    case = Case(np.uint8, np.int8)
    case.b = case.b.clip(-largest, largest)
    model = loaded(case.model(matmul_integer(case)), tmp_path)
    save_model(repaired := exact(model, on_any_cpu=True), tmp_path / "exact.onnx")
    actual = Session(tmp_path / "exact.onnx", SERVED).run(case.feeds)["y"]
    assert (repaired is model) == is_kept
    np.testing.assert_array_equal(actual, case.a.astype(int) @ case.b)


def test_pairs_stay_pairs_and_no_int8_is_left_behind(tmp_path):
    case = Case(np.int8, np.int8)
    model = loaded(case.model(matmul_between_pairs(case)), tmp_path)
    graph = exact(model, on_any_cpu=True).graph
    assert [node.op_type for node in graph] == [node.op_type for node in model.graph]
    assert {value.dtype.name for value in graph.initializers.values()} == {"FLOAT", "UINT8"}
