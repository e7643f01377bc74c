"""Full-size decoders against transformers. `make test-all` has zoo/decoders.py export them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import ROOT, expect, running

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("pages", [4, 256])
@pytest.mark.parametrize(("name", "token_bytes"), [("smollm_chat", 46080), ("gpt2", 73728)])
def test_greedy_answers_are_those_of_transformers(tmp_path, name, token_bytes, pages):
    folder = ROOT / f"build/zoo/{name}.text"
    expected = json.loads((folder / "expected.json").read_text())
    cases = [("completions", {"prompt": p}, each) for p, each in expected["completions"].items()]
    if chat := expected.get("chat"):
        cases.append(("chat/completions", {"messages": chat["messages"]}, chat))
    source = f"{folder}?tuning=off&max_cache_bytes={pages * 32 * token_bytes}"
    with running(tmp_path, "--model", source) as service, ThreadPoolExecutor(8) as pool:

        def ask(case):
            route, body, wanted = case
            body = body | {"temperature": 0, "max_tokens": expected["max_tokens"]}
            answer = expect(service.http.post(f"/v1/{route}", json=body), 200)
            (choice,), usage = answer["choices"], answer["usage"]
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            assert (text, usage["completion_tokens"]) == (wanted["text"], wanted["tokens"])
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert not any(map(ask, cases[:3]))
        assert any(list(pool.map(ask, cases * 2))) or pages == 4
