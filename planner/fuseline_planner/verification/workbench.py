"""Where lowered models are tried out: the graph, the device, and the crash journal."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from fuseline_kernels.backend import Candidate
from fuseline_planner.contract.journal import Journal
from fuseline_planner.contract.plan import StockForm
from fuseline_planner.decisions.decision import Decisions, choices
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.independence.packing import Packing
from fuseline_planner.loading.load import load_model
from fuseline_planner.loading.weights import release_pages, save_model
from fuseline_planner.lowering.lower import lower
from fuseline_planner.partition.partitions import Call, Partition
from fuseline_planner.probes.requests import RequestGenerator
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.rewriting.origins import source_of
from fuseline_planner.rewriting.saturation import exact
from fuseline_planner.rewriting.source import may_change_host
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.verification.tolerance import Rounding, rounding


@dataclass(frozen=True)
class Workbench:
    source: Path  # the file itself, so that loading and rewriting are verified too
    graph: SemanticGraph
    sizer: Sizer
    policy: Policy
    settings: SessionSettings
    journal: Journal
    packing: Packing | None = None  # only if padding is skipped
    upload: Path | None = None  # what stock is timed on, if `source` is its float version

    @cached_property
    def values(self) -> dict[str, ir.Value]:
        return ir.convenience.create_value_mapping(self.graph.model.graph)

    @cached_property
    def rounding(self) -> Rounding:
        nodes = self.graph.model.graph.all_nodes()
        return rounding(self.graph, nodes, self.policy.backend, self.policy.options.precision)

    @property
    def tolerance(self) -> float:
        return self.policy.options.tolerance or self.rounding.tolerance

    @cached_property
    def stock_form(self) -> StockForm:
        upload = source_of(self.graph.model)
        return "uploaded" if self._exact(upload) is upload else "exact"

    @property
    def at_int8(self) -> bool:
        return self.policy.options.precision == "int8"

    def generator(self, model: Session) -> RequestGenerator:
        return RequestGenerator(self.graph, self.sizer, model, is_lifelike=self.at_int8)

    def lower(self, chosen: Mapping[Call, Candidate], only: Partition | None = None) -> ir.Model:
        policy = self.policy
        return lower(self.graph, policy.backend, chosen, only, self.packing, policy.conversions)

    def write(self, decisions: Decisions, path: Path) -> None:
        """Writes the planned model, or the source model itself if no kernel is applied."""
        chosen = choices(decisions)
        if chosen or self.packing:
            self._save(self.lower(chosen), path)
        else:
            self._save(self.source_model(), path)

    def source_model(self) -> ir.Model:
        return load_model(self.source) if self.upload else source_of(self.graph.model)

    def open(self, model: ir.Model, settings: SessionSettings) -> Session:
        with tempfile.TemporaryDirectory(prefix="fuseline-") as folder:
            path = Path(folder, "model.onnx")
            self._save(model, path)
            return Session(path, settings, our_kernels=True)

    def _save(self, model: ir.Model, path: Path) -> None:
        save_model(self._exact(model), path)
        release_pages(self.graph.model)

    def _exact(self, model: ir.Model) -> ir.Model:
        offline = self.policy.backend.mode == "offline"
        return exact(model, on_any_cpu=may_change_host(self.settings, offline=offline))
