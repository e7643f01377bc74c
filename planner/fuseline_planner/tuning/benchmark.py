"""A planned model beside stock ONNX Runtime, on a user's shapes: first answers, then times."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np

from fuseline_kernels.backend import Backend
from fuseline_planner.bounds.explain import explain_sizes
from fuseline_planner.bounds.find import find_bounds
from fuseline_planner.contract.comparison import BenchmarkCase, CaseTiming, Comparison, SideTiming
from fuseline_planner.contract.errors import InvalidInput, InvalidSample
from fuseline_planner.contract.journal import Journal
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from fuseline_planner.loading.ports import signature_of
from fuseline_planner.probes.lifelike import lifelike
from fuseline_planner.probes.model_inputs import Sample, model_inputs, shapes_of, typed_sample
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.rewriting.source import REPAIRED, Source, runnable
from fuseline_planner.runtime.card_session import open_as_served
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.padding import zeroed
from fuseline_planner.runtime.sessions import Feeds, Session, SessionSettings
from fuseline_planner.text.tasks import text_model
from fuseline_planner.tuning.model import Served, open_stock, small_and_large, time_pair
from fuseline_planner.tuning.scales import LARGE
from fuseline_planner.tuning.timing import PairedTimes, Times
from fuseline_planner.verification.compare import UNRELATED
from fuseline_planner.verification.judgement import judge_again
from fuseline_planner.verification.reference import Reference, take_reference
from fuseline_planner.verification.session_settings import settings_for
from fuseline_planner.verification.workbench import Workbench

GivenShapes = Mapping[str, Sequence[int]]

_TIMING_SECONDS = 5.0
_RUNS = 24  # that a slow model gets time for: fewer rounds could not tell a lead from luck
_MAX_ELEMENTS = 1 << 31
_NO_STOCK = "nothing was timed, because stock ONNX Runtime can't run the model on this card"
_ANSWERS: dict[str, Literal["agree", "unsure"]] = {"agrees": "agree", "unsure": "unsure"}


def _workbench(
    source: Source, backend: Backend, options: Options, settings: SessionSettings
) -> Workbench:
    graph = capture(source.model)
    sizer = Sizer(graph)
    policy = Policy(backend, options, sizer.assign(LARGE[backend.kind]))
    return Workbench(source.path, graph, sizer, policy, settings, Journal(None))


class Benchmark:
    """Raises a `ClientError` that names what is wrong with the model or with a case."""

    def __init__(
        self,
        model: Path,
        backend: Backend,
        options: Options,
        threads: int,
        files: Mapping[str, Path] | None = None,
    ) -> None:
        options.check_target(backend.kind)
        upload = Source(model, load_model(model))
        self._ports = signature_of(upload.model).input_named
        settings = settings_for(backend, options, threads)
        folder = Path(tempfile.mkdtemp(prefix="fuseline-"))  # for a repaired copy of the upload
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        pooled = text_model(upload, files or {}, options, folder).source
        source = runnable(pooled, settings, folder, offline=False)
        self._bench = _workbench(source, backend, options, settings)

    def prepare(self, shapes: Sequence[GivenShapes], samples: Sequence[Sample]) -> list[Reference]:
        """The right answer to each case. With none given, they are the two that tuning uses."""
        bench = self._bench
        cases: list[Feeds] = [*map(self._made_up, shapes)]
        cases += [typed_sample(bench.graph.model, one, n) for n, one in enumerate(samples, 1)]
        cases = cases or small_and_large(bench)
        if not cases:
            raise InvalidInput("the model failed on every generated input; give shapes or a sample")
        return [self._reference(feeds) for feeds in cases]

    def run(
        self, references: Sequence[Reference], plan: Plan, path: Path, say: Callable[[str], None]
    ) -> Comparison:
        """`path` is the model that `plan` describes."""
        stock_form = self._bench.stock_form
        if (as_built := self._as_built(plan, path.parent)) is not self._bench:
            self._bench = as_built
            references = [self._reference(one.requests[0].feeds) for one in references]
        bench, cases = self._bench, []
        threads, tolerance = bench.settings.threads, plan.verification.tolerance
        settings = replace(bench.settings, **plan.runtime.model_dump())
        try:
            planned = Session(path, settings, our_kernels=True)
            rivals: tuple[Served, Served] | None = None
            if settings.provider == "cpu":
                rivals = planned, open_stock(bench)
            elif not settings.source_on_cpu:
                rivals = open_as_served(path, settings, our_kernels=True), open_stock(bench)
            for number, reference in enumerate(references, 1):
                say(f"comparing case {number} of {len(references)}")
                cases.append(self._case(planned, rivals, reference, plan))
        except SessionFailure as failure:
            raise InvalidInput(
                "the planned model and stock ONNX Runtime can't be compared on these inputs:"
                f" {failure}"
            ) from failure
        return Comparison(
            target=plan.target,
            hardware=bench.policy.backend.hardware,
            threads=threads,
            tolerance=tolerance,
            counts=plan.counts,
            cases=tuple(cases),
            stock_form=stock_form,
        )

    def _as_built(self, plan: Plan, folder: Path) -> Workbench:
        """With the build's own right answers, where those are not the ones that `prepare` took."""
        bench, policy = self._bench, self._bench.policy
        if plan.runtime.source_on_cpu and not bench.settings.source_on_cpu:
            bench = replace(bench, settings=replace(bench.settings, source_on_cpu=True))
        if bench.at_int8 and (path := folder / REPAIRED).exists():  # with no rounded activations
            source = Source(path, load_model(path))
            unrounded = _workbench(source, policy.backend, policy.options, bench.settings)
            bench = replace(unrounded, upload=bench.upload or bench.source)
        return bench

    def _case(
        self,
        planned: Session,
        rivals: tuple[Served, Served] | None,
        reference: Reference,
        plan: Plan,
    ) -> BenchmarkCase:
        request, timing, stock_error = reference.requests[0], None, None
        reference = reference.under(plan.padding)
        judgement = judge_again(self._bench, planned, reference, plan.verification)
        # At int8 an error is the price of the speed, and a client needs both to choose.
        if rivals and (judgement.verdict in _ANSWERS or self._bench.at_int8):
            stock = zeroed(rivals[1].run(request.feeds), request.feeds, plan.padding)
            errors = reference.errors(stock, reference.requests[0])
            stock_error = min(max(errors.values(), default=0), UNRELATED)
            seconds = max(_TIMING_SECONDS, _RUNS * request.seconds)
            timing = case_timing(time_pair(*rivals, request.feeds, seconds))
        return BenchmarkCase(
            shapes=shapes_of(request.feeds),
            answers=_ANSWERS.get(judgement.verdict, "differ"),
            relative_error=judgement.error,
            note=judgement.reason or (None if rivals else _NO_STOCK),
            timing=timing,
            stock_error=stock_error,
        )

    def _made_up(self, shapes: GivenShapes) -> Feeds:
        """Inputs that `shapes` leaves out follow the axes that they share with the others."""
        for name, shape in shapes.items():
            self._check_shape(name, shape)
        graph, sizes = self._bench.graph, self._bench.sizer.read(shapes)
        if (feeds := model_inputs(graph, sizes, np.random.default_rng(0), shapes)) is None:
            raise InvalidInput(
                "these shapes do not determine every input's shape; give more shapes, or a sample"
            )
        return lifelike(feeds) if self._bench.at_int8 else feeds

    def _check_shape(self, name: str, shape: Sequence[int]) -> None:
        if name not in self._ports:
            raise InvalidInput(
                f"there is no input '{name}'; the model has {', '.join(self._ports)}"
            )
        if not (port := self._ports[name]).takes(shape):
            declared = ", ".join(map(str, port.shape or ()))
            raise InvalidInput(f"'{name}' has the shape [{declared}], not {list(shape)}")
        if math.prod(shape) > _MAX_ELEMENTS:
            raise InvalidInput(f"'{name}' is too large at {list(shape)}; give a smaller shape")

    def _reference(self, feeds: Feeds) -> Reference:
        shapes = shapes_of(feeds)
        listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        fault = explain_sizes(find_bounds(self._bench.graph), shapes)
        try:
            reference = take_reference(self._bench, [feeds])
        except InvalidSample as refusal:
            causes = "; ".join(filter(None, [fault, str(refusal.__cause__)]))
            raise InvalidInput(f"the model can't run {listed}: {causes}") from refusal
        if not self._bench.sizer.admits(shapes):
            raise InvalidInput(
                f"the shapes {listed} break what a plan assumes{f' ({fault})' if fault else ''};"
                " the source model would serve them, so there is nothing to compare"
            )
        return reference


def case_timing(times: PairedTimes) -> CaseTiming:
    def side(own: Times) -> SideTiming:
        middle = round(median(own.rounds) * 1e3, 4)
        return SideTiming(best_ms=own.milliseconds, median_ms=middle, noise=round(own.noise, 4))

    verdict = times.verdict
    return CaseTiming(
        stock=side(times.stock),
        planned=side(times.planned),
        rounds=len(times.stock.rounds),
        speedup=round(times.stock.best / times.planned.best, 3),
        verdict="unclear" if verdict == "same" else verdict,
    )
