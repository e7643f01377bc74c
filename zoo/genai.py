"""Make SmolLM2 in int4 with onnxruntime-genai's builder, as the folder FOLDER/smollm.genai.

python zoo/genai.py build/zoo                         the published size
python zoo/genai.py --tiny tests/fixtures/published   a fixture, with random weights, as one file
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import onnx
import torch
import transformers
from architectures import DECODER, SMOLLM, load

# ONNX Runtime's GroupQueryAttention wants heads of 16, and the builder's blocks are 32 deep.
TINY = DECODER | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
# The builder takes the first product that is as wide as the vocabulary for the head.
TINY |= {"max_position_embeddings": 256, "vocab_size": 80}


def build(source: list[str], folder: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *source]
        command += ["-p", "int4", "-e", "cpu", "-o", str(folder), "-c", cache]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)


def build_tiny(path: Path) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        load(transformers.AutoModelForCausalLM, SMOLLM, True, **TINY).save_pretrained(scratch)
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(scratch)
        build(["-i", scratch], Path(scratch, "built"))
        onnx.save(onnx.load(Path(scratch, "built", "model.onnx")), path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if arguments.tiny:
        build_tiny(arguments.folder / "smollm.genai.onnx")
    elif not (folder := arguments.folder / "smollm.genai").exists():
        build(["-m", SMOLLM], folder)


if __name__ == "__main__":
    main()
