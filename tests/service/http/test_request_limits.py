import gzip
import json
import socket

import pytest

from tests.service.harness import adder, expect, parse, refused, running

LIMITS = {
    "FUSELINE_MAX_REQUEST_BYTES": "5000",
    "FUSELINE_MAX_ELEMENTS": "100",
    "FUSELINE_MAX_JSON_DEPTH": "6",
}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with running(tmp_path_factory.mktemp("strict"), environment=LIMITS) as service:
        service.serve("sum", adder(1))
        service.serve("words", parse("g (string[n] x) => (string[n] y) { y = Identity(x) }"))
        yield service
        assert service.answer("sum", {"x": [1]}).tolist() == [2]


def question(size):
    return json.dumps({"model": "sum", "inputs": {"x": [1]}}).ljust(size).encode()


@pytest.mark.parametrize("form", ["whole", "chunked", "gzip"])
def test_a_body_may_reach_its_limit_but_not_pass_it(strict, form):
    def post(body):
        if form == "gzip":
            headers = {"Content-Encoding": "gzip"}
            return strict.http.post("/infer", content=gzip.compress(body), headers=headers)
        return strict.http.post("/infer", content=body if form == "whole" else iter([body]))

    expect(post(question(5000)), 200)
    refused(post(question(5001)), 413, "request_too_large", "5,000", "MAX_REQUEST_BYTES")


def first_answer(service, sent):
    with socket.create_connection(("127.0.0.1", service.http.base_url.port), 60) as connection:
        connection.sendall(sent)
        return connection.recv(4096)


def test_a_declared_length_is_refused_before_any_of_the_body_comes(strict):
    head = b"POST /infer HTTP/1.1\r\nContent-Length: 1000000000000\r\n\r\n"
    assert first_answer(strict, head).startswith(b"HTTP/1.1 413")


def test_a_head_without_an_end_is_cut_off(strict):
    head = b"GET /healthz HTTP/1.1\r\nX-Long: ".ljust(2**20 + 1, b"x")
    assert first_answer(strict, head).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_values_are_counted_and_the_text_of_strings_is_not(strict, encoding):
    def post(texts):
        body = json.dumps({"model": "words", "inputs": {"x": texts}}, ensure_ascii=False)
        return strict.http.post("/infer", content=body.encode(encoding))

    # In UTF-16, the bytes of the last two letters are those of a quote, a comma and brackets.
    awkward = ["[[[[[[[,,,", '\\"[,', "\\", "\u222c\u5b5b"] * 20
    assert expect(post(awkward), 200)["outputs"]["y"]["data"] == awkward
    expect(post(["a"] * 97), 200)  # beside the two fields and the input
    refused(post(["a"] * 98), 413, "request_too_large", "100 JSON values", "MAX_ELEMENTS")


def routes_with_json_bodies(service):
    for path, methods in service.get("/openapi.json")["paths"].items():
        for method, operation in methods.items():
            # Whatever is not a GET or a DELETE must say what it takes, so none is missed here.
            if method not in ("get", "delete") and (method, path) != ("post", "/models"):
                assert "application/json" in operation["requestBody"]["content"]
                yield method, path.format(name="sum", version=1)


@pytest.mark.parametrize(
    ("body", "limit"),
    [("[" * 7, "MAX_JSON_DEPTH"), (str([[]] * 60), "MAX_ELEMENTS"), (" " * 5001, "REQUEST_BYTES")],
    ids=["depth", "elements", "bytes"],
)
def test_every_route_that_takes_json_keeps_to_the_limits(strict, body, limit):
    routes = list(routes_with_json_bodies(strict))
    assert ("post", "/v2/repository/models/sum/load") in routes
    for method, path in routes:
        refused(strict.http.request(method, path, content=body), 413, "request_too_large", limit)


@pytest.mark.parametrize("path", ["/infer", "/v2/models/sum/infer"])
def test_nesting_may_reach_its_limit(strict, path):
    refused(strict.http.post(path, content="[" * 6 + "]" * 6), 400, "invalid_request")


def test_json_inside_a_string_keeps_to_the_limits_too(strict):
    deep = "[" * 7
    for config in (deep, json.dumps({"parameters": {"tuning": {"string_value": deep}}})):
        body = {"parameters": {"config": config}}
        response = strict.http.post("/v2/repository/models/sum/load", json=body)
        refused(response, 413, "request_too_large", "config", "more than 6 deep")


def test_binary_strings_count_as_elements_and_binary_numbers_do_not(strict):
    def post(model, datatype, count, width):
        size = {"binary_data_size": count * width}
        tensor = {"name": "x", "shape": [count], "datatype": datatype, "parameters": size}
        head = json.dumps({"inputs": [tensor]}).encode()
        return strict.http.post(
            f"/v2/models/{model}/infer",
            content=head + bytes(count * width),
            headers={"Inference-Header-Content-Length": str(len(head))},
        )

    assert expect(post("sum", "INT64", 500, 8), 200)["outputs"][0]["data"] == [1] * 500
    expect(post("words", "BYTES", 100, 4), 200)
    refused(post("words", "BYTES", 101, 4), 413, "request_too_large", "'x'", "100 strings")
