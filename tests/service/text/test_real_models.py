"""Full-size models against PyTorch. `make test-all` has zoo/text.py export them first."""

import json

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from openai import OpenAI

from tests.service.harness import ROOT, expect, running

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def served(request, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    name, _, query = request.param.partition("?")
    folder = ROOT / f"build/zoo/{name}.text"
    expected = json.loads((folder / "expected.json").read_text())
    with running(tmp_path, "--model", f"it={folder}?{query}") as service:
        yield service, str(service.http.base_url).rstrip("/"), expected
        plan = service.get("/models/it/plan")
        assert not plan["counts"]["unexpected_fallback"] and plan["padding"]["extensible"]
        assert not service.metric("fuseline_runtime_fallbacks_total")


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "served", ["minilm", "e5", "mpnet", "multilingual", "smollm?pooling=last"], indirect=True
)
def test_vectors_are_those_of_pytorch(served):
    _, url, expected = served
    texts, vectors = expected["texts"], np.array(expected["vectors"])
    openai = {"base_url": f"{url}/v1", "api_key": "none"}
    answer = OpenAI(**openai).embeddings.create(model="it", input=texts)
    close([item.embedding for item in answer.data], vectors)
    langchain = OpenAIEmbeddings(model="it", check_embedding_ctx_length=False, **openai)
    close(langchain.embed_documents(texts), vectors)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    close(InferenceClient(url, token="none").feature_extraction(texts), unit)


@pytest.mark.parametrize("served", ["marco"], indirect=True)
def test_a_rerankers_scores_are_those_of_pytorch(served, cohere_rerank):
    service, url, expected = served
    query, texts, logits = (
        expected["query"],
        expected["texts"],
        np.ravel(expected["logits"]["pairs"]),
    )
    body = {"query": query, "texts": texts, "raw_scores": True}
    ranks = expect(service.http.post("/rerank", json=body), 200)
    order = [rank["index"] for rank in ranks]
    assert order == np.argsort(-logits).tolist()
    close([rank["score"] for rank in ranks], logits[order])
    for results in cohere_rerank(url, "none", {"model": "it", "query": query, "documents": texts}):
        close([each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[order])))


@pytest.mark.parametrize("served", ["sst2"], indirect=True)
def test_a_classifiers_labels_are_those_of_pytorch(served):
    _, url, expected = served
    for text, logits in zip(expected["texts"], expected["logits"]["texts"], strict=True):
        found = InferenceClient(url, token="none").text_classification(text)
        assert found[0].label == expected["labels"][np.argmax(logits)]
        close([each.score for each in found], np.sort(np.exp(logits) / np.exp(logits).sum())[::-1])
