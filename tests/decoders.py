"""Folders of tiny decoders, and what stock ONNX Runtime generates with them, without a cache."""

from pathlib import Path

import numpy as np
import onnx

from tests import text_models

FIXTURES = Path(__file__).parent / "fixtures"
CONTEXT, VOCABULARY, END = 160, 64, 1

# One token for each letter. The snowman's three bytes are three tokens.
PIECES = ["<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz", "\u0120", "\u00e2", "\u013a", "\u0125"]
PIECES += [*":.", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ", *"0123"]
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content == 'rude' %}{{ raise_exception('be polite') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tokenizer_json():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": PIECES[n], "special": True} | flags for n in (0, END)]
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    return {
        "version": "1.0",
        **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor")),
        "added_tokens": added,
        "pre_tokenizer": by_byte,
        "decoder": by_byte,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def load(name="published/smollm.optimum"):
    return onnx.load(FIXTURES / f"{name}.onnx")


def export(folder, model, files=None):
    usual = {
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": {"eos_token": {"content": "</s>"}, "chat_template": TEMPLATE},
        "config.json": {"max_position_embeddings": CONTEXT},
    }
    return text_models.export(folder, model, usual | (files or {}))


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(2, 28, length).tolist()


class Stock:
    """Reads the whole sequence again for each token."""

    def __init__(self, model):
        self._stock = text_models.Stock(model)

    def logits(self, ids):
        known = {
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "position_ids": range(len(ids)),
        }
        return self._stock.run(known)

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return ids[-count:]
