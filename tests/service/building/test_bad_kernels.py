import pytest

from tests.service.harness import ROOT, encoder, error_against_source, running, tokens


@pytest.mark.parametrize(
    ("fault", "code"),
    [("wrong", "mismatch"), pytest.param("crash", "execution", marks=pytest.mark.slow)],
)
def test_a_bad_kernel_is_an_unexpected_fallback_and_the_answers_are_right(tmp_path, fault, code):
    sabotage = {"PYTHONPATH": str(ROOT / "tests/service/sabotage"), "KERNEL_FAULT": fault}
    with running(tmp_path, environment=sabotage) as service:
        counts = service.serve("m", encoder())["counts"]
        assert (counts["fallback"], counts["unexpected_fallback"]) == (1, 1)
        assert counts["applied"] > 0
        (part,) = (p for p in service.get("/models/m/plan")["partitions"] if p["fallback"])
        assert (part["engine"], part["fallback"]["code"]) == ("linear_epilogue", code)
        labels = {"model": "m", "engine": "linear_epilogue", "code": code, "unexpected": "true"}
        assert service.metric("fuseline_plan_fallbacks", **labels) == 1
        batch = tokens([6, 2])
        assert error_against_source(service.answer("m", batch), encoder(), batch) < 1e-4
