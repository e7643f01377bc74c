"""Checks where ONNX Runtime has put a model's nodes, before that model runs on a card."""

from collections.abc import Sequence
from pathlib import Path

from fuseline_planner.contract.errors import UnsupportedModel, quoted
from fuseline_planner.decisions.decision import Decisions
from fuseline_planner.runtime.cuda_provider import (
    nodes_on_ort_kernels,
    ort_kernel_problem,
    staged_nodes,
)
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.verification.workbench import Workbench

ELSEWHERE = "serve it with --device cpu or on another card"
_NODES_SHOWN, _FALLBACKS_SHOWN = 5, 2


def open_planned(path: Path, settings: SessionSettings) -> Session:
    """Raises `SessionFailure` if the model does not load, or if a node of ours would be staged."""
    session = Session(path, settings, our_kernels=True)
    if settings.provider == "cuda" and (staged := staged_nodes(session)):
        names = _some([quoted(name) for name in staged])
        raise SessionFailure(f"ONNX Runtime gave our CUDA nodes to the CPU: {names}", "execution")
    return session


def require_runnable(bench: Workbench, decisions: Decisions, path: Path) -> None:
    """On a card without ONNX Runtime's kernels, refuses the model at `path` if it needs one."""
    if not (problem := missing_kernels(bench.settings)):
        return
    try:
        needy = nodes_on_ort_kernels(Session(path, bench.settings, our_kernels=True))
    except SessionFailure:
        return  # verification meets this too, and says what became of it
    if not needy:
        return
    fallbacks = dict.fromkeys(
        f"{part.engine} fell back ({made.fallback.code}): {made.fallback.message}"
        for part, made in decisions.items()
        if made.fallback
    )
    nodes = _some([f"{node.op_type} {quoted(node.name)}" for node in needy])
    causes = "".join(f"; {cause}" for cause in list(fallbacks)[:_FALLBACKS_SHOWN])
    card = bench.policy.backend.name
    raise UnsupportedModel(
        f"the model needs ONNX Runtime's own kernels for {nodes}{causes}. Those kernels do not run"
        f" on this {card} card ({problem}), so {ELSEWHERE}, or install an ONNX Runtime that is"
        f" built for {card}"
    )


def missing_kernels(settings: SessionSettings) -> str | None:
    """Why the card that the settings name runs none of ONNX Runtime's own kernels."""
    return ort_kernel_problem(settings.device) if settings.source_on_cpu else None


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NODES_SHOWN
    return ", ".join(names[:_NODES_SHOWN]) + (f" and {more} more" if more > 0 else "")
