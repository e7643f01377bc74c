"""Runs the code of docs/embeddings.md as it stands there. It downloads from Hugging Face."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.service.harness import ROOT, running


def blocks(language):
    page = (ROOT / "docs/embeddings.md").read_text()
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE))


def matrix(text):
    return np.array(re.sub(r"[][]", " ", text).split(), float).reshape(4, 4)


@pytest.mark.slow
def test_the_page_leads_to_embeddings_that_put_like_sentences_closer(tmp_path):
    with running(tmp_path) as service:
        environment = os.environ | {
            "FUSELINE_URL": str(service.http.base_url),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}",
        }

        def run(*command):
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        assert "minilm version 1 now serves" in run("sh", "-ec", blocks("sh"))
        similarity = matrix(run("python", "-c", blocks("python")))
    like, unlike = similarity[[0, 2], [1, 3]], similarity[:2, 2:]
    assert like.min() > unlike.max()
    # The page rounds to two places, and a value near a half may go either way.
    np.testing.assert_allclose(similarity, matrix(blocks("text")), atol=0.011)
