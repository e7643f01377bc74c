"""All that is listed here is promised for good: a change that adds to it should mean to."""

import re

import typer.main

import fuseline_kernels
import fuseline_planner
import fuseline_service
from fuseline_service.cli import app
from fuseline_service.http import schemas
from fuseline_service.settings import Settings
from tests.service.harness import ROOT


def words(text):
    return set(text.split())


def test_routes(service):
    paths = service.get("/openapi.json")["paths"]
    assert {path: set(methods) for path, methods in paths.items()} == {
        "/infer": {"post"},
        "/models": {"get", "post"},
        "/models/{name}": {"get", "patch", "delete"},
        "/models/{name}/plan": {"get"},
        "/models/{name}/replan": {"post"},
        "/stats": {"get"},
        "/healthz": {"get"},
        "/readyz": {"get"},
        "/metrics": {"get"},
        "/v2": {"get"},
        "/v2/health/live": {"get"},
        "/v2/health/ready": {"get"},
        "/v2/models/stats": {"get"},
        **{
            f"/v2/models/{{name}}{version}{tail}": {"post" if tail == "/infer" else "get"}
            for version in ("", "/versions/{version}")
            for tail in ("", "/ready", "/config", "/stats", "/infer")
        },
        "/v2/repository/index": {"post"},
        "/v2/repository/models/{name}/load": {"post"},
        "/v2/repository/models/{name}/unload": {"post"},
    }
    assert service.http.get("/docs").status_code == 200


def test_fields():
    promised = {
        schemas.UploadQuery: "name options wait activate",
        schemas.ReplanQuery: "version wait activate",
        schemas.Patch: "default_version workers max_batch_tokens max_queue timeout_ms",
        schemas.ModelView: """name version state stage device error graph_hash plan_cached inputs
            outputs counts versions default_version workers max_batch_tokens max_queue
            timeout_ms""",
        schemas.Stats: "models counts fallbacks plan_cache",
        schemas.InferRequest: "model inputs version outputs timeout_ms",
        schemas.InferResponse: "model version outputs timing",
    }
    for schema, fields in promised.items():
        assert set(schema.model_fields) == words(fields)


def test_metrics_and_their_documentation(service):
    promised = words("""
        plan_partitions plan_fallbacks fallback_executions_total runtime_fallbacks_total
        plan_cache_requests_total device_info requests_total request_seconds queue_seconds
        compute_seconds build_seconds batch_rows queue_depth worker_restarts_total
    """)
    assert set(re.findall(r"# TYPE fuseline_(\w+)", service.http.get("/metrics").text)) == promised
    assert set(re.findall(r"`fuseline_(\w+)`", (ROOT / "docs/http-api.md").read_text())) == promised


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    assert {name: {p.opts[0] for p in each.params} for name, each in commands.items()} == {
        "serve": words("--host --port --data-dir --device --threads"),
        "plan": words("model --target --options --sample --json --output"),
        "doctor": words("--device --json"),
    }


def test_variables_and_their_documentation():
    promised = words("HOST PORT DATA_DIR DEVICE THREADS MAX_BUILD_SECONDS MAX_BUILD_BYTES")
    assert {name.upper() for name in Settings.model_fields} == promised
    assert promised <= set(re.findall(r"`FUSELINE_(\w+)`", (ROOT / "docs/running.md").read_text()))


def test_python_names():
    packages = (fuseline_kernels, fuseline_planner, fuseline_service)
    assert [getattr(package, "__all__", []) for package in packages] == [["library_path"], [], []]
