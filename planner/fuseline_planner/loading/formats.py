"""Identifies, by its first bytes, a file that was uploaded by mistake."""

import re
from pathlib import Path

_HEAD_BYTES = 512
_EXPORT = "export the model to ONNX first"
_UNPACK = "unpack it, and send the .onnx file and its data files"
_TEXT = rb"(\xef\xbb\xbf)?\s*"

_FAILED_DOWNLOADS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
    (
        _TEXT + rb"(?i:<!doctype html|<html|<head>)",
        "an HTML page",
        "download the file itself (on Hugging Face, from /resolve/ and not /blob/)",
    ),
)
# No ONNX file starts as any of these does.
_OTHER_FORMATS = (
    (rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|code/)", "a PyTorch checkpoint", _EXPORT),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an old PyTorch checkpoint", _EXPORT),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file, which holds weights and no graph", _EXPORT),
    (rb".\0\0\0ORTM", "an ORT-format file", "send the .onnx that it came from"),
    (rb".\0\0\0TFL3", "a TensorFlow Lite model", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _EXPORT),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"[^\0]+\0.*(?<=^.{257})ustar", "a tar archive", _UNPACK),
    (_TEXT + rb'\{\s*"[ -~]*"\s*:', "JSON", "send the .onnx file, or check its download"),
    (_TEXT + rb"<\?xml", "XML", "send the .onnx file, or check its download"),
    (rb"[ -~]+\.onnx\s*\Z", "only the name of a file", "with curl, put @ before the name"),
)


def failed_download(path: Path) -> tuple[str, str] | None:
    """What a failed download left, and the remedy. Any other bytes could be weights."""
    return _identify(path, _FAILED_DOWNLOADS)


def other_format(path: Path) -> tuple[str, str] | None:
    """What the file is if it is plainly no ONNX model, and the remedy."""
    return _identify(path, _FAILED_DOWNLOADS + _OTHER_FORMATS)


def _identify(path: Path, formats: tuple[tuple[bytes, str, str], ...]) -> tuple[str, str] | None:
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    for pattern, kind, remedy in formats:
        if re.match(pattern, head, re.DOTALL):
            return kind, remedy
    return None
