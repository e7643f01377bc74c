"""The command as a whole, `plan`, and how `serve` fails to start."""

# ruff: noqa: F811 (a fixture is imported, and then named as an argument)

import json
import os
import socket
import subprocess

import onnx
import onnxruntime
import pytest
import typer.main

import fuseline_kernels
from examples.local_service import local_service
from fuseline_service.cli import app
from fuseline_service.cli.progress import status_line
from tests.planner.nets import Net
from tests.service.command_line import (
    COMMAND,
    HOSTILE,
    HOSTILE_AS_TEXT,
    NO_GPU,
    fails_with,
    fuseline,  # noqa: F401
    on_a_terminal,
    rows,
    spawned,
    succeeded,
)
from tests.service.harness import (
    COUNTER,
    FOR_EVER,
    ROOT,
    UNTUNED,
    encoder,
    error_against_source,
    tokens,
)

pytestmark = pytest.mark.usefixtures("fuseline")


def test_help_imports_nothing_heavy():
    result = spawned("--help", PYTHONPROFILEIMPORTTIME="1")
    assert "serve" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    heavy = "asyncio fastapi httpx msgspec numpy onnx onnxruntime psutil pydantic rich"
    assert not imported & set(heavy.split())


def test_each_command_has_an_example_and_its_flags_are_documented(fuseline):
    page = (ROOT / "docs/reference/command-line.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"Example: fuseline {name}" in succeeded(fuseline(name, "--help"))
        if name != "serve":
            flags = [each.opts[0] for each in command.params if each.opts[0].startswith("--")]
            assert "--json" in flags
            assert f"## `fuseline {name}`" in page
            assert [flag for flag in flags if f"`{flag}" not in page] == []


def test_a_misused_command_line_has_a_status_of_its_own(fuseline):
    assert fuseline("plan", "encoder.onnx", "--jsn").returncode == 2
    assert fuseline("plan", "encoder.onnx", "--min-work-share", "90").returncode == 2


def test_plan_prints_json_alone_and_writes_a_model_that_stock_ort_runs(fuseline, tmp_path):
    flags = "--options", json.dumps(UNTUNED), "--json", "--output", "out", "--fail-on-fallback"
    result = fuseline("plan", "encoder.onnx", *flags, "--min-work-share", "0.9")
    assert (result.returncode, result.stderr) == (0, "")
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


def test_plan_prints_a_table_and_each_reason_once_and_can_fail_on_a_fallback(fuseline):
    model = onnx.load("encoder.onnx")
    for number, node in enumerate(model.graph.node):
        node.name = f"{HOSTILE}{number}"
    onnx.save(model, "encoder.onnx")
    options = json.dumps({**UNTUNED, "disabled_engines": ["residual_norm"]})
    result = fuseline("plan", "encoder.onnx", "--options", options, "--fail-on-fallback")
    assert ["attention", "1", "0", "0"] in rows(result.stdout), result.stderr
    assert ["residual_norm", "0", "0", "3"] in rows(result.stdout)
    assert result.stdout.count("Fallback of residual_norm (policy)") == 1
    assert f"[at {HOSTILE_AS_TEXT}1 and 2 more]" in result.stdout
    assert result.stdout.count("What to do: Upload or replan without this engine") == 1
    assert "Verified: the whole model" in result.stdout
    assert result.returncode == 3
    assert result.stderr.startswith("error: 3 of ")


@pytest.mark.slow
def test_a_model_that_is_left_to_onnx_runtime_fails_on_its_work_share_and_is_told_why(fuseline):
    net = Net()
    y = net.Relu(net.Conv(net.input("x", 1, 8, 6, 6), net.weight(8, 8, 3, 3)))
    onnx.save(net.model(y), "convolution.onnx")
    flags = "--fail-on-fallback", "--min-work-share", "0.5", "--graph"
    result = fuseline("plan", "convolution.onnx", *flags)
    assert result.returncode == 3
    assert result.stderr == "error: the work share is 0, and --min-work-share is 0.5\n"
    graph, summary, *_ = result.stdout.split("\n\n")
    assert "partition 0: convolution\n  %0: float32[1, 8, 4, 4] = convolution" in graph
    assert summary.startswith("Work share: 0% of the model's arithmetic")
    assert "100% is in inherited partitions" in summary


@pytest.mark.slow
def test_with_json_the_graph_goes_to_standard_error_and_shows_names_as_text(fuseline):
    net = Net()
    onnx.save(net.model(net.Neg(net.input(HOSTILE, 3))), "negate.onnx")
    result = fuseline("plan", "negate.onnx", "--graph", "--json")
    assert json.loads(result.stdout)["work_share"] == 0
    assert result.stderr.startswith("inputs\n")
    assert "\x1b" not in result.stderr


def test_what_a_child_process_logs_shows_as_text(capfd):
    with status_line():
        subprocess.run(["sh", "-c", 'printf "%s\\n" "$0" >&2', HOSTILE], check=True)
    assert capfd.readouterr().err == f"{HOSTILE_AS_TEXT}\n"


@pytest.mark.slow
def test_plan_shows_its_stages_on_a_terminal_and_ctrl_c_leaves_no_files(tmp_path):
    (tmp_path / "counter.onnx").write_bytes(COUNTER)
    (tmp_path / "endless.json").write_text(json.dumps(FOR_EVER))
    (scratch := tmp_path / "scratch").mkdir()
    arguments = "plan", "counter.onnx", "--sample", "endless.json"
    with on_a_terminal(*arguments, TMPDIR=str(scratch)) as terminal:
        terminal.wait_for("running the source")
        status, shown = terminal.press_ctrl_c()
    assert status == 130
    assert shown.endswith("error: interrupted\r\n")
    assert "recognising" in shown
    assert "Traceback" not in shown
    assert not any(scratch.iterdir())


def test_a_reader_that_has_left_ends_the_command_quietly(service):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "models", "--url", str(service.http.base_url)]
    with os.fdopen(writer) as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=300)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_plan_removes_the_step_model_of_an_earlier_plan_from_its_output(fuseline, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("plan.json", "step.json", "step.onnx", "step.onnx.data"):
        (out / name).touch()
    result = fuseline("plan", "encoder.onnx", "--options", json.dumps(UNTUNED), "--output", "out")
    assert result.returncode == 0, result.stderr
    assert not list(out.glob("step.*"))


@pytest.mark.slow
def test_plan_compiles_for_a_gpu_that_is_not_here_and_says_it_verified_nothing(fuseline, tmp_path):
    result = fuseline("plan", "encoder.onnx", "--target", "sm_90", "--output", "out")
    assert "Not verified" in result.stdout, result.stderr
    assert any(tmp_path.glob("out/kernels/*.cubin"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent\x1b[2J.onnx"], "no file absent\\x1b[2J.onnx"),
        (["encoder.onnx", "--options", '{"tunin": 1}'], "did you mean 'tuning'"),
        (["encoder.onnx", "--output", "."], "holds the source model"),
        (["encoder.onnx", "--target", "tpu"], "no target 'tpu'"),
        pytest.param(
            ["encoder.onnx", "--target", "cuda"], "'cuda' can't be used", marks=pytest.mark.slow
        ),
        (["empty"], "optimum-cli export onnx"),
    ],
)
def test_a_mistake_in_plan_is_a_sentence(fuseline, tmp_path, arguments, words):
    (tmp_path / "empty").mkdir()
    fails_with(fuseline("plan", *arguments), words)


def test_a_bad_setting_is_named_as_it_was_given():
    fails_with(spawned("serve", "--device", "gpu"), "--device", "cuda:N")
    fails_with(spawned("serve", FUSELINE_PORT="eighty"), "FUSELINE_PORT", "eighty")


@pytest.mark.slow
def test_asking_for_cuda_without_it_is_an_error_at_start():
    fails_with(spawned("serve", "--device", "cuda"), "'cuda' can't be used")


def test_auto_says_what_it_chose_and_why_and_the_data_directory_is_locked(tmp_path):
    with local_service(tmp_path, "--device", "auto", environment=NO_GPU) as service:
        assert "using cpu" in service.log.read_text()
        assert "because CUDA is not available" in service.log.read_text()
        assert 'actual="cpu",requested="auto"' in service.client.get("/metrics").text
        fails_with(spawned("serve"), "another service is using it")


@pytest.mark.slow
def test_a_port_in_use_is_a_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        fails_with(spawned("serve", "--device", "cpu", "--port", port), str(port), "--port")
