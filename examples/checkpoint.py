"""Downloads the ONNX export of a sentence embedder from Hugging Face, once."""

import os
import tempfile
from pathlib import Path

import httpx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def download_minilm() -> Path:
    """Raises `httpx.HTTPError` where the hub can't be reached."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fuseline").expanduser()
    model = cache / "all-MiniLM-L6-v2.onnx"
    if model.exists():
        return model
    cache.mkdir(parents=True, exist_ok=True)
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    url = f"{hub}/{REPOSITORY}/resolve/main/onnx/model.onnx"
    timeout = httpx.Timeout(300, connect=10)
    with (
        httpx.stream("GET", url, follow_redirects=True, timeout=timeout) as response,
        tempfile.TemporaryDirectory(dir=cache) as partial,
    ):
        response.raise_for_status()
        with Path(partial, model.name).open("wb") as file:
            file.writelines(response.iter_bytes())
        Path(partial, model.name).replace(model)
    return model
