"""Downloads the ONNX export of a sentence embedder from Hugging Face, once."""

import os
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def download_minilm() -> Path:
    """Raises `OSError` where the hub can't be reached."""
    return Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
