"""Workers that crash in native code. See sabotage/ for how they are made to."""

import json
import signal

import pytest

from tests.service.harness import (
    ROOT,
    UNTUNED,
    adder,
    encoder,
    error_against_source,
    eventually,
    expect,
    refused,
    running,
    tokens,
)

pytestmark = pytest.mark.slow

MODEL, GOOD, DEADLY = encoder(), tokens([6, 2]), tokens([13, 5])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    (faults := folder / "faults.json").write_text("{}")
    sabotage = {"PYTHONPATH": str(ROOT / "tests/service/sabotage"), "WORKER_FAULTS": faults}
    with running(folder, environment=sabotage) as service:
        service.serve("bystander", adder(1))
        (service.bystander,) = service.children()
        service.crash_on = lambda **lengths: faults.write_text(json.dumps(lengths))
        yield service


@pytest.fixture
def service(shared):
    shared.crash_on()
    shared.serve("m", MODEL, options={**UNTUNED, "padding": "skip"})
    yield shared
    expect(shared.http.delete("/models/m"), 204)
    assert shared.children() == {shared.bystander}
    assert shared.answer("bystander", {"x": [1]}) == [2]


def unexpected(service):
    return service.get("/models/m")["counts"]["unexpected_fallback"]


def assert_right(service, inputs):
    answer, whole = service.answer("m", inputs), {n: x[:1] for n, x in inputs.items()}
    assert error_against_source(answer[:1], MODEL, whole) < 1e-4
    assert not answer[inputs["attention_mask"] == 0].any()


def test_a_model_that_keeps_crashing_in_our_kernels_returns_on_its_source_until_replanned(service):
    applied = service.get("/models/m")["counts"]["applied"]
    expect(service.http.patch("/models/m", json={"workers": 2}), 200)
    service.crash_on(planned=[13])
    for _ in range(3):
        assert unexpected(service) == 0
        refused(service.infer("m", DEADLY), 503, "worker_lost", "crashed (SIGSEGV)")
        expect(service.http.patch("/models/m", json={"workers": 2}), 200)  # both are up again
    assert eventually(lambda: unexpected(service)) == applied > 0
    for inputs in (DEADLY, GOOD, DEADLY):
        assert_right(service, inputs)

    plan = service.get("/models/m/plan")
    (reason,) = {json.dumps(p["fallback"]) for p in plan["partitions"] if p["fallback"]}
    assert all(word in reason for word in ('"execution"', "SIGSEGV", "source model", "replan"))
    assert plan["counts"]["applied"] == 0
    stats = service.get("/stats")
    assert stats["counts"]["unexpected_fallback"] == applied
    assert {each["code"] for each in stats["fallbacks"]} == {"execution"}
    labels = {"model": "m", "code": "execution"}
    assert service.metric("fuseline_plan_fallbacks", unexpected="true", **labels) == applied
    assert service.metric("fuseline_runtime_fallbacks_total", **labels) == 3
    assert service.metric("fuseline_worker_restarts_total", model="m") == 3

    service.crash_on()
    assert expect(service.http.post("/models/m/replan"), 201)["counts"]["applied"] == applied
    assert_right(service, DEADLY)
    assert service.metric("fuseline_runtime_fallbacks_total", **labels) == 3


def test_a_planned_model_that_crashes_whenever_it_loads_returns_on_its_source(service):
    service.crash_on(planned=list(range(1000)))
    refused(service.infer("m", GOOD), 503, "worker_lost")
    eventually(lambda: service.get("/models/m").get("counts", {}).get("unexpected_fallback"))
    assert_right(service, GOOD)


def test_an_input_that_crashes_the_source_too_leaves_the_plan_alone(service):
    service.crash_on(planned=[13], source=[13])
    for _ in range(3):
        refused(service.infer("m", DEADLY), 503, "worker_lost", "SIGSEGV")
    assert_right(service, GOOD)
    assert unexpected(service) == 0
    assert "keeps its plan" in service.log.read_text()


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGABRT], ids=lambda sent: sent.name)
def test_signals_from_outside_leave_the_plan_alone(service, sent):
    for _ in range(3):
        (worker,) = service.children() - {service.bystander}
        worker.send_signal(sent)
        eventually(lambda worker=worker: not worker.is_running())
        assert_right(service, GOOD)
    assert unexpected(service) == 0
