"""Export text models as folders, each with what PyTorch gives for a few texts, as expected.json.

python zoo/text.py build/zoo [NAME ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from architectures import SMOLLM
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer

# The checkpoint, and the task for optimum. With none, it exports `sentence_embedding` too.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "e5": ("intfloat/e5-small-v2", "feature-extraction"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "feature-extraction"),
    "multilingual": ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", None),
    "smollm": (SMOLLM, "feature-extraction-with-past"),
    "marco": ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
}
QUERY = "Where do foxes live?"
TEXTS = [
    "Foxes dig dens at the edge of a wood.",
    "a",
    "What a dull, wasted evening that was.",
    "Лисица живёт в норе. 狐狸住在洞里。 الثعلب يعيش في جحر",
    "Naïve café owners \N{FOX FACE} serve crème brûlée\tat 3.50 €",
    "The committee met again on Tuesday, and settled nothing. " * 12,
    "Bread needs flour, water, salt and a good deal of time. " * 90,
]
SENTENCE_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_*", "?_*/*"]


def export(checkpoint: str, task: str | None, folder: Path) -> None:
    command = [Path(sys.executable).with_name("optimum-cli"), "export", "onnx"]
    flags = ["--task", task, "--library-name", "transformers"] if task else []
    subprocess.run([*command, "--model", checkpoint, *flags, folder], check=True)
    if task in (None, "feature-extraction"):  # as the hub's own ONNX files lie beside these
        files = SENTENCE_FILES if task else "sentence_bert_config.json"
        snapshot_download(checkpoint, allow_patterns=files, local_dir=folder)
        shutil.rmtree(folder / ".cache")


def expected(checkpoint: str, task: str | None) -> dict[str, Any]:
    if task in (None, "feature-extraction"):
        return {"vectors": SentenceTransformer(checkpoint).encode(TEXTS).tolist()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    if task == "feature-extraction-with-past":
        model = transformers.AutoModel.from_pretrained(checkpoint, dtype=torch.float32)
        last = [model(**tokenizer(text, return_tensors="pt"))[0][0, -1] for text in TEXTS]
        return {"vectors": torch.nn.functional.normalize(torch.stack(last)).tolist()}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    forms = {"texts": [TEXTS], "pairs": [[QUERY] * len(TEXTS), TEXTS]}
    settings = {"padding": True, "truncation": True, "return_tensors": "pt"}
    logits = {key: model(**tokenizer(*x, **settings)).logits.tolist() for key, x in forms.items()}
    return {"logits": logits, "labels": list(model.config.id2label.values())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in arguments.names:
        if not (path := arguments.folder / f"{name}.text/expected.json").exists():
            export(*MODELS[name], path.parent)
            path.write_text(json.dumps({"query": QUERY, "texts": TEXTS} | expected(*MODELS[name])))


if __name__ == "__main__":
    main()
