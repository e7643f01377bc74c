"""Make the files that people publish, with the tools that they use, as NAME.FORM.onnx.

python zoo/publish.py build/zoo                               the published sizes
python zoo/publish.py --tiny tests/fixtures/published minilm  fixtures, with random weights

| form | made by |
|---|---|
| optimum | `optimum-cli export onnx` |
| O2 | the same with `--optimize O2`, which runs ONNX Runtime's transformer optimizer |
| fp16 | ONNX Runtime's `convert_float_to_float16`, on the first |
| bf16 | `optimum-cli export onnx --dtype bf16` |
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import onnx
import torch
import transformers
from architectures import DECODER, SMOLLM, TEXT, randomised
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel


@dataclass(frozen=True)
class Checkpoint:
    name: str  # on the Hugging Face hub
    task: str  # as optimum calls it
    kind: Any  # the class that builds a tiny copy
    tiny: dict[str, Any]  # the configuration of that copy
    forms: tuple[str, ...]
    file: str = "model.onnx"  # among those that optimum writes


WHISPER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "vocab_size": 64,
    "max_target_positions": 160,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
}
CHECKPOINTS = {
    "minilm": Checkpoint(
        "sentence-transformers/all-MiniLM-L6-v2",
        "feature-extraction",
        transformers.AutoModel,
        {**TEXT, "max_position_embeddings": 160},
        ("optimum", "O2", "fp16", "bf16"),
    ),
    "e5": Checkpoint(
        "intfloat/e5-small-v2", "feature-extraction", transformers.AutoModel, TEXT, ("optimum",)
    ),
    "bert": Checkpoint(
        "google-bert/bert-base-uncased",
        "feature-extraction",
        transformers.AutoModel,
        TEXT,
        ("optimum",),
    ),
    "smollm": Checkpoint(
        SMOLLM,
        "text-generation-with-past",
        transformers.AutoModelForCausalLM,
        DECODER,
        ("optimum",),
    ),
    "whisper_decoder": Checkpoint(
        "openai/whisper-tiny",
        "automatic-speech-recognition-with-past",
        transformers.WhisperForConditionalGeneration,
        WHISPER,
        ("optimum",),
        "decoder_model_merged.onnx",
    ),
}
FLAGS = {"optimum": [], "fp16": [], "O2": ["--optimize", "O2"], "bf16": ["--dtype", "bf16"]}


def shrink(checkpoint: Checkpoint, folder: Path) -> str:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(checkpoint.name)
    config.update(checkpoint.tiny)
    build = getattr(checkpoint.kind, "from_config", checkpoint.kind)
    randomised(build(config)).float().save_pretrained(folder)
    return str(folder)


def export(checkpoint: Checkpoint, form: str, tiny: bool) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as scratch:
        source = shrink(checkpoint, Path(scratch, "tiny")) if tiny else checkpoint.name
        command = [Path(sys.executable).with_name("optimum-cli"), "export", "onnx", *FLAGS[form]]
        command += ["--model", source, "--task", checkpoint.task, "--library-name", "transformers"]
        # Its last step runs the file in ONNX Runtime, which has no bf16 on a CPU.
        subprocess.run([*command, scratch], check=form != "bf16")
        model = onnx.load(Path(scratch, checkpoint.file))
    if form == "fp16":
        converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
        converted.topological_sort()
        return converted.model
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(CHECKPOINTS))
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        for form in CHECKPOINTS[name].forms:
            path = arguments.folder / f"{name}.{form}.onnx"
            if not path.exists():
                onnx.save(export(CHECKPOINTS[name], form, arguments.tiny), path)
                print(path)


if __name__ == "__main__":
    main()
