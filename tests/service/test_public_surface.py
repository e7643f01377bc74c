"""All that is listed here is promised for good: a change that adds to it should mean to."""

import re

import typer.main

import fuseline_kernels
import fuseline_planner
import fuseline_service
from fuseline_service.api import schemas
from fuseline_service.cli import app
from fuseline_service.http.generation import schemas as generation_schemas
from fuseline_service.http.text import schemas as text_schemas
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
        **{path: {"post"} for path in words("/v1/embeddings /v1/rerank /v2/rerank")},
        **{path: {"post"} for path in words("/embed /rerank /predict")},
        **{path: {"post"} for path in words("/v1/completions /v1/chat/completions")},
        "/v1/models": {"get"},
        "/v1/models/{name}": {"get"},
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
    text = "model version timeout_ms truncate truncation_direction"
    generation = """model version timeout_ms max_tokens max_completion_tokens temperature top_p
        top_k seed stop presence_penalty frequency_penalty n ignore_eos stream stream_options user
        metadata safety_identifier prompt_cache_key logprobs"""
    promised = {
        schemas.UploadQuery: "name options wait activate",
        schemas.ReplanQuery: "version wait activate",
        schemas.Patch: "default_version workers max_batch_tokens max_queue timeout_ms",
        schemas.ModelView: """name version state stage device error graph_hash plan_cached inputs
            outputs counts speedup versions default_version workers max_batch_tokens max_queue
            timeout_ms warnings tasks""",
        schemas.Stats: "models counts fallbacks plan_cache",
        schemas.InferBody: "model inputs version outputs timeout_ms",
        schemas.InferResponse: "model version outputs timing",
        text_schemas.OpenAIEmbeddings: f"{text} input encoding_format dimensions prompt_name user",
        text_schemas.Embed: f"{text} inputs encoding_format dimensions prompt_name normalize",
        text_schemas.CohereRerank: f"""{text} query top_n raw_scores documents return_documents
            max_tokens_per_doc priority""",
        text_schemas.Rerank: f"{text} query top_n raw_scores texts return_text",
        text_schemas.Predict: f"{text} inputs raw_scores parameters",
        generation_schemas.TextCompletion: f"{generation} prompt",
        generation_schemas.ChatCompletion: f"{generation} messages top_logprobs",
    }
    for schema, fields in promised.items():
        assert set(schema.model_fields) == words(fields)


def test_metrics_and_their_documentation(service):
    promised = words("""
        plan_partitions plan_fallbacks fallback_executions_total runtime_fallbacks_total
        plan_cache_requests_total device_info requests_total request_seconds queue_seconds
        compute_seconds build_seconds batch_rows queue_depth worker_restarts_total
        model_versions host_gpus plan_host_nodes plan_host_copies cuda_graphs_total tokens_total
        first_token_seconds next_token_seconds kv_cache_bytes
    """)
    assert set(re.findall(r"# TYPE fuseline_(\w+)", service.http.get("/metrics").text)) == promised
    page = (ROOT / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"`fuseline_(\w+)`", page)) == promised


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    assert {name: {p.opts[0] for p in each.params} for name, each in commands.items()} == {
        "serve": words("""--host --port --data-dir --store --device --threads --admin-key
            --infer-key --no-auth --log-format --max-device-bytes --model --model-repository
            --grpc-port"""),
        "plan": words("""model --target --options --sample --json --output --fail-on-fallback
            --min-work-share --graph"""),
        "upload": words("model --name --options --sample --url --key --json"),
        "models": words("--url --key --json"),
        "delete": words("name --version --url --key --json"),
        "bench": words("model --shape --sample --target --options --json"),
        "doctor": words("--device --json"),
    }


def test_variables_and_their_documentation():
    settings = """HOST PORT DATA_DIR STORE DEVICE THREADS ADMIN_KEY INFER_KEY NO_AUTH LOG_FORMAT
        MODEL MODEL_REPOSITORY GRPC_PORT"""
    limits = """UPLOAD_BYTES UPLOAD_FILES NODES NESTING BUILD_SECONDS BUILD_BYTES BUILDS
        LOADED_MODELS WORKER_BYTES CACHE_BYTES REQUEST_BYTES JSON_DEPTH ELEMENTS RESPONSE_BYTES
        INFLIGHT_BYTES TRANSFER_SECONDS TOTAL_WORKER_BYTES DEVICE_BYTES"""
    promised = words(settings) | {f"MAX_{name}" for name in words(limits)}
    assert {name.upper() for name in Settings.model_fields} == promised
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert set(re.findall(r"`FUSELINE_(\w+)`", page)) == promised


def test_python_names():
    packages = (fuseline_kernels, fuseline_planner, fuseline_service)
    assert [getattr(package, "__all__", []) for package in packages] == [["library_path"], [], []]
