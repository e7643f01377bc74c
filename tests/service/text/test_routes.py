"""The text routes, through the clients that people use."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings

from tests import text_models as tiny
from tests.service.harness import adder, expect, paused, refused, tokens
from tests.service.openapi_examples import run_example, text_posts
from tests.text_models import Stock, export, sentence, unit

TEXTS = [sentence(length) for length in (9, 1, 30, 4, 9, 62)]
ENCODER, RERANKER, CLASSIFIER = map(Stock, (tiny.encoder(), tiny.with_head(1), tiny.with_head(3)))


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def client(texts):
    return openai.OpenAI(base_url=f"{texts.url}/v1", api_key=texts.key, max_retries=0)


def means(texts):
    return np.array([ENCODER(text).mean(0) for text in texts])


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=2e-5)


def post(service, path, **body):
    return service.http.post(path, content=json.dumps(body))


def embedded(service, inputs, **fields):
    return expect(post(service, "/embed", model="embedder", inputs=inputs, **fields), 200)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
def test_openais_client_gets_vectors_and_usage(texts, client, form):
    before = texts.metric("fuseline_tokens_total", model="embedder", direction="input")
    answer = client.embeddings.create(model="embedder", input=TEXTS, user="someone", **form)
    close([item.embedding for item in answer.data], unit(means(TEXTS)))
    assert [item.index for item in answer.data] == list(range(len(TEXTS)))
    count = sum(len(text.split()) + 2 for text in TEXTS)
    assert (answer.model, answer.usage.prompt_tokens) == ("embedder", count)
    assert texts.metric("fuseline_tokens_total", model="embedder") == before + count


def test_dimensions_are_cut_before_normalising(client):
    (item,) = client.embeddings.create(model="embedder", input=TEXTS[0], dimensions=5).data
    close(item.embedding, unit(means(TEXTS[:1])[0, :5]))
    with pytest.raises(openai.BadRequestError, match="vectors have 32"):
        client.embeddings.create(model="embedder", input="a", dimensions=33)


def test_openais_client_lists_models_and_shows_errors(texts, client):
    tasks = {model.id: model.tasks for model in client.models.list()}
    assert tasks["reranker"] == ["rerank", "classify"] == texts.get("/models/reranker")["tasks"]
    assert client.models.retrieve("embedder").tasks == ["embed"]
    with pytest.raises(openai.NotFoundError, match="did you mean 'embedder'") as raised:
        client.embeddings.create(model="embeder", input="a")
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="its task is to rerank"):
        client.embeddings.create(model="reranker", input="a")
    with pytest.raises(openai.AuthenticationError, match="inference key"):
        client.with_options(api_key="other").embeddings.create(model="embedder", input="a")


@pytest.mark.parametrize("path", ["/", "/embed", "/rerank", "/predict", "/v1/rerank", "/v2/rerank"])
def test_each_route_needs_the_key(texts, path):
    assert httpx.post(texts.url + path, json={}).status_code == 401


@pytest.mark.parametrize("ids", [[9906, 1917], [[9906], [1917]]])
def test_openais_token_ids_are_refused_with_the_remedy(client, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="embedder", input=ids)


def test_langchain_works_with_that_remedy(texts):
    embeddings = OpenAIEmbeddings(
        model="embedder",
        base_url=f"{texts.url}/v1",
        api_key=texts.key,
        check_embedding_ctx_length=False,
    )
    close(embeddings.embed_documents(TEXTS), unit(means(TEXTS)))


@pytest.mark.parametrize("path", ["/embed?model=embedder", "?model=embedder"])
def test_the_hubs_client_embeds(texts, path):
    hub = InferenceClient(texts.url + path, token=texts.key)
    close(hub.feature_extraction(TEXTS), unit(means(TEXTS)))
    close(
        hub.feature_extraction("A B", normalize=False, prompt_name="query"), means(["query : a b"])
    )


def test_the_hubs_client_classifies(texts):
    hub = InferenceClient(f"{texts.url}/predict?model=classifier", token=texts.key)
    wanted = dict(zip(["sad", "calm", "glad"], softmax(CLASSIFIER(TEXTS[0])), strict=True))
    found = hub.text_classification(TEXTS[0])
    assert [each.label for each in found] == sorted(wanted, key=wanted.get, reverse=True)
    assert {each.label: each.score for each in found} == pytest.approx(wanted, abs=1e-5)
    assert len(hub.text_classification(TEXTS[0], top_k=1)) == 1


def test_texts_and_pairs_are_classified(texts):
    def logits(inputs):
        return expect(
            post(texts, "/predict", model="classifier", inputs=inputs, raw_scores=True), 200
        )

    def scores(prediction):
        return [each["score"] for each in prediction]

    single, pair = (sorted(CLASSIFIER(*x), reverse=True) for x in (["a b"], ["a b", "c"]))
    close(scores(logits("a b")), single)
    close(scores(logits(["a b", "c"])), pair)
    close([scores(each) for each in logits([["a b"], ["a b", "c"]])], [single, pair])
    three = post(texts, "/predict", model="classifier", inputs=["a", "b", "c"])
    refused(three, 400, "invalid_input", '[["first"]')
    refused(post(texts, "/predict", inputs="a"), 400, "invalid_request", "'classifier', 'reranker'")


def test_each_routes_example_works_and_its_answer_has_the_declared_type(texts):
    document = texts.get("/openapi.json")
    for method, path in (each for each in text_posts(document) if "completions" not in each[1]):
        model = "reranker" if "rerank" in path else "embedder" if "embed" in path else "classifier"
        run_example(texts, document, method, path, model=model)


@pytest.mark.slow
def test_coheres_clients_rerank(texts, cohere_rerank):
    logits = np.array([RERANKER("fox den", text)[0] for text in TEXTS])
    best = np.argsort(-logits)[:3]
    asked = {"model": "reranker", "query": "fox den", "documents": TEXTS, "top_n": 3}
    first, second = cohere_rerank(texts.url, texts.key, asked)
    for results in (first, second):
        assert [each["index"] for each in results] == best.tolist()
        close([each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[best])))
    assert [each["document"]["text"] for each in first] == [TEXTS[n] for n in best]


def test_raw_scores_and_a_limit_for_each_document(texts):
    (rank,) = expect(post(texts, "/rerank", query="a", texts=["b c"], raw_scores=True), 200)
    assert rank == {"index": 0, "score": pytest.approx(RERANKER("a", "b c")[0], abs=1e-5)}
    body = {"query": "a", "documents": [{"text": "b c d e"}], "max_tokens_per_doc": 2}
    (cut,) = expect(post(texts, "/v2/rerank", **body, raw_scores=True), 200)["results"]
    assert cut == {"index": 0, "relevance_score": pytest.approx(rank["score"], abs=1e-5)}


def test_a_limit_for_each_document_may_fill_the_model_exactly(texts):
    query, document = sentence(tiny.POSITIONS - 3 - 2), sentence(200)
    body = {"query": query, "documents": [document], "max_tokens_per_doc": 2, "raw_scores": True}
    wanted = RERANKER(query, " ".join(document.split()[:2]))[0]
    for truncate in (True, False):
        (rank,) = expect(post(texts, "/v2/rerank", **body, truncate=truncate), 200)["results"]
        assert rank["relevance_score"] == pytest.approx(wanted, abs=1e-5)


def test_a_long_text_is_truncated_unless_asked_not_to(texts):
    words = sentence(100).split() * 20_000  # four megabytes
    long, start, end = (" ".join(part) for part in (words, words[:62], words[-62:]))
    close(embedded(texts, long), unit(means([start])))
    close(embedded(texts, long, truncation_direction="Left"), unit(means([end])))
    close(embedded(texts, " " * 100_000 + long), unit(means([start])))
    close(embedded(texts, start, truncate=False), unit(means([start])))
    too_long = post(texts, "/embed", model="embedder", inputs=["a", f"{start} a"], truncate=False)
    refused(too_long, 413, "text_too_long", "text 1", "64 tokens")
    blank = post(texts, "/embed", model="embedder", inputs=" " * 3_000_000)
    refused(blank, 413, "text_too_long", "white space")


def test_odd_texts_get_the_models_own_answer(texts):
    close(embedded(texts, ["", "\N{FOX FACE}", "a \0 b"]), unit(means(["", "?", "a ? b"])))
    close(embedded(texts, [tiny.CLS, *tiny.ids_of("a"), tiny.SEP]), unit(means(["a"])))


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"inputs": []}, 400, "is empty"),
        ({"inputs": ["a", "cut \ud83e"]}, 400, "`inputs[1]` is not valid Unicode"),
        ({"inputs": ["a", None]}, 400, "`inputs[1]` must be a string"),
        ({"inputs": [[5], [5, 9999]]}, 400, "text 1 has the token id 9999"),
        ({"inputs": ["a"] * 2049}, 413, "at most 2,048"),
        ({"inputs": "a", "prompt_name": "querry"}, 400, "did you mean 'query'"),
        ({"inputs": "a", "normalise": True}, 400, "did you mean 'normalize'"),
        ({}, 400, "'inputs' is missing"),
    ],
)
def test_bad_input_is_named(texts, fields, status, words):
    assert words in expect(post(texts, "/embed", model="embedder", **fields), status)["error"]


def test_a_document_without_its_text_is_named(texts):
    answer = post(texts, "/v2/rerank", query="a", documents=["b", {"title": "c"}])
    refused(answer, 400, "invalid_input", "`documents[1].text` must be a string")


def test_a_large_request_keeps_its_order_and_lets_small_ones_pass(texts):
    kinds = [sentence(length) for length in range(1, 63)]
    order = np.random.default_rng(0).integers(len(kinds), size=2048)
    expect(texts.http.patch("/models/embedder", json={"max_queue": 8}), 200)
    with ThreadPoolExecutor() as pool:
        large, depths = pool.submit(embedded, texts, [kinds[n] for n in order]), [0]
        while not large.done():
            close(embedded(texts, "a"), unit(means(["a"])))
            depths.append(texts.metric("fuseline_queue_depth", model="embedder"))
    close(large.result(), unit(means(kinds))[order])
    assert max(depths) <= 2


@pytest.mark.slow
def test_a_deadline_holds(texts, tmp_path):
    before = texts.children()
    expect(tiny.upload_folder(texts, "stalled", export(tmp_path, tiny.encoder())), 201)
    (worker,) = texts.children() - before
    with paused(worker):
        late = post(texts, "/embed", model="stalled", inputs=TEXTS * 100, timeout_ms=50)
    refused(late, 504, "deadline_exceeded", "50 ms")
    assert texts.metric("fuseline_requests_total", model="stalled", status="504") == 1
    expect(texts.http.delete("/models/stalled"), 204)


def test_infer_gives_the_files_own_outputs_with_zeros_at_skipped_tokens(texts):
    inputs = tokens([5, 3], ("input_ids", "attention_mask", "token_type_ids"))
    (name,) = expect(texts.infer("embedder", inputs), 200)["outputs"]
    states = texts.answer("embedder", inputs)
    assert name == "last_hidden_state" and states[1, :3].all() and not states[1, 3:].any()


@pytest.mark.slow
def test_a_file_whose_rows_depend_on_each_other_runs_each_text_alone(texts, tmp_path):
    expect(tiny.upload_folder(texts, "dynamic", export(tmp_path, tiny.encoder("int8"))), 201)
    together = expect(post(texts, "/embed", model="dynamic", inputs=TEXTS), 200)
    assert together == [post(texts, "/embed", model="dynamic", inputs=t).json()[0] for t in TEXTS]
    expect(texts.http.delete("/models/dynamic"), 204)


@pytest.mark.slow
def test_companions_count_in_the_version_and_survive_a_replan(texts, tmp_path):
    expect(tiny.upload_folder(texts, "later", export(tmp_path, tiny.encoder(), {})), 201)
    unpooled = post(texts, "/embed", model="later", inputs="a")
    refused(unpooled, 400, "unsupported_task", "option `pooling`")
    expect(tiny.upload_folder(texts, "later", tmp_path), 200)
    options = {"tuning": "off", "pooling": "cls"}
    assert expect(texts.http.post("/models/later/replan", json=options), 201)["tasks"] == ["embed"]
    assert texts.get("/models/later/plan")["padding"]["skipped"]
    files = tiny.MEAN | {"modules.json": tiny.modules("Pooling")}
    assert (
        expect(tiny.upload_folder(texts, "later", export(tmp_path, tiny.encoder(), files)), 201)[
            "version"
        ]
        == 3
    )
    for version, wanted in ((3, means(["a"])[0]), (2, unit(ENCODER("a")[0]))):
        answer = expect(
            post(texts, "/v1/embeddings", model="later", version=version, input="a"), 200
        )
        close(answer["data"][0]["embedding"], wanted)
    damaged = export(tmp_path, tiny.encoder(), {"tokenizer.json": b"{"})
    refused(tiny.upload_folder(texts, "later", damaged), 422, "invalid_file", "tokenizer.json")
    expect(texts.http.delete("/models/later"), 204)


def test_a_model_with_no_companions_is_told_what_it_lacks(texts):
    assert "tasks" not in texts.serve("plain", adder(1))
    refused(post(texts, "/embed", model="plain", inputs="a"), 400, "unsupported_task", "folder")
