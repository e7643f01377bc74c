"""Writes a BERT checkpoint as llama.cpp's file, which conda-forge's package has no converter for.

python to_gguf.py CHECKPOINT FOLDER    gives FOLDER/f16.gguf and FOLDER/q8_0.gguf
"""

import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import gguf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def describe(writer: gguf.GGUFWriter, config: dict, words: list[str]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_token_list([spelled(word) for word in words])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if w in _SPECIAL else kinds.NORMAL for w in words])


def spelled(word: str) -> str:
    """llama.cpp marks the start of a word, where WordPiece marks its other pieces."""
    if word in _SPECIAL:
        return word
    return word[2:] if word.startswith("##") else f"\N{LOWER ONE EIGHTH BLOCK}{word}"


def main() -> None:
    checkpoint, folder = sys.argv[1:]
    config = json.loads(Path(hf_hub_download(checkpoint, "config.json")).read_text())
    words = Path(hf_hub_download(checkpoint, "vocab.txt")).read_text().rstrip("\n").split("\n")
    weights = load_file(hf_hub_download(checkpoint, "model.safetensors"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for narrow in (gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.Q8_0):
        writer = gguf.GGUFWriter(Path(folder, f"{narrow.name.lower()}.gguf"), "bert")
        describe(writer, config, words)
        for name, weight in weights.items():
            if name.startswith("pooler") or name.endswith("position_ids"):
                continue
            is_product = weight.ndim == 2 and not name.startswith("embeddings")
            kind = narrow if is_product else gguf.GGMLQuantizationType.F32
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(theirs, gguf.quantize(weight, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


if __name__ == "__main__":
    main()
