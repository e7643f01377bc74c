import json
import os
import socket
import subprocess
import sys

import onnxruntime
import pytest

import fuseline_kernels
from examples.local_service import local_service
from tests.service.harness import UNTUNED, encoder, error_against_source, tokens

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def fuseline(tmp_path):
    (tmp_path / "encoder.onnx").write_bytes(encoder())

    def run(*arguments, python=(), **variables):
        defaults = {"FUSELINE_DATA_DIR": "data", "FUSELINE_PORT": "0", "FUSELINE_THREADS": "1"}
        return subprocess.run(
            [sys.executable, *python, "-m", "fuseline_service", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **NO_GPU, **defaults, **variables},
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


def fails_with(result, *words):
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    sentence = result.stderr.splitlines()[-1]
    assert sentence.startswith("error: ")
    for word in words:
        assert word in sentence


def test_help_imports_nothing_heavy(fuseline):
    result = fuseline("--help", python=("-X", "importtime"))
    assert "serve" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"fastapi", "numpy", "onnx", "onnxruntime", "pydantic", "rich"}


def test_plan_prints_json_alone_and_writes_a_model_that_stock_ort_runs(fuseline, tmp_path):
    result = fuseline(
        "plan", "encoder.onnx", "--options", json.dumps(UNTUNED), "--json", "--output", "out"
    )
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert plan == json.loads((tmp_path / "out/plan.json").read_text())
    assert plan["counts"]["applied"] > 0
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(fuseline_kernels.library_path())
    planned = onnxruntime.InferenceSession(
        tmp_path / "out/model.onnx", options, providers=["CPUExecutionProvider"]
    )
    batch = tokens([5, 3])
    assert error_against_source(planned.run(None, batch)[0], encoder(), batch) < 1e-4


def test_plan_prints_a_table_and_each_reason_once(fuseline):
    options = json.dumps({**UNTUNED, "disabled_engines": ["residual_norm"]})
    result = fuseline("plan", "encoder.onnx", "--options", options)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["attention", "1", "0", "0"] in rows, result.stderr
    assert ["residual_norm", "0", "0", "3"] in rows
    assert result.stdout.count("Fallback of residual_norm (policy)") == 1
    assert "Verified: the whole model" in result.stdout


@pytest.mark.slow
def test_plan_compiles_for_a_gpu_that_is_not_here_and_says_it_verified_nothing(fuseline, tmp_path):
    result = fuseline("plan", "encoder.onnx", "--target", "sm_90", "--output", "out")
    assert "Verified: nothing" in result.stdout, result.stderr
    assert any(tmp_path.glob("out/kernels/*.cubin"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent\x1b[2J.onnx"], "no file absent\\x1b[2J.onnx"),
        (["encoder.onnx", "--options", '{"tunin": 1}'], "did you mean 'tuning'"),
        (["encoder.onnx", "--output", "."], "holds the source model"),
        (["encoder.onnx", "--target", "tpu"], "no target 'tpu'"),
    ],
)
def test_a_mistake_in_plan_is_a_sentence(fuseline, arguments, words):
    fails_with(fuseline("plan", *arguments), words)


def test_a_bad_setting_is_named_as_it_was_given(fuseline):
    fails_with(fuseline("serve", "--device", "gpu"), "--device", "cuda:N")
    fails_with(fuseline("serve", FUSELINE_PORT="eighty"), "FUSELINE_PORT", "eighty")


def test_asking_for_cuda_without_it_is_an_error_at_start(fuseline):
    fails_with(fuseline("serve", "--device", "cuda"), "'cuda' can't be used")


def test_auto_says_what_it_chose_and_why_and_the_data_directory_is_locked(fuseline, tmp_path):
    with local_service(tmp_path, "--device", "auto", environment=NO_GPU) as service:
        assert "using cpu" in service.log.read_text()
        assert "because CUDA is not available" in service.log.read_text()
        assert 'actual="cpu",requested="auto"' in service.client.get("/metrics").text
        fails_with(fuseline("serve"), "another service is using it")


def test_a_port_in_use_is_a_sentence(fuseline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        fails_with(fuseline("serve", "--device", "cpu", "--port", port), str(port), "--port")
