"""Export the zoo with both PyTorch exporters, as NAME.dynamo.onnx and NAME.script.onnx.

python zoo/export.py build/zoo                     the published sizes
python zoo/export.py --tiny tests/fixtures vit     a fixture, with random weights
"""

import argparse
import io
from pathlib import Path

import onnx_ir as ir
import torch
from architectures import ARCHITECTURES, Subject
from onnx import load_from_string
from onnx_ir.passes.common import ClearMetadataAndDocStringPass


def with_dynamo(subject: Subject) -> ir.Model:
    program = torch.onnx.export(
        subject.module,
        tuple(example for example, _ in subject.inputs.values()),
        input_names=list(subject.inputs),
        output_names=subject.outputs,
        dynamic_shapes=(tuple(axes for _, axes in subject.inputs.values()),),
        verbose=False,
    )
    assert program is not None
    return program.model


def with_torchscript(subject: Subject) -> ir.Model:
    file = io.BytesIO()
    torch.onnx.export(
        subject.module,
        tuple(example for example, _ in subject.inputs.values()),
        file,
        input_names=list(subject.inputs),
        output_names=subject.outputs,
        dynamic_axes={name: axes for name, (_, axes) in subject.inputs.items()},
        opset_version=14,  # before LayerNormalization and Gelu, so that both come decomposed
        dynamo=False,
    )
    return ir.from_proto(load_from_string(file.getvalue()))


EXPORTERS = {"dynamo": with_dynamo, "script": with_torchscript}
# The loop over experts depends on data, which the dynamo exporter can't trace.
UNEXPORTABLE = {("mixtral_eager", "dynamo")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.backends.mha.set_fastpath_enabled(False)  # its fused operator has no ONNX form
    for name in arguments.names:
        for exporter, export in EXPORTERS.items():
            path = arguments.folder / f"{name}.{exporter}.onnx"
            if path.exists() or (name, exporter) in UNEXPORTABLE:
                continue
            torch.manual_seed(0)
            subject = ARCHITECTURES[name](arguments.tiny)
            subject.module.eval()
            model = export(subject)
            ClearMetadataAndDocStringPass()(model)  # it holds stack traces, with local paths
            ir.save(model, path, external_data=None if arguments.tiny else f"{path.name}.data")
            print(path)


if __name__ == "__main__":
    main()
