"""Tiny exporters' folders, and what their texts should give by stock ONNX Runtime and NumPy."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from safetensors.numpy import save

PUBLISHED = Path(__file__).parent / "fixtures/published"
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = [*"abcdefghijklmnopqrstuvwxyz", "query", ":", "fox", "den"]
CLS, SEP, WIDTH, POSITIONS = 2, 3, 32, 160


def tokenizer_json(words=WORDS):
    """BERT's form, with the fixed padding and truncation that published files have."""

    def special(name, kind=0):
        return {"SpecialToken": {"id": name, "type_id": kind}}

    first, second = ({"Sequence": {"id": name, "type_id": n}} for n, name in enumerate("AB"))
    single = [special("[CLS]"), first, special("[SEP]")]
    return {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 5,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": {"strategy": {"Fixed": 12}, "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"},
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, second, special("[SEP]", 1)],
            "special_tokens": {
                name: {"id": name, "ids": [SPECIAL.index(name)], "tokens": [name]}
                for name in ("[CLS]", "[SEP]")
            },
        },
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate([*SPECIAL, *words])},
            "unk_token": "[UNK]",
        },
    }


def ids_of(text):
    return [WORDS.index(w) + len(SPECIAL) if w in WORDS else 1 for w in text.split()]


def sentence(length, seed=0):
    return " ".join(np.random.default_rng([length, seed]).choice(WORDS[:26], length))


def encoder(form="optimum"):
    return onnx.load(PUBLISHED / f"minilm.{form}.onnx")


def with_head(labels, name="logits"):
    """The encoder, with a linear layer on its first token."""
    model = encoder()
    graph, weight = model.graph, np.random.default_rng(0).normal(size=(WIDTH, labels)) / 4
    constants = {"first": np.array(0), "head": weight.astype("f")}
    graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in constants.items())
    graph.node.append(helper.make_node("Gather", ["last_hidden_state", "first"], ["cls"], axis=1))
    graph.node.append(helper.make_node("MatMul", ["cls", "head"], [name]))
    if name == "logits":
        del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(name, 1, ["batch_size", labels]))
    return model


def decoder():
    """As `--task feature-extraction-with-past` gives it: a cache, and no head."""
    model = onnx.load(PUBLISHED / "smollm.optimum.onnx")
    (head,) = (node for node in model.graph.node if "logits" in node.output)
    head.CopyFrom(helper.make_node("Identity", head.input[:1], ["last_hidden_state"]))
    shape = ["batch_size", "sequence_length", WIDTH]
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("last_hidden_state", 1, shape))
    return model


def modules(*kinds):
    return [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", *kinds])
    ]


def dense_files(inputs, outputs, folder="2_Dense"):
    rng = np.random.default_rng(1)
    weight, bias = (rng.normal(size=n).astype("f") / 4 for n in ((outputs, inputs), outputs))
    files = {
        f"{folder}/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        f"{folder}/model.safetensors": save({"linear.weight": weight, "linear.bias": bias}),
    }
    return files, lambda vector: np.tanh(weight @ vector + bias)


MEAN = {"1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}


def export(folder, model, files=MEAN, name="model.onnx"):
    """A file is JSON unless it is given as bytes, and is left out if it is None."""
    everything = {name: model.SerializeToString(), "tokenizer.json": tokenizer_json()} | files
    for location, content in everything.items():
        if content is not None:
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            (folder / location).write_bytes(content)
    return folder


def companions(folder):
    found = (path for path in folder.rglob("*.*") if path.suffix != ".onnx")
    return {path.relative_to(folder).as_posix(): path for path in found}


def upload_folder(service, name, folder, **options):
    parts = [("file", (key, path.read_bytes())) for key, path in companions(folder).items()]
    parts.append(("model", ("model.onnx", (folder / "model.onnx").read_bytes())))
    fields = {"name": name, "options": json.dumps({"tuning": "off", **options})}
    return service.http.post("/models", files=parts, data=fields)


class Stock:
    """Runs one text at a time, with no padding."""

    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, text, second=None, output=0):
        ids = [CLS, *ids_of(text), SEP]
        pair = [] if second is None else [*ids_of(second), SEP]
        known = {
            "input_ids": ids + pair,
            "attention_mask": [1] * len(ids + pair),
            "token_type_ids": [0] * len(ids) + [1] * len(pair),
            "position_ids": range(len(ids)),
        }
        return self.run(known, output)

    def run(self, known, output=0):
        """For one sequence. Any input that is not `known` is an empty key-value cache."""
        feeds = {
            port.name: np.array([known[port.name]])
            if port.name in known
            else np.zeros((1, port.shape[1], 0, port.shape[3]), "f")
            for port in self.session.get_inputs()
        }
        return self.session.run(None, feeds)[output][0]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
