"""What /docs shows: a type for everything, and examples that work."""

import re
from pathlib import Path

import jsonschema_rs
import pytest

import fuseline_service
from tests.service.harness import expect, refused

VIEWER = Path(fuseline_service.__file__).parent / "viewer"
JSON = "application/json"
RELEASED_SCHEMAS = """
    BatchStatistics Batching BinaryData CacheCounts Counts Duration Error Fallback FallbackCount
    Health IndexEntry InferResponse InferStatistics InputConfig ModelConfig ModelInferResponse
    ModelList ModelMetadata ModelReady ModelStatistics ModelView NearMiss Options Output
    OutputConfig OutputTensor Padding PartitionPlan Plan Port Runtime ServerLive ServerMetadata
    ServerReady Speedup Stats TensorMetadata Timing Verification VersionStatistics
"""


@pytest.fixture(scope="module")
def document(service):
    return service.get("/openapi.json")


def operations(document):
    return {
        (method.upper(), path): operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def validate(value, schema, document):
    jsonschema_rs.validate(schema | {"components": document["components"]}, value)


def run_example(service, document, method, path):
    operation, how = operations(document)[method, path], {}
    given = {
        parameter["name"]: next(iter(parameter["examples"].values()))["value"]
        for parameter in operation.get("parameters", ())
        if parameter["required"]
    }
    content = operation.get("requestBody", {}).get("content", {})
    if JSON in content:
        (how["json"],) = content[JSON]["schema"]["examples"]
        validate(how["json"], content[JSON]["schema"], document)
    elif content:
        fields = content["multipart/form-data"]["schema"]["properties"]
        how["data"] = {name: f["examples"][0] for name, f in fields.items() if "examples" in f}
        address = re.search(r"/viewer/\S+onnx", fields["model"]["description"])[0]
        how["files"] = {"model": service.http.get(address).content}
    assert bool(how) == (method in ("POST", "PATCH")), f"{method} {path} has no example"
    response = service.http.request(method, path.format(**given), **how)
    assert response.is_success, f"{method} {path}: {response.text}"
    declared = operation["responses"][str(response.status_code)].get("content", {})
    assert bool(declared) == bool(response.content), f"{method} {path}"
    if JSON in declared:
        validate(response.json(), declared[JSON]["schema"], document)
    return response


def test_schemas_keep_the_names_that_generated_clients_use(document):
    schemas = document["components"]["schemas"]
    assert set(RELEASED_SCHEMAS.split()) <= schemas.keys()
    assert set(re.findall(r"#/components/schemas/([\w-]+)", str(document))) <= schemas.keys()


def test_each_routes_example_works_and_its_answer_has_the_declared_type(service, document):
    first = [("POST", "/models")]
    last = [
        ("POST", "/v2/repository/models/{name}/unload"),
        ("POST", "/v2/repository/models/{name}/load"),
        ("DELETE", "/models/{name}"),
    ]
    order = first + [route for route in operations(document) if route not in first + last] + last
    answers = {route: run_example(service, document, *route) for route in order}
    assert answers["POST", "/infer"].json()["outputs"]["y"]["data"] == [4.5, 0]
    assert answers["POST", "/v2/models/{name}/infer"].json()["outputs"][0]["data"] == [4.5, 0]


def test_no_body_or_answer_is_an_object_of_anything(document):
    for route, operation in operations(document).items():
        for message in (operation.get("requestBody", {}), *operation["responses"].values()):
            if form := message.get("content", {}).get(JSON):
                schema = form["schema"].get("items", form["schema"])
                assert "$ref" in schema or schema.get("properties"), route


def test_every_reference_can_be_followed(service, document):
    for reference in set(re.findall(r'"\$ref":"([^"]*)"', service.http.get("/openapi.json").text)):
        assert reference.removeprefix("#/components/schemas/") in document["components"]["schemas"]


def test_the_key_is_declared_for_all_but_the_probes(document):
    assert document["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
    assert {"key": []} in document["security"]
    open_to_all = {path for (_, path), op in operations(document).items() if "security" in op}
    assert open_to_all == {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_may_load_only_from_the_service_and_all_that_it_names_is_there(service, path):
    page = service.http.get(path)
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert set(re.findall(r" ('[^']*'|\S*[:*.][^;\s]*)", policy)) <= {
        *("'none'", "'self'", "'script'", "data:")
    }
    for address in re.findall(r'(?:src|href)="([^"#]+)"', page.text):
        assert service.http.get(f"/{address}").status_code == 200, address


def test_the_viewers_files_are_served_and_nothing_beside_them(service):
    for file in filter(Path.is_file, VIEWER.rglob("*")):
        response = service.http.get(f"/viewer/{file.relative_to(VIEWER)}")
        assert response.content == file.read_bytes()
    for name in ("", "plan", "%2e%2e/errors.py", "%00", "swagger/%2e%2e", "x" * 300):
        refused(service.http.get(f"/viewer/{name}"), 404, "not_found")
    current = {"If-None-Match": service.http.get("/").headers["ETag"]}
    expect(service.http.get("/", headers=current), 304)
