"""An answer's text, token by token, with a tokenizer in the manner of Llama 2's."""

import json

import pytest
from tokenizers import Tokenizer

from fuseline_service.text.decoding import TokenDecoder
from tests import decoders

SPACE, FOX, BROKEN = "\u2581", "\u72d0", "\N{REPLACEMENT CHARACTER}"
PIECES = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, f"{SPACE}a"]
BLANK, WORD = [258], [259]
STEPS = [
    {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


def spelled(text):
    return [2 + byte for byte in text.encode()]


def tokenizer_of(pieces, **parts):
    model = {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": []}
    described = decoders.tokenizer_json() | {"model": model} | parts
    return Tokenizer.from_str(json.dumps(described)).compile()


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ([], WORD + WORD, ["a", " a"]),
        (WORD + BLANK, WORD, [" a"]),
        (WORD + [decoders.END] * 9, WORD, [" a"]),
        (spelled(FOX * 9), WORD, [" a"]),
        (spelled(FOX * 9), spelled(FOX) + WORD, ["", "", FOX, " a"]),
        (WORD + spelled(BROKEN), WORD, [" a"]),
        (WORD, spelled("\n" + FOX)[:2] + WORD + WORD, ["\n", "", f"{BROKEN} a", " a"]),
    ],
    ids=["start", "blank", "special", "after-bytes", "bytes", "broken-prompt", "stray-byte"],
)
def test_each_token_gives_the_characters_that_it_completes(prompt, answer, expected):
    tokenizer = tokenizer_of(
        PIECES, pre_tokenizer=None, decoder={"type": "Sequence", "decoders": STEPS}
    )
    assert [*map(TokenDecoder(tokenizer, prompt).add, answer)] == expected


def test_the_text_before_half_a_character_is_not_held_back():
    tokenizer = tokenizer_of(["<s>", "</s>", "a\u00e2", "\u013a\u0125"])
    assert [*map(TokenDecoder(tokenizer).add, [2, 3])] == ["a", "\N{SNOWMAN}"]
