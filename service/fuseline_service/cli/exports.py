"""Which of the files in an exporter's folder, or in a hub's repository, an upload takes."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fuseline_service.errors import ServiceError

_COMPANION = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|config|generation_config|genai_config"
    r"|modules|sentence_bert_config|config_sentence_transformers|chat_template)\.json"
    r"|chat_template\.jinja|\d+_\w+/config\.json|\d+_Dense\w*/model\.safetensors"
)
_USUAL = ("model.onnx", "onnx/model.onnx")
_CHOICES_SHOWN = 20


class ModelFiles(NamedTuple):
    model: Path  # its data files lie where it names them
    companions: dict[str, Path]  # by their names in an upload


def choose_model(names: Collection[str], wanted: str | None, source: str) -> str:
    """`names` are paths inside the source."""
    models = sorted(name for name in names if name.lower().endswith(".onnx"))
    on_hub = source.startswith("hf://")
    if not models:
        checkpoint = source.removeprefix("hf://")
        raise ServiceError(
            "invalid_request",
            f"{source} holds no ONNX file; export one with `optimum-cli export onnx --model"
            f" {checkpoint} FOLDER`, and give that folder. A reranker also needs `--task"
            " text-classification`. The command comes from `pip install"
            " 'optimum-onnx[onnxruntime]' sentence-transformers`, in a virtual environment of its"
            " own",
        )
    if wanted is None:
        usual = [name for name in _USUAL if name in models]
        for choices in (usual[:1], called_model(models), models):
            if len(choices) == 1:
                return choices[0]
    elif (wanted := str(PurePosixPath(wanted))) in names:
        return wanted
    fault = f"has no file {wanted!r}" if wanted else "has several ONNX files, and no model.onnx"
    listed = ", ".join(models[:_CHOICES_SHOWN]) + ", ..." * (len(models) > _CHOICES_SHOWN)
    example = f"{source}/{models[0]}" if on_hub else f"{source}?file={models[0]}"
    message = f"{source} {fault}; choose one of {listed}, as in {example}"
    raise ServiceError("invalid_request", message)


def called_model(names: Collection[str]) -> list[str]:
    return [name for name in names if PurePosixPath(name).name == "model.onnx"]


def companions_of(model: str, names: Collection[str]) -> dict[str, str]:
    """Maps each companion's name in an upload to its path. The file nearest the model wins."""
    found = {}
    for folder in reversed(PurePosixPath(model).parents):
        for name in map(PurePosixPath, names):
            if name.is_relative_to(folder) and _COMPANION.fullmatch(str(name.relative_to(folder))):
                found[str(name.relative_to(folder))] = str(name)
    return found
