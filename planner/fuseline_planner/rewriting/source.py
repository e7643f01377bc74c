"""The source model: the upload, or a repaired copy where ONNX Runtime can't run it correctly."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from fuseline_planner.contract.errors import UnsupportedModel
from fuseline_planner.loading.weights import save_model
from fuseline_planner.rewriting.locales import needing_a_locale, use_c_locale
from fuseline_planner.rewriting.saturation import exact
from fuseline_planner.rewriting.widening import can_widen, widen
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session, SessionSettings

REPAIRED = "source.onnx"  # its name in a built folder


@dataclass(frozen=True)
class Source:
    """It gives the reference for verification, and it serves wherever our kernels don't."""

    path: Path
    model: ir.Model  # as `load_model` leaves it; its int8 operands may be uint8 at the path


def runnable(upload: Source, settings: SessionSettings, folder: Path, *, offline: bool) -> Source:
    """Raises `UnsupportedModel`. A repaired copy is written to `folder`.

    ONNX Runtime checks each node against its schema here, so later stages need not.
    """
    source, on_any_cpu = upload, may_change_host(settings, offline=offline)
    if needing_a_locale(upload.model):
        source = Source(folder / REPAIRED, upload.model.clone())
        use_c_locale(source.model)
    if (repaired := exact(source.model, on_any_cpu=on_any_cpu)) is not upload.model:
        source = Source(folder / REPAIRED, source.model)
        save_model(repaired, source.path)
    failure = _failure(source.path, replace(settings, provider="cpu") if offline else settings)
    if failure and "Could not find an implementation" in str(failure):
        if offline:  # the CPU provider stands in for the device, and lacks some of its operators
            return source
        if can_widen(source.model):  # on a CPU it has next to no operators for bf16
            source = Source(folder / REPAIRED, source.model.clone())
            widen(source.model)
            save_model(exact(source.model, on_any_cpu=on_any_cpu), source.path)
            failure = _failure(source.path, settings)
    if failure:
        where = " on the CPU, which stands in for this card" * settings.source_on_cpu
        raise UnsupportedModel(f"ONNX Runtime can't load the model{where}: {failure}") from failure
    return source


def may_change_host(settings: SessionSettings, *, offline: bool) -> bool:
    """A model that is built for a card is kept for that card, whichever CPU is beside it."""
    return offline or settings.provider == "cuda"


def _failure(path: Path, settings: SessionSettings) -> SessionFailure | None:
    try:
        Session(path, settings.literal())
    except SessionFailure as failure:
        return failure
    return None
