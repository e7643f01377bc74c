"""Refuses IR versions and opsets that can't run here."""

from collections.abc import Callable

import onnx

from fuseline_planner.contract.errors import ModelError, UnsupportedModel

# Every ONNX Runtime that we support takes these. About newer ones, the installed one is asked.
_SAFE_IR_VERSION = 10
_SAFE_OPSET = 21
_SAFE_ML_OPSET = 3
_ML = "ai.onnx.ml"


def check_versions(proto: onnx.ModelProto) -> None:
    if not proto.opset_import:
        raise ModelError("the model imports no operator set; the file may be cut short")
    imports = [*proto.opset_import, *(i for f in proto.functions for i in f.opset_import)]
    opset = max((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default=0)
    _check("IR version", proto.ir_version, _SAFE_IR_VERSION, lambda n: _loads(n, _SAFE_OPSET))
    _check("opset", opset, _SAFE_OPSET, lambda n: _loads(_SAFE_IR_VERSION, n))
    ml = max((entry.version for entry in imports if entry.domain == _ML), default=0)
    _check(f"{_ML} opset", ml, _SAFE_ML_OPSET, lambda n: _loads(_SAFE_IR_VERSION, _SAFE_OPSET, n))


def _check(what: str, version: int, safe: int, loads: Callable[[int], bool]) -> None:
    if version <= safe or loads(version):
        return
    newest = safe
    while loads(newest + 1):
        newest += 1
    raise UnsupportedModel(
        f"the model has {what} {version}, and the newest that ONNX Runtime takes here is {newest}; "
        f"export it with an older {what}"
    )


def _loads(ir_version: int, opset: int, ml_opset: int = _SAFE_ML_OPSET) -> bool:
    from fuseline_planner.runtime.sessions import loads

    header = f'<ir_version: {_SAFE_IR_VERSION}, opset_import: ["" : {_SAFE_OPSET}]>'
    probe = onnx.parser.parse_model(header + "probe (float x) => (float y) { y = Identity(x) }")
    probe.ir_version, probe.opset_import[0].version = ir_version, opset
    probe.opset_import.add(domain=_ML, version=ml_opset)
    return loads(probe.SerializeToString())
