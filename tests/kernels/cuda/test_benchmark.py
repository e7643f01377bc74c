"""benchmarks/gpu.py, as far as it goes without a card."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import pytest

from benchmarks.card import hosted, jobs, served
from benchmarks.card.agenda import agenda
from benchmarks.card.machine import examine
from benchmarks.card.models import MODELS
from benchmarks.card.rows import ROWS
from benchmarks.card.timing import measure, scores
from benchmarks.conformance.cuda_host import Card
from benchmarks.conformance.cuda_model_host import HostedModel, NeedsOrt, Request
from fuseline_kernels.problems.paged_attention import PAGE_TOKENS
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin import ROOT
from tests.planner.building import normal, parse, save

UNTIMED = {"status", "job_seconds", "rehearsed"}


def report_of(folder, *arguments):
    path = folder / "report.json"
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--seconds", "2400"]
    subprocess.run([*command, "--report", path, *arguments], cwd=folder, check=True)
    return json.loads(path.read_text())


@pytest.mark.exhaustive
def test_without_the_provider_it_checks_and_rehearses_and_reports_no_time(standin, tmp_path):
    phases = {
        "models": "model/minilm/fp16",
        "hosted_times": "hosted/minilm/fp16",
        "kernel_times": "time/norm/fp16",
        "kernels": "kernel/norm-saved/bf16",
        "fixtures": "fixture/minilm.dynamo/auto",
    }
    report = report_of(tmp_path, "--only", "|".join([*phases.values(), "served/"]))
    assert (report["from_gpu"], report["counts"]) == (False, {"passed": 5})
    assert report["note"].startswith("NOT FROM A GPU")
    model, whole, kernel, _, fixture = (report[phase][job] for phase, job in phases.items())
    assert 0 < model["error_by_batch"]["2"] <= model["tolerance"]
    assert 0 < fixture["error"] <= fixture["tolerance"]
    assert kernel.keys() == {*UNTIMED, "sizes", "peer"}
    assert whole.keys() - {"error_from_pytorch"} == UNTIMED


@pytest.mark.exhaustive
@pytest.mark.usefixtures("card")
def test_with_the_provider_it_serves_a_model_and_a_second_run_resumes_the_first(tmp_path):
    first = report_of(tmp_path, "--only", "served/minilm/fp16")["served_times"]
    (model,) = first.values()
    assert model.keys() == {*UNTIMED, "partitions", "placement", "error_by_batch", "tolerance"}
    assert model["placement"]["cuda_graphs"]
    second = report_of(tmp_path, "--resume", "--only", "served/minilm/fp16|kernel/norm-saved/auto")
    assert (second["served_times"], second["counts"]) == (first, {"passed": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        MODELS[0],
        *(pytest.param(m, marks=pytest.mark.exhaustive) for m in MODELS[2:]),
    ],
    ids=str,
)
def test_under_the_test_host_a_whole_model_is_right_plainly_and_replayed(card, model):  # noqa: F811
    result = hosted.check(examine(0), model)
    did = card.activity()
    assert did.replayed == did.launches * 2
    assert did.graphs == [len(did.launches)] * 2
    assert 0 < result["error_by_batch"][2] <= result["tolerance"]


def test_the_test_host_names_a_node_that_only_ort_could_run(standin, tmp_path):
    path = save(tmp_path, parse("(float[2] x) => (float[2] y) { [bend] y = Atan(x) }"))
    with closing(Card()) as on_card, pytest.raises(NeedsOrt, match="Atan 'bend'"):
        Request(HostedModel(path, on_card), {"x": normal(2)})


def test_whole_models_come_first_and_every_kernel_is_timed(backend):
    phases = [phase.name for phase in agenda(examine(0)) if phase.jobs]
    assert phases[0] == "models"
    assert phases.index("hosted_times") < phases.index("kernel_times") < phases.index("kernels")
    timed = {row.candidates(backend, "auto")[0].kernel for row in ROWS.values()}
    manifest = (ROOT / "kernels" / "build.toml").read_text()
    assert timed == set(re.findall(r"^\[kernels\.(cuda_\w+)\]", manifest, re.MULTILINE))


@pytest.mark.slow
def test_a_step_of_generation_is_timed_on_pages_that_fit_its_table(standin):
    assert measure(examine(0), "attention-paged", "fp16")["peer"] == "copy"
    row = ROWS["attention-paged"]
    table, positions = row.given[2](), row.given[4]()
    assert sorted(table.flat) == [*range(row.sizes["pages"])]
    assert positions.max() < table.shape[1] * PAGE_TOKENS


@pytest.mark.parametrize(("batch", "reached"), [(1, False), (32, True)])
def test_a_served_model_is_held_to_its_target_against_the_faster_stock(batch, reached):
    taken = {"planned": 1, "stock": 4, "stock_in_worker": 2}
    assert served.scores(taken, served.target(batch))["reaches_target"] is reached
    assert served.scores({"planned": 1}, served.target(batch)) == {"planned_ms": 1}


def test_no_benchmark_imports_from_the_tests():
    sources = (ROOT / "benchmarks").rglob("*.py")
    importing = re.compile(r"^\s*(from|import) tests\b", re.MULTILINE)
    assert [path.name for path in sources if importing.search(path.read_text())] == []


def test_a_crash_an_error_or_a_hang_costs_one_job_and_the_deadline_ends_the_rest():
    hang, fine = partial(time.sleep, 600), partial(dict, answer=1)
    work = {"crash": partial(os._exit, 7), "error": partial(int, "x"), "fine": fine}
    results = dict(jobs.run(jobs.Phase("", 1, work, alone=True), seconds=600, longest=600))
    assert [result["status"] for result in results.values()] == ["failed", "failed", "passed"]
    assert "status 7" in results["crash"]["cause"]
    assert "ValueError" in results["error"]["cause"]
    phase = jobs.Phase("", 1, {"hang": hang, "next": hang}, alone=True)
    late = {"status": "out_of_time"}
    assert dict(jobs.run(phase, seconds=0.1, longest=600)) == dict.fromkeys(phase.jobs, late)
    assert ["did not end" in r["cause"] for _, r in jobs.run(phase, 600, longest=0.1)] == [True] * 2


@pytest.mark.parametrize(("peer", "reached"), [(8.9, False), (9.1, True)])
def test_the_best_configuration_is_held_to_the_target(peer, reached):
    assert scores(ROWS["linear-gelu"], [20, 10], peer)["reaches_target"] is reached
