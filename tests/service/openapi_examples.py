"""Runs the examples of /openapi.json, and holds the answers against their declared types."""

import re

import jsonschema_rs

JSON = "application/json"


def operations(document):
    return {
        (method.upper(), path): operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def validate(value, schema, document):
    jsonschema_rs.validate(schema | {"components": document["components"]}, value)


def run_example(service, document, method, path, **query):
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
    response = service.http.request(method, path.format(**given), params=query, **how)
    assert response.is_success, f"{method} {path}: {response.text}"
    declared = operation["responses"][str(response.status_code)].get("content", {})
    assert bool(declared) == bool(response.content), f"{method} {path}"
    if JSON in declared:
        validate(response.json(), declared[JSON]["schema"], document)
    return response


def text_posts(document):
    """They need a model with their task."""
    found = operations(document).items()
    return [route for route, each in found if route[0] == "POST" and "text" in each.get("tags", ())]
