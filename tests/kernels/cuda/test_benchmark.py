"""benchmarks/gpu.py, as far as it goes without a card."""

import json
import os
import re
import subprocess
import sys
import time
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from benchmarks.card import jobs
from benchmarks.card.networks import Network, decoder, encoder, residual_convolutions
from benchmarks.card.rows import ROWS
from benchmarks.card.timing import scores
from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from tests.kernels.cuda.standin import ROOT

_TRANSFORMER = {"qkv_projection", "attention", "residual_norm"}


@pytest.mark.exhaustive
def test_on_the_standin_it_checks_and_rehearses_and_reports_no_time(standin, tmp_path):
    phases = {
        "kernels": "kernel/norm-saved/bf16",
        "fixtures": "fixture/minilm.dynamo/auto",
        "kernel_times": "time/norm/fp16",
        "model_times": "model/convolutions/fp16",
    }
    path, only = tmp_path / "report.json", "|".join(phases.values())
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--seconds", "1200"]
    subprocess.run([*command, "--only", only, "--report", path], cwd=tmp_path, check=True)
    report = json.loads(path.read_text())
    assert (report["from_gpu"], report["counts"]) == (False, {"passed": 4})
    assert report["note"].startswith("NOT FROM A GPU")
    _, fixture, kernel, model = (report[phase][job] for phase, job in phases.items())
    assert 0 < fixture["error"] <= fixture["tolerance"]
    assert kernel.keys() == {"status", "job_seconds", "rehearsed", "sizes", "peer"}
    assert model.keys() == {"status", "job_seconds", "rehearsed", "partitions", "verification"}


def test_no_benchmark_imports_from_the_tests():
    sources = (ROOT / "benchmarks").rglob("*.py")
    importing = re.compile(r"^\s*(from|import) tests\b", re.MULTILINE)
    assert [path.name for path in sources if importing.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("architecture", "shape", "engines"),
    [
        (encoder, (1, "seq", 64), {"linear_epilogue", *_TRANSFORMER}),
        (decoder, (1, "seq", 64), {"linear_epilogue", "gated_ffn", *_TRANSFORMER}),
        (residual_convolutions, (1, 64, 5, 5), {"convolution"}),
    ],
)
def test_the_timed_networks_are_recognised(tmp_path, architecture, shape, engines):
    ir.save(Network(np.float32, 64).model(architecture, 1, shape), path := tmp_path / "net.onnx")
    partitions = recognise(load_model(path))[1].partitions
    assert {part.engine for part in partitions} >= engines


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
