"""Writes a BERT or SmolLM checkpoint as llama.cpp's file. conda-forge's package has no converter.

python to_gguf.py CHECKPOINT f16|q8_0|q4_0 FILE
"""

import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import gguf
import ml_dtypes  # noqa: F401  # it teaches NumPy the name of bfloat16
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def describe(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def describe_bert(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])


def describe_llama(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict) -> None:
    model, kinds = tokenizer["model"], gguf.TokenType
    words = sorted(model["vocab"], key=model["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_token_types([kinds.CONTROL if word in special else kinds.NORMAL for word in words])
    if model["type"] == "WordPiece":
        writer.add_tokenizer_model("bert")
        writer.add_token_list([word if word in special else spelled(word) for word in words])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(words)
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])


def spelled(word: str) -> str:
    """llama.cpp marks the start of a word, where WordPiece marks its other pieces."""
    return word[2:] if word.startswith("##") else f"\N{LOWER ONE EIGHTH BLOCK}{word}"


def interleaved(weight: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighbouring values of a head, where transformers rotates its halves."""
    return (
        weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    )


def main() -> None:
    checkpoint, narrow, path = sys.argv[1:]
    config, tokenizer = (
        json.loads(Path(hf_hub_download(checkpoint, name)).read_bytes())
        for name in ("config.json", "tokenizer.json")
    )
    family = config["model_type"]
    describe(writer := gguf.GGUFWriter(path, family), config)
    {"bert": describe_bert, "llama": describe_llama}[family](writer, config)
    add_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(checkpoint, "model.safetensors")).items():
        if name.startswith("pooler") or name.endswith("position_ids"):
            continue
        weight = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleaved(weight, config["hidden_size"] // config["num_attention_heads"])
        # A decoder's table is its last product too.
        is_product = weight.ndim == 2 and not name.startswith("embeddings")
        kind = gguf.GGMLQuantizationType[narrow.upper() if is_product else "F32"]
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(theirs, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
