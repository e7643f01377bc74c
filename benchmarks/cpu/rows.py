"""The models and shapes that are raced."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from fuseline_kernels.tensors import Array

ZOO = Path("build/zoo")
Shape = tuple[int, ...]

PREPROCESSING = """
<ir_version: 9, opset_import: ["" : 18]>
preprocessing (uint8[batch, height, width, 3] image) => (float[batch, 3, 224, 224] out)
<int64[3] rgb = {2, 1, 0}, int64[2] size = {224, 224}, float top = {255},
 float[3, 1, 1] mean = {0.485, 0.456, 0.406}, float[3, 1, 1] deviation = {0.229, 0.224, 0.225}> {
    planar = Transpose<perm = [0, 3, 1, 2]>(image)
    swapped = Gather<axis = 1>(planar, rgb)
    real = Cast<to = 1>(swapped)
    small = Resize<mode = "linear", axes = [2, 3]>(real, , , size)
    unit = Div(small, top)
    centred = Sub(unit, mean)
    out = Div(centred, deviation)
}"""
NOTHING_TO_FUSE = """
<ir_version: 9, opset_import: ["" : 18]>
pooling (float[batch, 64, 112, 112] x) => (float[batch, 64, 56, 56] out) {
    smooth = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)
    small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(smooth)
    out = Softmax(small)
}"""


@dataclass(frozen=True)
class Model:
    name: str
    locate: Callable[[Path], Path]  # given a scratch folder
    shapes: tuple[Shape, ...]  # of its first input; the others follow
    family: str | None = None  # for ORT's transformer optimizer: "its name for it,heads,width"
    # Who made the file. Those that have a maker count toward the geometric mean.
    maker: Literal["public tools", "our exports", "quantisers"] | None = None
    tolerance: float = 1e-4  # between the contenders' answers


def _from_hub(file: str) -> Callable[[Path], Path]:
    return lambda _: Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


def exported(name: str, form: str = "dynamo") -> Callable[[Path], Path]:
    return _in_zoo(f"{name}.{form}.onnx")


def _in_zoo(file: str) -> Callable[[Path], Path]:
    def locate(_: Path) -> Path:
        if not (path := ZOO / file).exists():
            raise SystemExit(f"{path} is missing; `make zoo` exports it")
        return path

    return locate


def written(text: str) -> Callable[[Path], Path]:
    def locate(scratch: Path) -> Path:
        onnx.save(onnx.parser.parse_model(text), scratch / "written.onnx")
        return scratch / "written.onnx"

    return locate


SENTENCES = ((1, 16), (1, 128), (8, 128), (1, 512))
PROMPTS = ((1, 16), (1, 128), (1, 1024))
PICTURE = ((1, 3, 224, 224),)
PASSAGES = ((1, 128), (8, 128))
MINILM, SMOLLM = "bert,12,384", "gpt2,9,576"
MODELS = (
    Model("minilm-optimum", exported("minilm", "optimum"), PASSAGES, MINILM, "public tools"),
    Model("minilm-O2", exported("minilm", "O2"), PASSAGES, None, "public tools"),
    Model("minilm-fp16", exported("minilm", "fp16"), PASSAGES, MINILM, "public tools", 1e-2),
    Model("smollm2-optimum", exported("smollm", "optimum"), PASSAGES, SMOLLM, "public tools"),
    Model("whisper-merged", exported("whisper_decoder", "optimum"), PASSAGES, None, "public tools"),
    Model("minilm-hub", _from_hub("model.onnx"), SENTENCES, MINILM, "public tools"),
    Model("minilm", exported("minilm"), SENTENCES, MINILM, "our exports"),
    Model("smollm2", exported("smollm"), PROMPTS, SMOLLM, "our exports"),
    Model("vit", exported("vit"), PICTURE, "vit,12,768", "our exports"),
    Model("resnet50", exported("resnet50"), PICTURE),
    Model("mixtral", exported("mixtral"), ((1, 128),), "gpt2,4,256"),
    Model("preprocessing", written(PREPROCESSING), ((1, 1080, 1920, 3),)),
    Model("nothing-to-fuse", written(NOTHING_TO_FUSE), ((1, 64, 112, 112),)),
)
# Rounding to integers amplifies the last bit: two right runs of such a file differ by about 0.07.
ROUNDED = 0.3
QUANTISED = tuple(
    Model(name, locate, shapes, None, "quantisers", tolerance)
    for name, locate, shapes, tolerance in (
        ("minilm-int8", exported("minilm", "int8"), PASSAGES, ROUNDED),
        ("minilm-O2-int8", exported("minilm", "O2_int8"), PASSAGES, ROUNDED),
        ("minilm-static", exported("minilm", "static"), PASSAGES, ROUNDED),
        ("minilm-q4", exported("minilm", "q4"), PASSAGES, 1e-4),
        ("minilm-hub-int8", _from_hub("model_quantized.onnx"), PASSAGES, ROUNDED),
        ("smollm2-genai", _in_zoo("smollm.genai/model.onnx"), ((1, 1), (1, 128)), ROUNDED),
    )
)


def feeds_for(path: Path, shape: Shape) -> dict[str, Array]:
    """The first step of a decoder: its cache is empty, and it attends to 30 s of speech."""
    rng, feeds = np.random.default_rng(0), {}
    ports = onnx.load(path, load_external_data=False).graph.input
    axes = dict(zip((d.dim_param for d in ports[0].type.tensor_type.shape.dim), shape, strict=True))
    axes |= {"past_sequence_length": 0, "past_decoder_sequence_length": 0}
    axes |= {"encoder_sequence_length": 1500, "kv_cache_dim": 64}
    for port in ports:
        tensor = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        own = [d.dim_value or axes.get(d.dim_param, shape[-1]) for d in tensor.shape.dim]
        filled = {
            "attention_mask": np.ones(own),
            "token_type_ids": np.zeros(own),
            "position_ids": np.arange(own[-1]) + np.zeros(own),
            "use_cache_branch": np.zeros(own),
        }
        random = rng.normal(size=own) if dtype.kind == "f" else rng.integers(0, 256, own)
        feeds[port.name] = filled.get(port.name, random).astype(dtype)
    return feeds
