"""The S3 client's settings and retries, against small servers on loopback."""

import os
import re
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fuseline_service.errors import ServiceError
from fuseline_service.store import bucket
from fuseline_service.store.bucket import ObjectBucket
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.objects import StoreUnavailable
from tests.deploy.programs import free_ports
from tests.service.s3 import credentials

MIB = 1 << 20


@pytest.fixture
def serve(monkeypatch):
    """Starts a server that answers each GET by a function. The client's endpoint is closed."""
    for name in [name for name in os.environ if re.match(r"(?i)AWS_|\w+_proxy$", name)]:
        monkeypatch.delenv(name)
    for name, value in credentials(*free_ports(1)).items():
        monkeypatch.setenv(name, value)

    def serve(answer):
        handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": answer})
        server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with ExitStack() as servers:
        yield serve


def reply(request, status, body, **headers):
    request.send_response(status)
    usual = {"ETag": '"1"', "Last-Modified": request.date_time_string()}
    for name, value in (usual | {"Content-Length": len(body)} | headers).items():
        request.send_header(name, str(value))
    request.end_headers()
    request.wfile.write(body)


def saying(text):
    return lambda request: reply(request, 200, text)


def breaking(content, each_time):
    """Hangs up after `each_time` bytes of any answer."""

    def answer(request):
        asked = re.match(r"bytes=(\d+)-", request.headers.get("Range", ""))
        start, size = int(asked[1]) if asked else 0, len(content)
        headers = {"Content-Length": size - start}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        reply(request, 206 if asked else 200, content[start : start + each_time], **headers)

    return answer


@pytest.mark.parametrize("retry_seconds", [0, 59], ids=["late", "often"])
def test_a_download_that_keeps_breaking_goes_on(serve, monkeypatch, tmp_path, retry_seconds):
    content = os.urandom(12 * MIB)
    monkeypatch.setattr(bucket, "_TRANSFER_RETRY_SECONDS", retry_seconds)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", serve(breaking(content, 2 * MIB + 7)))
    ObjectBucket("s3://bucket").get_file("key", tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == content


def test_a_download_that_gets_nowhere_fails(serve, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", serve(breaking(b"content", 0)))
    with pytest.raises(StoreUnavailable):
        ObjectBucket("s3://bucket").get_file("key", tmp_path / "file")


def test_the_endpoint_for_s3_wins_and_allows_its_own_scheme(serve, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        monkeypatch.setenv(name, os.environ[name].replace("http:", "https:"))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", serve(saying(b"found")))
    assert ObjectBucket("s3://bucket").get("key") == b"found"


@pytest.mark.parametrize(
    ("value", "words"), [("false", "AWS_ALLOW_HTTP forbids"), ("perhaps", "perhaps")]
)
def test_plain_http_can_be_forbidden(serve, monkeypatch, tmp_path, value, words):
    monkeypatch.setenv("AWS_ALLOW_HTTP", value)
    with pytest.raises(ServiceError, match=f"can't be used: .*{words}"):
        DataDir(tmp_path, "s3://bucket")


@pytest.mark.parametrize(
    ("proxy", "exceptions"), [("AWS_PROXY_URL", "AWS_PROXY_EXCLUDES"), ("HTTP_PROXY", "NO_PROXY")]
)
def test_a_proxy_is_used_but_for_its_exceptions(serve, monkeypatch, proxy, exceptions):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", serve(saying(b"direct")))
    monkeypatch.setenv(proxy, serve(saying(b"proxied")))
    assert ObjectBucket("s3://bucket").get("key") == b"proxied"
    monkeypatch.setenv(exceptions, "127.0.0.1")
    assert ObjectBucket("s3://bucket").get("key") == b"direct"


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (301, "PermanentRedirect", "The bucket must be addressed using the specified endpoint."),
        (400, "AuthorizationHeaderMalformed", "the region 'us-east-1' is wrong"),
        (400, "IllegalLocationConstraintException", "The location constraint is incompatible."),
    ],
)
def test_a_wrong_region_stops_the_start(serve, monkeypatch, tmp_path, status, code, message):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", serve(lambda request: reply(request, status, body)))
    with pytest.raises(ServiceError, match="not in the region us-east-1; set AWS_REGION"):
        DataDir(tmp_path, "s3://bucket")
