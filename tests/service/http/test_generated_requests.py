"""Schemathesis sends what our OpenAPI allows, and what it forbids."""

import subprocess
import sys

import pytest

from tests import text_models as tiny
from tests.service.harness import adder, expect, running

# Requests go to a model that serves, but for those that would end it or start 64 workers for it.
CONFIG = """
seed = 1
request-timeout = 120

[generation]
database = "none"
max-examples = 20

[checks]
enabled = false
not_a_server_error = { enabled = true, expected-statuses = ["2xx", "3xx", "4xx", "503", "504"] }
response_schema_conformance.enabled = true
content_type_conformance.enabled = true

[[operations]]
include-method = ["DELETE", "PATCH"]
parameters = { "path.name" = "absent" }

[[operations]]
include-path-regex = "/(replan|unload)$"
parameters = { "path.name" = "absent" }

[[operations]]
include-path-regex = "/infer$|/load$"
parameters = { "path.name" = "subject", "path.version" = "1", "body.model" = "subject" }

[[operations]]
include-path-regex = "/embed"
parameters = { "body.model" = "embedder" }

[[operations]]
include-path-regex = "/(rerank|predict)$"
parameters = { "body.model" = "reranker" }

[[operations]]
include-method = "GET"
parameters = { "path.name" = "subject" }
"""


@pytest.mark.slow
def test_no_generated_request_gets_a_500(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with running(tmp_path) as service:
        service.serve("subject", adder(1))
        for name, model in {"embedder": tiny.encoder(), "reranker": tiny.with_head(1)}.items():
            expect(tiny.upload_folder(service, name, tiny.export(tmp_path / name, model)), 201)
        command = [sys.executable, "-m", "schemathesis.cli", "run", "--phases=fuzzing"]
        command.append(str(service.http.base_url.join("/openapi.json")))
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert service.metric("fuseline_requests_total", model="subject", status="400") > 0
        assert "Traceback" not in service.log.read_text()
        assert service.answer("subject", {"x": [1]}, version=1).tolist() == [2]
