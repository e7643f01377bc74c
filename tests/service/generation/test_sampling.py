import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from fuseline_service.text.answers import AnswerText
from fuseline_service.text.decoding import TokenDecoder
from fuseline_service.worker.generation.sampling import Sampler
from fuseline_service.worker.step_messages import Sampling
from tests import decoders

LIKELY = {700: 0.5, 3: 0.3, 999: 0.15, 256: 0.05}
TOKENIZER = Tokenizer.from_str(json.dumps(decoders.tokenizer_json())).compile()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"temperature": 1e-300}, [1, 0, 0, 0]),
        ({"top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.7}, [0.5, 0.3, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
    ],
    ids=str,
)
def test_tokens_are_drawn_by_their_shares(settings, weights):
    logits, draws = np.full(1000, -np.inf, np.float32), 4000
    logits[[*LIKELY]] = np.log([*LIKELY.values()])
    sampler = Sampler(Sampling(seed=(1,), **settings))
    counts = np.bincount([sampler.choose(logits) for _ in range(draws)], minlength=1000)[[*LIKELY]]
    shares = np.divide(weights, sum(weights))
    assert counts.sum() == draws
    assert (abs(counts - draws * shares) <= 4 * np.sqrt(draws * shares * (1 - shares))).all()


def test_a_wide_nucleus_is_found_whole():
    sampler = Sampler(Sampling(top_p=0.5, seed=(1,)))
    drawn = [sampler.choose(np.linspace(0, -1e-3, 3000, dtype="f")) for _ in range(1000)]
    assert 1400 < max(drawn) < 1500


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]), ({"frequency_penalty": 0.9}, [0, 0, 1, 0, 1])],
)
def test_penalties_count_the_answers_own_tokens(penalty, expected):
    sampler = Sampler(Sampling(temperature=0, **penalty))
    assert [sampler.choose(np.float32([1, 0, -9])) for _ in range(5)] == expected


def pieces(text, *stops):
    answer, found = AnswerText(TokenDecoder(TOKENIZER), stops), []
    for token in TOKENIZER.encode(text).ids:
        found.append(answer.add(token))
        if answer.stopped:
            break
    return [*found, answer.rest()]


def test_a_character_of_several_tokens_comes_whole():
    assert pieces("a\N{SNOWMAN}b") == ["a", "", "", "\N{SNOWMAN}", "b", ""]


def test_what_may_begin_a_stop_string_is_held_back_until_that_is_known():
    assert pieces("xaaabc", "aab") == ["x", "", "", "a", "", ""]
    assert pieces("aaca", "aab") == ["", "", "aac", "", "a"]
