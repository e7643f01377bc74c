"""What /docs shows: a type for everything, and examples that work."""

import re
from pathlib import Path

import pytest

import fuseline_service
from tests.service.harness import expect, refused
from tests.service.openapi_examples import JSON, operations, run_example, text_posts

VIEWER = Path(fuseline_service.__file__).parent / "viewer"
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


def test_schemas_keep_the_names_that_generated_clients_use(document):
    schemas = document["components"]["schemas"]
    assert set(RELEASED_SCHEMAS.split()) <= schemas.keys()
    assert set(re.findall(r"#/components/schemas/([\w-]+)", str(document))) <= schemas.keys()


@pytest.mark.slow
def test_each_routes_example_works_and_its_answer_has_the_declared_type(service, document):
    first = [("POST", "/models")]
    last = [
        ("POST", "/v2/repository/models/{name}/unload"),
        ("POST", "/v2/repository/models/{name}/load"),
        ("DELETE", "/models/{name}"),
    ]
    apart = first + last + text_posts(document)
    order = first + [route for route in operations(document) if route not in apart] + last
    answers = {route: run_example(service, document, *route) for route in order}
    assert answers["POST", "/infer"].json()["outputs"]["y"]["data"] == [4.5, 0]
    assert answers["POST", "/v2/models/{name}/infer"].json()["outputs"][0]["data"] == [4.5, 0]


def is_typed(schema):
    if parts := schema.get("anyOf") or ([schema["items"]] if "items" in schema else []):
        return all(map(is_typed, parts))
    return "$ref" in schema or schema.get("properties") or schema.get("type") == "number"


def test_no_body_or_answer_is_an_object_of_anything(document):
    for route, operation in operations(document).items():
        for message in (operation.get("requestBody", {}), *operation["responses"].values()):
            if form := message.get("content", {}).get(JSON):
                assert is_typed(form["schema"]), route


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
