"""Export decoders with optimum, each with what transformers gives for a few prompts.

python zoo/decoders.py build/zoo                       SmolLM2 and GPT-2, as folders NAME.text
python zoo/decoders.py --tiny tests/fixtures/decoders  other families, with random weights

optimum can't export Mixtral, so that fixture is `mixtral_cache` of export.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import torch
import transformers
from architectures import DECODER, SMOLLM, randomised

PUBLISHED = {"smollm_chat": SMOLLM, "gpt2": "openai-community/gpt2"}
TINY: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 160},
    "qwen3": {},  # norms on Q and K
    "gemma3_text": {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {"num_key_value_heads": 4},  # half of each head is rotated
    "glm": {},  # its angles are repeated by NonZero and GatherND
    "phi3": {},  # one product for Q, K and V
}
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a small village by the sea, there lived an old fisherman who had three"
    " daughters. Every morning he rowed out before the sun rose, and every evening he came back",
    "def fibonacci(n):",
]
CHAT = [{"role": "user", "content": "Name three animals that live in a forest."}]
NEW_TOKENS = 48


def export(source: str, folder: Path) -> None:
    command = [Path(sys.executable).with_name("optimum-cli"), "export", "onnx", "--model", source]
    command += ["--task", "text-generation-with-past", "--library-name", "transformers", folder]
    subprocess.run(command, check=True)


def greedy(checkpoint: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)

    def answer(ids: list[int]) -> dict[str, Any]:
        found = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)
        new = found[0, len(ids) :].tolist()
        return {"tokens": len(new), "text": tokenizer.decode(new, skip_special_tokens=True)}

    expected = {"completions": {prompt: answer(tokenizer.encode(prompt)) for prompt in PROMPTS}}
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
        expected["chat"] = {"messages": CHAT} | answer(ids)
    return expected | {"max_tokens": NEW_TOKENS}


def export_tiny(family: str, path: Path) -> None:
    """The file beside it holds a sequence of ids, and the logits that follow each."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64} if family == "gpt2" else DECODER | {"max_position_embeddings": 160}
    ends = {"bos_token_id": 1, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **sizes | ends | TINY[family])
    model = randomised(transformers.AutoModelForCausalLM.from_config(config)).eval()
    ids = torch.randint(2, 64, (1, 70))
    np.savez(path.with_suffix(".npz"), ids=ids[0], logits=model(ids).logits[0])
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(source := Path(scratch, "tiny"))
        export(str(source), Path(scratch))
        onnx.save(onnx.load(Path(scratch, "model.onnx")), path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for name in arguments.names or (TINY if arguments.tiny else PUBLISHED):
        if arguments.tiny:
            if not (path := arguments.folder / f"{name}.onnx").exists():
                export_tiny(name, path)
        elif not (path := arguments.folder / f"{name}.text/expected.json").exists():
            export(PUBLISHED[name], path.parent)
            path.write_text(json.dumps(greedy(PUBLISHED[name])))


if __name__ == "__main__":
    main()
