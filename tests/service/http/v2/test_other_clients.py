"""What clients other than Triton's add to a request."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.service.harness import ROOT, adder, expect, refused

X = {"name": "x", "datatype": "INT64", "shape": [3], "data": [1, 2, 3]}
MODEL = "other-clients"


@pytest.fixture(scope="module")
def post(service):
    service.serve(MODEL, adder(1))
    return lambda fields: service.http.post(
        f"/v2/models/{MODEL}/infer", json={"inputs": [X], **fields}
    )


def at_every_level(parameters):
    given = {"parameters": parameters}
    return {"inputs": [X | given], "outputs": [{"name": "y"} | given], **given}


@pytest.mark.parametrize(
    "fields",
    [
        {"model_name": MODEL},
        {"model_name": "that of a transformer in front"},
        {"id": None, "outputs": None, "model_name": None},
        at_every_level(None),
        at_every_level({"content_type": "np", "headers": None}),
        {"parameters": {"priority": 0, "sequence_id": 0, "sequence_start": False, "timeout": None}},
        {"parameters": {"priority": 2}},
    ],
)
def test_what_changes_nothing_is_accepted(post, fields):
    answer = expect(post(fields), 200)
    assert answer == expect(post({}), 200)
    assert answer["outputs"][0]["data"] == [2, 3, 4]


def test_a_content_type_that_would_change_the_input_is_refused(post):
    response = post(at_every_level({"content_type": "base64"}))
    refused(response, 400, "unsupported_feature", "'base64'")


@pytest.mark.slow
@pytest.mark.usefixtures("post")
def test_kserves_sdk_works_unchanged(service):
    python = ROOT / ".venv-kserve/bin/python"
    assert python.exists(), "`make test-slow` installs KServe's SDK"
    script = Path(__file__).with_name("kserve_sdk") / "client.py"
    printed = subprocess.check_output(
        [python, script, str(service.http.base_url), MODEL], env=os.environ | {"no_proxy": "*"}
    )
    assert json.loads(printed) == {
        **dict.fromkeys(("live", "ready", "model ready"), True),
        "other ready": False,
        **{form: [2, 3, 4] for form in ("json", "binary", "named")},
    }
