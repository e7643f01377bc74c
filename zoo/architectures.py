"""The architectures of the zoo, each as a PyTorch module with example inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Axes = dict[int, str]
TOKENS: Axes = {0: "batch", 1: "seq"}


@dataclass(frozen=True)
class Subject:
    """What an exporter needs: inputs are (example, dynamic axes), in the order of `forward`."""

    module: nn.Module
    inputs: dict[str, tuple[Tensor, Axes]]
    outputs: list[str] = field(default_factory=lambda: ["out"])


class Forward(nn.Module):
    """Gives a Hugging Face model a signature of plain tensors."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: Tensor) -> Any:
        return self.call(self.model, *tensors)


def randomised(model: nn.Module) -> nn.Module:
    """Fresh models have zero biases and unit scales, which would hide a kernel that drops them."""
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith(("running_var", "lambda1")):
                tensor.uniform_(0.5, 1.5)
            elif isinstance(tensor, nn.Parameter) or name.endswith("running_mean"):
                tensor.add_(torch.randn_like(tensor) * 0.1)
    return model


def load(kind: Any, checkpoint: str, tiny: bool, **small: Any) -> Any:
    """The published checkpoint, or its architecture shrunk by `small`, with random weights."""
    if not tiny:
        return kind.from_pretrained(checkpoint, dtype=torch.float32)
    config = transformers.AutoConfig.from_pretrained(checkpoint, **small)
    return randomised(kind.from_config(config, dtype=torch.float32))


def tokens(length: int = 9, axes: Axes = TOKENS) -> tuple[Tensor, Axes]:
    return torch.randint(3, 60, (2, length)), axes


def padding(length: int = 9, axes: Axes = TOKENS) -> tuple[Tensor, Axes]:
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, -2:] = 0
    return mask, axes


def pixels(side: int) -> dict[str, tuple[Tensor, Axes]]:
    return {"pixel_values": (torch.randn(2, 3, side, side), {0: "batch"})}


def text_model(model: nn.Module, length: int = 9, **keywords: Any) -> Subject:
    def call(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
        return model(input_ids=ids, attention_mask=mask, **keywords)[0]

    inputs = {"input_ids": tokens(length), "attention_mask": padding(length)}
    return Subject(Forward(model, call), inputs)


def image_model(model: nn.Module, side: int) -> Subject:
    return Subject(Forward(model, lambda model, image: model(image)[0]), pixels(side))


ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**ENCODER, "intermediate_size": 48, "vocab_size": 64}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def minilm(tiny: bool) -> Subject:
    small = {**TEXT, "max_position_embeddings": 160}
    return text_model(
        load(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", tiny, **small)
    )


def vit(tiny: bool) -> Subject:
    small = {**ENCODER, "intermediate_size": 48, "image_size": 32, "patch_size": 8}
    kind = transformers.AutoModelForImageClassification
    model = load(kind, "google/vit-base-patch16-224", tiny, num_labels=10, **small)
    return image_model(model, model.config.image_size)


def smollm(tiny: bool) -> Subject:
    model = load(transformers.AutoModelForCausalLM, SMOLLM, tiny, **DECODER)
    return text_model(model, use_cache=False)


def smollm_cache(tiny: bool) -> Subject:
    return cached_decoder(load(transformers.AutoModelForCausalLM, SMOLLM, tiny, **DECODER))


def cached_decoder(model: Any) -> Subject:
    config = model.config
    names = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]

    def call(model: nn.Module, ids: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        result = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        layers = result.past_key_values.layers
        return result.logits, *(part for layer in layers for part in (layer.keys, layer.values))

    shape = (2, config.num_key_value_heads, 5, config.head_dim)
    inputs = {"input_ids": tokens(), "attention_mask": padding(14, {0: "batch", 1: "total"})}
    inputs |= {f"past.{name}": (torch.randn(shape), {0: "batch", 2: "past"}) for name in names}
    return Subject(Forward(model, call), inputs, ["out", *(f"present.{name}" for name in names)])


def resnet50(tiny: bool) -> Subject:
    small = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], "num_labels": 10}
    kind = transformers.AutoModelForImageClassification
    if not tiny:
        return image_model(kind.from_pretrained("microsoft/resnet-50"), 224)
    return image_model(randomised(kind.from_config(transformers.ResNetConfig(**small))), 32)


def mixtral(tiny: bool, experts: str = "batched_mm") -> Subject:
    large = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 1000}
    sizes = {**DECODER, "intermediate_size": 24} if tiny else {**DECODER, **large}
    config = transformers.MixtralConfig(
        **sizes, num_local_experts=4 if tiny else 8, num_experts_per_tok=2
    )
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
    # A trace keeps only the experts that its example reaches.
    return text_model(
        randomised(model), length=9 if experts == "batched_mm" else 64, use_cache=False
    )


def preprocessed_resnet18(tiny: bool) -> Subject:
    widths, side = ([8, 16], 32) if tiny else ([64, 128, 256, 512], 224)
    config = transformers.ResNetConfig(
        embedding_size=widths[0],
        hidden_sizes=widths,
        depths=[1 if tiny else 2] * len(widths),
        layer_type="basic",
        num_labels=10 if tiny else 1000,
    )
    mean = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
    deviation = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)

    def call(model: nn.Module, bgr: Tensor) -> Tensor:
        image = bgr.flip(-1).permute(0, 3, 1, 2).float()
        image = nn.functional.interpolate(image, size=(side, side), mode="bilinear")
        return model((image / 255 - mean) / deviation)[0]

    model = transformers.ResNetForImageClassification(config)
    frame = torch.randint(0, 256, (2, 45, 70, 3), dtype=torch.uint8)
    return Subject(
        Forward(randomised(model) if tiny else model, call),
        {"image": (frame, {0: "batch", 1: "height", 2: "width"})},
    )


def gpt2(tiny: bool) -> Subject:
    small = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 64, "n_positions": 160}
    model = load(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", tiny, **small)
    return text_model(model, use_cache=False)


def t5(tiny: bool) -> Subject:
    small = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "vocab_size": 64}
    layers = {"num_layers": 1, "num_decoder_layers": 1}
    model = load(transformers.AutoModel, "google/flan-t5-small", tiny, **small, **layers)
    for stack in (model, model.encoder, model.decoder):
        stack.config._attn_implementation = "eager"  # the dynamo exporter fails on the other

    def call(model: nn.Module, ids: Tensor, mask: Tensor, targets: Tensor) -> Tensor:
        return model(ids, mask, decoder_input_ids=targets, use_cache=False)[0]

    targets = tokens(6, {0: "batch", 1: "target"})
    inputs = {"input_ids": tokens(), "attention_mask": padding(), "decoder_input_ids": targets}
    return Subject(Forward(model, call), inputs)


def whisper_encoder(tiny: bool) -> Subject:
    small = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4}
    small |= {"decoder_attention_heads": 4, "encoder_ffn_dim": 48, "max_source_positions": 20}
    model = load(transformers.AutoModel, "openai/whisper-tiny", tiny, **small).encoder
    features = torch.randn(2, 80, 2 * model.config.max_source_positions)
    return Subject(
        Forward(model, lambda model, mel: model(mel)[0]), {"features": (features, {0: "batch"})}
    )


def swin(tiny: bool) -> Subject:
    small = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "window_size": 4, "mlp_ratio": 2}
    config = transformers.SwinConfig(
        **({**small, "depths": [2, 1], "num_heads": [2, 4]} if tiny else {})
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    return image_model(randomised(model), config.image_size)


def gpt_neox(tiny: bool) -> Subject:
    large = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
    config = transformers.GPTNeoXConfig(**(TEXT if tiny else {**TEXT, **large}), rotary_pct=0.5)
    return text_model(randomised(transformers.GPTNeoXModel(config)), use_cache=False)


def torch_encoder(tiny: bool) -> Subject:
    """PyTorch's own layer, which folds batch and heads into one axis and puts the length first."""
    width = 32 if tiny else 512
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def call(model: nn.Module, states: Tensor, mask: Tensor) -> Tensor:
        return model(states, src_key_padding_mask=mask == 0)

    inputs = {"states": (torch.randn(2, 9, width), TOKENS), "attention_mask": padding()}
    return Subject(Forward(randomised(model), call), inputs)


ARCHITECTURES: dict[str, Callable[[bool], Subject]] = {
    "minilm": minilm,
    "vit": vit,
    "smollm": smollm,
    "smollm_cache": smollm_cache,
    "resnet50": resnet50,
    "mixtral": mixtral,
    "mixtral_cache": lambda tiny: cached_decoder(mixtral(tiny).module.model),
    "mixtral_eager": lambda tiny: mixtral(tiny, "eager"),
    "preprocessed_resnet18": preprocessed_resnet18,
    "gpt2": gpt2,
    "t5": t5,
    "whisper_encoder": whisper_encoder,
    "swin": swin,
    "gpt_neox": gpt_neox,
    "torch_encoder": torch_encoder,
}
