"""Quantise the files of publish.py with ONNX Runtime's tools, at their defaults, as NAME.FORM.onnx.

python zoo/quantise.py build/zoo                         the published sizes
python zoo/quantise.py tests/fixtures/published minilm   fixtures

| form | made by |
|---|---|
| int8 | `quantize_dynamic`, on the optimum export |
| O2_int8 | the same, on the O2 export |
| static | `quantize_static`, around each MatMul |
| q4 | `MatMulNBitsQuantizer`, in blocks of 32 |
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


class RandomTexts(CalibrationDataReader):  # type: ignore[misc]
    """Token ids to calibrate an encoder on. They set its scales, which don't bear on its speed."""

    def __init__(self, source: Path) -> None:
        graph, rng = onnx.load(source).graph, np.random.default_rng(0)
        vocabulary = next(t.dims[0] for t in graph.initializer if "word_embeddings" in t.name)
        self._texts = (
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            for ids in rng.integers(0, vocabulary, (8, 2, 64))
        )

    def get_next(self) -> dict[str, Any] | None:
        return next(self._texts, None)


def dynamic(source: Path, path: Path) -> None:
    # ONNX can't infer the types behind ONNX Runtime's fused operators.
    quantize_dynamic(source, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def static(source: Path, path: Path) -> None:
    quantize_static(source, path, RandomTexts(source), op_types_to_quantize=["MatMul"])


def by_block(source: Path, path: Path) -> None:
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


# Each with the form of publish.py that it starts from.
FORMS: dict[str, tuple[str, Callable[[Path, Path], None]]] = {
    "int8": ("optimum", dynamic),
    "O2_int8": ("O2", dynamic),
    "static": ("optimum", static),
    "q4": ("optimum", by_block),
}
WANTED = {"minilm": tuple(FORMS), "e5": ("int8",), "bert": ("int8",), "smollm": ("int8",)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(WANTED))
    arguments = parser.parse_args()
    for name in arguments.names:
        for form in WANTED[name]:
            start, quantise = FORMS[form]
            if not (path := arguments.folder / f"{name}.{form}.onnx").exists():
                quantise(arguments.folder / f"{name}.{start}.onnx", path)
                print(path)


if __name__ == "__main__":
    main()
