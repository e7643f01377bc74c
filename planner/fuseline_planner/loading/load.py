"""From an uploaded file to a checked model in normal form."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from fuseline_planner.contract.errors import ModelError, ModelTooLarge, quoted
from fuseline_planner.contract.limits import UNLIMITED, Limits
from fuseline_planner.loading.data_files import check_data_files
from fuseline_planner.loading.formats import other_format
from fuseline_planner.loading.functions import functions_of
from fuseline_planner.loading.normalise import normalise
from fuseline_planner.loading.operators import check_operators
from fuseline_planner.loading.ports import CONTAINERS, detach_map_types
from fuseline_planner.loading.size import check_size
from fuseline_planner.loading.sparse import densify
from fuseline_planner.loading.text import check_text
from fuseline_planner.loading.versions import check_versions
from fuseline_planner.loading.weights import map_weights, save_model

_SPILL_BYTES = 128 << 20
# What onnx and onnx-ir raise at a file that breaks the format's rules.
_MALFORMED = (
    ir.serde.SerdeError,
    ir.passes.PassError,
    ir.passes.InvariantError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def load_model(path: Path | str, limits: Limits = UNLIMITED) -> ir.Model:
    """Raises a `ModelError` that names the cause. External weights are memory-mapped."""
    proto, folder = _parse(Path(path)), Path(path).parent
    functions = functions_of(proto)
    check_size(proto, functions, limits)
    check_text(proto)
    check_operators(proto, functions)
    check_versions(proto)
    data_files = check_data_files(proto, folder)
    try:
        densify(proto, folder)
        del proto.graph.value_info[:]
        containers = detach_map_types(proto.graph)
        model = ir.serde.deserialize_model(proto)
        model.meta[CONTAINERS] = containers
        map_weights(model, folder, data_files)
        normalise(model)
    except _MALFORMED as error:
        raise ModelError(f"the model is malformed: {_root_cause(error)}") from error
    return model


def spilled(model: ir.Model, path: Path, scratch: Path) -> ir.Model:
    """The model with its weights mapped from `scratch`, if its own file holds many of them."""
    if path.stat().st_size < _SPILL_BYTES:
        return model
    save_model(model, scratch / "source.onnx")
    mapped = load_model(scratch / "source.onnx")
    mapped.meta[CONTAINERS] = model.meta[CONTAINERS]
    return mapped


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if found := other_format(path):
            raise ModelError(f"the file is not an ONNX model but {found[0]}; {found[1]}")
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise ModelError(
                "the file is not an ONNX model, which is never over 2 GiB; a larger model keeps"
                " its weights in data files, which go beside the .onnx file"
            )
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"can't read the model {quoted(path.name)}: {error.strerror}") from error
    if not content:
        raise ModelError("the model file is empty; check the export or download that made it")
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelTooLarge(
                "the model's nesting is deeper than Protocol Buffers can read; flatten it"
            ) from error
        raise ModelError(
            "the file is not an ONNX model, or it is cut short or damaged; compare its size with"
            " the original's, and with curl send it by -F or --data-binary, not -d"
        ) from error
    if proto.ir_version <= 0 or not proto.HasField("graph"):
        raise ModelError("the file is not an ONNX model: it holds no graph")
    if not proto.graph.output:
        raise ModelError("the model has no outputs")
    return proto


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0][:300]
