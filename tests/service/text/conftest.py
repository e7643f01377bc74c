import json
import os
import subprocess
from pathlib import Path

import pytest

from tests import text_models as tiny
from tests.service.harness import ROOT, expect, running
from tests.text_models import export, upload_folder

KEY = "infer-key"
PROMPTS = {"config_sentence_transformers.json": {"prompts": {"query": "query : "}}}
LENGTH = {"sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": True}}


@pytest.fixture(scope="session")
def cohere_rerank():
    """Gives the results of Cohere's first client and of its second."""
    python, script = (
        ROOT / ".venv-cohere/bin/python",
        Path(__file__).parent / "cohere_sdk/client.py",
    )
    assert python.exists(), "`make test-slow` installs Cohere's SDK"

    def rerank(url, key, asked):
        command = [python, script, url, key, json.dumps(asked)]
        return json.loads(subprocess.check_output(command, env=os.environ | {"no_proxy": "*"}))

    return rerank


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """A service with keys, one embedder, one reranker and one classifier."""
    labels = {"config.json": {"id2label": dict(enumerate(["sad", "calm", "glad"]))}}
    models = {
        "embedder": (tiny.encoder(), tiny.MEAN | PROMPTS | LENGTH),
        "reranker": (tiny.with_head(1), {}),
        "classifier": (tiny.with_head(3), labels),
    }
    folder = tmp_path_factory.mktemp("texts")
    with running(folder, "--infer-key", KEY, "--admin-key", "admin-key") as service:
        service.key, service.url = KEY, str(service.http.base_url).rstrip("/")
        service.http.headers["Authorization"] = "Bearer admin-key"
        for name, (model, files) in models.items():
            expect(upload_folder(service, name, export(folder / name, model, files)), 201)
        yield service
