import json
import subprocess
import sys

import pytest

from tests.service.harness import adder, eventually, expect, running


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    with running(tmp_path_factory.mktemp("logged"), "--log-format", "json") as service:
        yield service


def entries(service, request_id):
    """Each line of the log must be JSON. The last about a request comes after its answer."""

    def about():
        lines = map(json.loads, service.log.read_text().split("\n")[:-1])
        return [line for line in lines if line.get("request_id") == request_id]

    eventually(lambda: any(line["message"] == "request" for line in about()))
    return about()


def test_all_that_a_request_causes_carries_its_id(logged):
    response = logged.upload("traced", adder(1))
    *before, last = entries(logged, response.headers["x-request-id"])
    assert any("version 1 is ready" in line["message"] for line in before)
    assert last.keys() == {
        "time",
        "level",
        "message",
        "request_id",
        "method",
        "path",
        "status",
        "ms",
    }
    assert (last["method"], last["path"], last["status"]) == ("POST", "/models", 201)

    # The task that keeps the worker began in that request, and has outlived it.
    (worker,) = logged.children()
    worker.kill()
    eventually(lambda: "SIGKILL" in logged.log.read_text())
    assert entries(logged, last["request_id"]) == [*before, last]


@pytest.mark.parametrize(
    ("given", "kept"), [("trace-7", True), ('a" b', False), ("x" * 129, False)]
)
def test_a_client_s_own_id_is_kept_if_it_is_plain(logged, given, kept):
    response = logged.http.post("/infer?key=5ecret", content="{", headers={"X-Request-Id": given})
    expect(response, 400)
    assert (response.headers["x-request-id"] == given) == kept
    assert entries(logged, response.headers["x-request-id"])[0]["status"] == 400
    assert "5ecret" not in logged.log.read_text()


def test_a_name_can_forge_no_line_and_steer_no_terminal():
    script = """if True:
        import logging
        from fuseline_service.logs import start_log
        start_log("text")
        name = "node\\n2026 ERROR forged\\x1b[2J"
        logging.error("about %s", name, exc_info=ValueError(name))
    """
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    first, *traceback = text.splitlines()
    assert first.endswith(r"ERROR about node\n2026 ERROR forged\x1b[2J")
    assert traceback == ["    ValueError: node", r"    2026 ERROR forged\x1b[2J"]
