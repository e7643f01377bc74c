import re
import socket
import stat

import pytest

from fuseline_service.api.keys import choose_keys
from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings
from tests.service.harness import adder, expect, refused, running

ADMIN, INFER = "admin-5ecret", "infer-5ecret"
QUESTION = {"model": "guarded", "inputs": {"x": [1]}}
OPEN = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("guarded"), {"FUSELINE_ADMIN_KEY": f"{ADMIN}\n"}
    with running(folder, "--infer-key", INFER, environment=variables) as service:
        service.http.headers.update(bearer(ADMIN))
        service.serve("guarded", adder(1))
        del service.http.headers["Authorization"]
        yield service


def routes(service):
    for path, methods in service.get("/openapi.json")["paths"].items():
        for method in methods:
            yield method.upper(), path.format(name="absent", version=1)


def test_each_route_needs_its_key_and_only_probes_need_none(guarded):
    changes = set()
    for method, path in routes(guarded):
        anonymous, wrong, reader, admin = (
            guarded.http.request(method, path, headers=headers)
            for headers in ({}, bearer(ADMIN[:-1]), bearer(INFER), bearer(ADMIN))
        )
        assert admin.status_code != 401
        if path in OPEN:
            assert anonymous.status_code == 200
            continue
        refused(anonymous, 401, "unauthorized", "Authorization: Bearer")
        refused(wrong, 401, "unauthorized", "is not")
        assert anonymous.headers["www-authenticate"] == "Bearer"
        if reader.status_code == 401:
            changes.add(f"{method} {path}")
    assert changes == {
        "POST /models",
        "PATCH /models/absent",
        "DELETE /models/absent",
        "POST /models/absent/replan",
        "POST /v2/repository/models/absent/load",
        "POST /v2/repository/models/absent/unload",
    }


@pytest.mark.parametrize("value", [f"Bearer {INFER}", f"bearer  {INFER}", f"Bearer {ADMIN}"])
def test_either_key_serves_for_inference(guarded, value):
    response = guarded.http.post("/infer", json=QUESTION, headers={"Authorization": value})
    assert expect(response, 200)["outputs"]["y"]["data"] == [2]


@pytest.mark.parametrize("value", [INFER, f"Basic {INFER}", "Bearer", b"Bearer \xff\xfe"])
def test_a_key_in_another_form_is_refused(guarded, value):
    response = guarded.http.post("/infer", json=QUESTION, headers={"Authorization": value})
    refused(response, 401, "unauthorized")


@pytest.mark.parametrize("path", ["/docs/%2e%2e/models", "/viewer/..%2fmodels", "/healthz%0a"])
def test_an_open_prefix_leads_to_nothing_guarded(guarded, path):
    response = guarded.http.get(path)
    assert response.status_code in (401, 404)
    assert "guarded" not in response.text


@pytest.mark.parametrize("path", ["/models", "/infer"])
def test_a_refusal_comes_before_the_body_is_asked_for(guarded, path):
    with socket.create_connection(("127.0.0.1", guarded.http.base_url.port), 60) as connection:
        head = f"POST {path} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1000000\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 401")


def test_keys_reach_neither_the_log_nor_a_worker(guarded):
    refused(guarded.http.delete("/models/guarded", headers=bearer(INFER)), 401, "unauthorized")
    assert "5ecret" not in guarded.log.read_text()
    workers = guarded.children()
    assert workers
    assert not any("5ecret" in repr(each.environ()) for each in workers)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Origin": "http://localhost:1", "Sec-Fetch-Site": "same-site"},
        # The page's own name, pointed at this machine.
        {"Origin": "http://pages.example", "Host": "pages.example"},
        {"Origin": "http://[", "Host": "["},
    ],
    ids=str,
)
def test_without_a_key_a_page_of_another_origin_changes_nothing(service, headers):
    upload = service.http.post("/models?name=planted", content=adder(1), headers=headers)
    refused(upload, 403, "cross_origin", "--admin-key")
    refused(service.http.delete("/models/planted", headers=headers), 403, "cross_origin")
    refused(service.http.get("/models/planted"), 404, "model_not_found")


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:9000", "[::1]:8000"])
def test_the_service_s_own_page_needs_no_key_on_loopback(service, host):
    headers = {"Origin": f"http://{host}", "Host": host}
    refused(service.http.delete("/models/absent", headers=headers), 404, "model_not_found")


def keys_for(address, folder, **flags):
    return choose_keys(Settings.read(data_dir=folder, **flags), address)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_off_loopback_a_key_is_made_kept_and_printed_once(tmp_path, capsys, caplog, address):
    caplog.set_level("INFO")
    first, again = keys_for(address, tmp_path), keys_for(address, tmp_path)
    (printed,) = re.findall(r"^[\w-]{43}$", capsys.readouterr().out, re.MULTILINE)
    assert first.admin.matches(printed.encode())
    assert again.admin.matches(printed.encode())
    assert not again.admin.matches(b"")
    assert first.infer is None
    assert [path.name for path in tmp_path.iterdir()] == ["admin-key"]
    assert stat.S_IMODE((tmp_path / "admin-key").stat().st_mode) == 0o600
    assert printed not in caplog.text


@pytest.mark.parametrize(
    ("address", "flags", "guarded", "made"),
    [
        ("127.0.0.1", {}, False, False),
        ("::1", {}, False, False),
        ("127.0.0.1", {"infer_key": INFER}, True, True),
        ("0.0.0.0", {"no_auth": True}, False, False),
        ("0.0.0.0", {"admin_key": ADMIN}, True, False),
    ],
)
def test_a_key_is_made_only_where_one_is_lacking(tmp_path, address, flags, guarded, made):
    assert (keys_for(address, tmp_path, **flags).admin is not None) == guarded
    assert (tmp_path / "admin-key").exists() == made


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"admin_key": "two 5ecret words"}, "--admin-key .* no spaces"),
        ({"admin_key": ""}, "--admin-key"),
        ({"infer_key": "5ecret-é"}, "--infer-key .* ASCII"),
        ({"admin_key": ADMIN, "no_auth": True}, "contradicts"),
    ],
)
def test_an_unusable_key_stops_the_start_and_is_not_shown(tmp_path, flags, words):
    with pytest.raises(ServiceError, match=words) as raised:
        keys_for("127.0.0.1", tmp_path, **flags)
    assert "5ecret" not in str(raised.value)
