"""Completions and chat, through OpenAI's client."""

import json

import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from tests import decoders, text_models
from tests.decoders import CONTEXT, END, prompt
from tests.service.harness import expect
from tests.service.openapi_examples import run_example, text_posts
from tests.text_models import upload_folder

STOCK = decoders.Stock(decoders.load())
TOKENIZER = Tokenizer.from_str(json.dumps(decoders.tokenizer_json())).compile()
GREEDY = {"model": "chat", "temperature": 0, "extra_body": {"ignore_eos": True}}
HELLO = [{"role": "user", "content": "hello"}]


def text_of(ids):
    """Half a character at the end is not sent."""
    return TOKENIZER.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")


def refusal(chat, status, code, path="/v1/chat/completions", **body):
    given = {"messages": HELLO} if "chat" in path else {"prompt": "a"}
    response = chat.http.post(path, content=json.dumps({"model": "chat"} | given | body))
    error = expect(response, status)["error"]
    assert error["code"] == code, error
    return error["message"]


def test_a_greedy_completion_is_the_sources_whether_streamed_or_not(chat):
    expected = text_of(STOCK.greedy(TOKENIZER.encode("the fox").ids, 40))
    asked = GREEDY | {"prompt": "the fox", "max_tokens": 40}
    whole = chat.openai.completions.create(**asked)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (7, 40)
    usage = {"include_usage": True}
    *chunks, last = chat.openai.completions.create(**asked, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_chat_goes_through_the_models_template(chat):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "be brief"}]},
        {"role": "assistant", "content": "yes", "tool_calls": None, "refusal": None},
        *HELLO,
    ]
    ids = TOKENIZER.encode("system: be brief</s>assistant: yes</s>user: hello</s>assistant: ").ids
    asked = GREEDY | {"messages": messages, "max_completion_tokens": 9, "max_tokens": 2}
    whole = chat.openai.chat.completions.create(**asked)
    assert whole.usage.prompt_tokens == len(ids)
    assert whole.choices[0].message.content == text_of(STOCK.greedy(ids, 9))
    deltas = [c.choices[0].delta for c in chat.openai.chat.completions.create(**asked, stream=True)]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content for delta in deltas) == whole.choices[0].message.content


def test_an_answer_ends_at_an_end_token_and_at_the_end_of_the_context(chat):
    sampled = {"model": "chat", "prompt": "a", "max_tokens": 1000, "seed": 0, "n": 8, "logprobs": 0}
    choices = chat.openai.completions.create(**sampled).choices
    assert "stop" in {choice.finish_reason for choice in choices}
    assert not any(decoders.PIECES[END] in choice.logprobs.tokens for choice in choices)
    full = chat.openai.completions.create(**GREEDY, prompt=prompt(CONTEXT - 3), max_tokens=1000)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (CONTEXT, "length")


def test_a_stop_string_across_tokens_ends_the_answer_before_it(chat):
    asked = GREEDY | {"prompt": "fox", "max_tokens": 60, "temperature": 1, "seed": 3}
    text = chat.openai.completions.create(**asked).choices[0].text
    stop = text[20:23]
    chunks = list(chat.openai.completions.create(**asked, stop=["never", stop], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_seed_repeats_an_answer_and_its_choices_differ(chat):
    asked = GREEDY | {"prompt": ["a fox", "a den"], "temperature": 1, "top_p": 0.9, "n": 3}
    first, again, other = (
        [each.text for each in chat.openai.completions.create(**asked, seed=seed).choices]
        for seed in (-5, -5, 6)
    )
    assert first == again != other
    assert len(set(first[:3])) == len(set(first[3:])) == 3


def test_log_probabilities_are_the_sources(chat):
    ids = TOKENIZER.encode("user: hello</s>assistant: ").ids
    logits = STOCK.logits(ids)[-1].astype(float)
    expected = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:3]
    asked = GREEDY | {"max_tokens": 2}
    answer = chat.openai.chat.completions.create(
        **asked, messages=HELLO, logprobs=True, top_logprobs=3
    )
    first, _ = answer.choices[0].logprobs.content
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(expected, abs=1e-4)
    assert first.token == first.top_logprobs[0].token == TOKENIZER.decode([logits.argmax()], False)
    plain = chat.openai.completions.create(**asked, prompt=ids, logprobs=3).choices[0].logprobs
    assert plain.token_logprobs[0] == pytest.approx(expected[0], abs=1e-4)
    assert (plain.tokens[0], plain.text_offset[0]) == (first.token, 0)


def test_a_penalty_keeps_tokens_from_repeating(chat):
    def distinct(**penalty):
        asked = GREEDY | {"prompt": "a", "max_tokens": 30, "logprobs": 0} | penalty
        return len(set(chat.openai.completions.create(**asked).choices[0].logprobs.tokens))

    assert distinct() < min(distinct(presence_penalty=2), distinct(frequency_penalty=2))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"tools": [{"type": "function"}]}, "`tools`"),
        ({"response_format": {"type": "json_object"}}, "`response_format`"),
        ({"logit_bias": {"3": 5}}, "`logit_bias`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "'tool'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(chat, body, named):
    assert named in refusal(chat, 400, "unsupported_feature", **body)


def test_fields_that_ask_for_nothing_are_accepted(chat):
    harmless = {"tools": [], "response_format": {"type": "text"}, "logit_bias": None, "user": "me"}
    harmless |= {"safety_identifier": "me", "prompt_cache_key": "mine"}
    assert chat.openai.chat.completions.create(**GREEDY, messages=HELLO, max_tokens=1, **harmless)


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (
            {"prompt": "a" * 200},
            "context_length_exceeded",
            "200 tokens, but the model's context holds 160",
        ),
        ({"prompt": "a" * 5_000_000}, "context_length_exceeded", "has over"),
        ({"prompt": ""}, "invalid_input", "empty"),
        ({"prompt": []}, "invalid_input", "empty"),
        ({"prompt": [3, 64]}, "invalid_input", "the token 64"),
        ({"prompt": "\ud83e"}, "invalid_input", "surrogate"),
        ({"stop": ["a"] * 17}, "invalid_input", "up to 16"),
        ({"n": 129}, "invalid_request", "at most 128"),
        ({"temprature": 1}, "invalid_request", "'temperature'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault_even_if_it_streams(chat, body, code, words):
    assert words in refusal(chat, 400, code, "/v1/completions", stream=True, **body)


def test_the_routes_need_the_inference_key(chat):
    with pytest.raises(openai.AuthenticationError):
        chat.openai.with_options(api_key="wrong").completions.create(model="chat", prompt="a")


def test_a_templates_own_refusal_reaches_the_client(chat):
    rude = [{"role": "user", "content": "rude"}]
    assert "be polite" in refusal(chat, 400, "invalid_input", messages=rude)


@pytest.mark.slow
def test_a_template_sees_that_there_are_no_tools(chat, tmp_path):
    template = b"a{% if tools is not none or documents is not none %}bc{% endif %}"
    decoders.export(tmp_path, decoders.load(), {"chat_template.jinja": template})
    expect(upload_folder(chat, "tools", tmp_path), 201)
    answer = chat.openai.chat.completions.create(model="tools", messages=HELLO, max_tokens=1)
    assert answer.usage.prompt_tokens == 1
    expect(chat.http.delete("/models/tools"), 204)


@pytest.mark.slow
def test_a_template_is_held_to_its_sandbox_its_time_and_its_size(chat, tmp_path):
    template = """{% set what = messages[0].content %}
    {% if what == 'python' %}{{ messages.__class__.__mro__ }}
    {% elif what == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
    {% elif what == 'memory' %}{{ (what * 10 ** 9) | length }}
    {% elif what == 'output' %}{% for a in range(99999) %}{{ what * 999 }}{% endfor %}
    {% endif %}fine"""  # noqa: E501
    decoders.export(tmp_path, decoders.load(), {"chat_template.jinja": template.encode()})
    expect(upload_folder(chat, "hostile", tmp_path), 201)
    faults = {
        "python": "SecurityError",
        "loop": "in 2 s",
        "memory": "too much",
        "output": "too much",
    }
    for content, words in faults.items():
        messages = [{"role": "user", "content": content}]
        assert words in refusal(chat, 400, "invalid_input", model="hostile", messages=messages)
    assert chat.openai.chat.completions.create(model="hostile", messages=HELLO, max_tokens=1)
    expect(chat.http.delete("/models/hostile"), 204)


@pytest.mark.slow
def test_a_model_that_cant_generate_says_why_and_still_serves_tensors(chat, tmp_path):
    decoders.export(tmp_path, decoders.load("gpt2.dynamo"))
    assert expect(upload_folder(chat, "uncached", tmp_path), 201)["tasks"] == []
    assert "no key-value cache" in refusal(chat, 400, "unsupported_task", model="uncached")
    assert chat.answer("uncached", {"input_ids": [[3]], "attention_mask": [[1]]}).shape == (
        1,
        1,
        64,
    )
    expect(chat.http.delete("/models/uncached"), 204)
    expect(
        upload_folder(chat, "embedder", text_models.export(tmp_path / "e", text_models.encoder())),
        201,
    )
    assert "/v1/embeddings" in refusal(chat, 400, "unsupported_task", model="embedder")


def test_the_examples_work_and_the_tokens_are_counted(chat):
    def counts():
        tokens = [
            chat.metric("fuseline_tokens_total", model="chat", direction=d)
            for d in ("input", "output")
        ]
        times = [
            chat.metric(f"fuseline_{n}_token_seconds_count", model="chat")
            for n in ("first", "next")
        ]
        return np.array(tokens + times)

    document = chat.get("/openapi.json")
    for method, path in text_posts(document):
        if "completions" in path:
            before = counts()
            usage = run_example(chat, document, method, path).json()["usage"]
            new = usage["completion_tokens"]
            assert (counts() - before).tolist() == [usage["prompt_tokens"], new, 1, new - 1]
