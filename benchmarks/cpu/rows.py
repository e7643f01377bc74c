"""The models and shapes that are raced."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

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
    headline: bool = False  # it counts toward the geometric mean


def _from_hub(_: Path) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def _exported(name: str) -> Callable[[Path], Path]:
    def locate(_: Path) -> Path:
        if not (path := ZOO / f"{name}.dynamo.onnx").exists():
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
MODELS = (
    Model("minilm-hub", _from_hub, SENTENCES, "bert,12,384", headline=True),
    Model("minilm", _exported("minilm"), SENTENCES, "bert,12,384", headline=True),
    Model("smollm2", _exported("smollm"), PROMPTS, "gpt2,9,576", headline=True),
    Model("vit", _exported("vit"), PICTURE, "vit,12,768", headline=True),
    Model("resnet50", _exported("resnet50"), PICTURE),
    Model("mixtral", _exported("mixtral"), ((1, 128),), "gpt2,4,256"),
    Model("preprocessing", written(PREPROCESSING), ((1, 1080, 1920, 3),)),
    Model("nothing-to-fuse", written(NOTHING_TO_FUSE), ((1, 64, 112, 112),)),
)


def feeds_for(path: Path, shape: Shape) -> dict[str, Array]:
    rng, feeds = np.random.default_rng(0), {}
    for port in onnx.load(path, load_external_data=False).graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        filled = {"attention_mask": np.ones(shape), "token_type_ids": np.zeros(shape)}
        random = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 256, shape)
        feeds[port.name] = filled.get(port.name, random).astype(dtype)
    return feeds
