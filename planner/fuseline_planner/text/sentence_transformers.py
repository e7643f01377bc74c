"""Reads how a sentence-transformers folder turns token vectors into one vector for a text."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

import ml_dtypes  # noqa: F401  # it teaches NumPy the name of bfloat16
import numpy as np
import safetensors.numpy
from pydantic import BaseModel, PositiveInt

from fuseline_kernels.tensors import Array
from fuseline_planner.contract.errors import quoted
from fuseline_planner.contract.text import Pooling
from fuseline_planner.text.companions import Companions, NoTask, damaged

MODULES = "modules.json"
_POOLING = "1_Pooling/config.json"

# By the newer `pooling_mode`, with the older flag. Several flags concatenate in this order.
_MODES: dict[str, tuple[Pooling, str]] = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}


class SentenceConfig(BaseModel):
    """sentence_bert_config.json"""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


class PromptConfig(BaseModel):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


class _Module(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


class _PoolingConfig(BaseModel, extra="allow"):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _DenseConfig(BaseModel, extra="allow"):
    activation_function: str = "Tanh"
    use_residual: bool = False


@dataclass(frozen=True)
class Dense:
    file: str
    weight: Array  # [outputs, inputs]
    bias: Array | None
    activation: str  # an ONNX operator


Layer: TypeAlias = Dense | Literal["normalize"]


class Modules:
    def __init__(self, files: Companions) -> None:
        self._files = files
        self._listed = files.read(MODULES, list[_Module]) if MODULES in files else []
        paths = (m.file("config.json") for m in self._listed if m.kind == "Pooling")
        self._pooling_file = next(paths, _POOLING)
        self._pooling = files.read_optional(self._pooling_file, _PoolingConfig)

    @property
    def pools_prompt(self) -> bool:
        return self._pooling.include_prompt

    @property
    def ends_normalized(self) -> bool | None:
        """None where the files do not say."""
        return self._listed[-1].kind == "Normalize" if self._listed else None

    def pooling(self) -> tuple[Pooling, ...]:
        named, flags = self._pooling.pooling_mode, self._pooling.model_extra or {}
        if named is None:
            return tuple(mode for mode, flag in _MODES.values() if flags.get(flag))
        names = [named] if isinstance(named, str) else named
        if unknown := [name for name in names if name not in _MODES]:
            raise NoTask(
                f"{quoted(self._pooling_file)} asks for the pooling {quoted(unknown[0])}, which"
                " Fuseline lacks; export the model with its `sentence_embedding` output"
            )
        return tuple(_MODES[name][0] for name in names)

    def layers(self) -> list[Layer]:
        """What follows the pooling. A final Normalize is left out: a request may truncate."""
        layers: list[Layer] = []
        for module in self._listed[: -1 if self.ends_normalized else None]:
            if module.kind == "Dense":
                layers.append(self._dense(module))
            elif module.kind == "Normalize":
                layers.append("normalize")
            elif module.kind not in ("Transformer", "Pooling", "Dropout"):
                raise _lacking(f"{MODULES} lists the module {quoted(module.type)}")
        return layers

    def _dense(self, module: _Module) -> Dense:
        config_file, file = module.file("config.json"), module.file("model.safetensors")
        config = self._files.read(config_file, _DenseConfig)
        activation = _ACTIVATIONS.get(config.activation_function.rpartition(".")[2])
        if activation is None or config.use_residual:
            feature = "use_residual" if activation else quoted(config.activation_function)
            raise _lacking(f"{quoted(config_file)} asks for {feature}")
        if file not in self._files:  # pytorch_model.bin is a pickle, and reading one runs code
            raise NoTask(
                f"its Dense module needs {quoted(file)}; save the model again with"
                " sentence-transformers, and upload the folder"
            )
        try:
            tensors = safetensors.numpy.load(self._files.content(file))
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise damaged(file, error) from None
        floats = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        weight, bias = floats.get("linear.weight"), floats.get("linear.bias")
        if (
            weight is None
            or weight.ndim != 2
            or (bias is not None and bias.shape != (len(weight),))
        ):
            raise damaged(file, "it holds no linear layer")
        return Dense(file, weight, bias, activation)


def _lacking(what: str) -> NoTask:
    return NoTask(
        f"{what}, which Fuseline lacks; export the model with its `sentence_embedding` output,"
        " as `optimum-cli export onnx --library-name sentence_transformers` does"
    )
