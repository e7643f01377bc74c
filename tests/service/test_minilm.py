"""The real checkpoint, downloaded from Hugging Face, and the demo."""

import os
import re
import socket
import subprocess
import sys
from collections import Counter

import onnx
import pytest

from examples.checkpoint import download_minilm
from tests.service.harness import ROOT, error_against_source, tokens

pytestmark = pytest.mark.slow

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@pytest.fixture(scope="module")
def checkpoint(service):
    model = download_minilm().read_bytes()
    service.serve("checkpoint", model)
    return model


def test_every_block_and_weight_product_runs_on_our_kernels(service, checkpoint):
    plan = service.get("/models/checkpoint/plan")
    applied = [part for part in plan["partitions"] if part["state"] == "applied"]
    engines = Counter(part["engine"] for part in applied)
    assert (engines["attention"], engines["qkv_projection"]) == (6, 6)
    assert engines["residual_norm"] >= 12
    assert plan["counts"]["fallback"] == 0
    graph = onnx.load_from_string(checkpoint).graph
    products = {node.name for node in graph.node if node.op_type in ("MatMul", "Gemm")}
    assert products <= {node for part in applied for node in part["nodes"]}


@pytest.mark.parametrize("lengths", [[1], [17], [33, 5, 20], [129, 64], [511]], ids=str)
def test_padded_batches_of_odd_lengths_match_the_source(service, checkpoint, lengths):
    batch = tokens(lengths, INPUTS)
    assert error_against_source(service.answer("checkpoint", batch), checkpoint, batch) < 1e-4
    assert service.metric("fuseline_runtime_fallbacks_total", model="checkpoint") == 0


def test_another_name_is_a_cache_hit(service, checkpoint):
    assert service.serve("checkpoint-again", checkpoint)["plan_cached"]


def test_without_a_network_the_demo_says_so_and_generates_a_model(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        offline = {"HF_ENDPOINT": hub, "NO_PROXY": "127.0.0.1", "HF_HOME": str(tmp_path)}
        demo = subprocess.run(
            [sys.executable, "-m", "examples.demo"],
            cwd=ROOT,
            env={**os.environ, **offline, "FUSELINE_DEVICE": "cpu"},
            capture_output=True,
            text=True,
        )
    assert demo.returncode == 0, demo.stderr
    assert "no network" in demo.stdout
    assert "(0 unexpected)" in demo.stdout
    assert float(re.search(r"error against stock ONNX Runtime: (\S+)", demo.stdout)[1]) < 1e-4
    assert float(re.search(r"speed-up of the model: (\S+)", demo.stdout)[1]) > 0
