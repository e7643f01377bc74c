"""Runs the code of docs/embeddings.md as it stands there. It downloads from Hugging Face."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from tests.service.harness import ROOT, running


def block(language):
    page = (ROOT / "docs/embeddings.md").read_text()
    return re.search(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


def matrix(text):
    return np.array(re.sub(r"[][]", " ", text).split(), float).reshape(4, 4)


def test_the_readme_starts_with_the_same_command():
    assert block("sh").strip() in (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_the_page_leads_to_embeddings_that_put_like_sentences_closer(tmp_path):
    with running(tmp_path, *shlex.split(block("sh"))[2:]) as service:
        code = block("python").replace(":8000", f":{service.http.base_url.port}")
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        plan = service.get("/models/minilm/plan")
    assert plan["padding"]["skipped"] and not plan["counts"]["unexpected_fallback"]
    similarity = matrix(printed)
    assert similarity[[0, 2], [1, 3]].min() > similarity[:2, 2:].max()
    # The page rounds to one place, and a value near a half may go either way.
    np.testing.assert_allclose(similarity, matrix(block("text")), atol=0.11)
