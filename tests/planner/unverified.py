"""Recognises and lowers a model with no verification, so that a matcher has to be right alone."""

import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from fuseline_kernels import operator, targets
from fuseline_kernels.extents import evaluate
from fuseline_kernels.support import SupportError
from fuseline_planner.contract.options import Options
from fuseline_planner.independence.analysis import analyse
from fuseline_planner.loading.load import load_model
from fuseline_planner.loading.weights import save_model
from fuseline_planner.lowering.lower import lower
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.runtime.padding import zeroed
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.verification.session_settings import settings_for

TOLERANCE = 1e-5  # relative L2: a tenth of the contract's, as for one partition
SIZES = {"batch": 2, "seq": 11, "past": 5, "total": 16, "height": 21, "width": 34}


class Unverified:
    def __init__(self, model, like=None, target="cpu", **options):
        """With `like`, another plan's source gives the expected results."""
        backend, options = targets.select(target), Options(**options)
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        self.path = model if isinstance(model, Path) else folder / "source.onnx"
        if model is not self.path:
            onnx.save(model, self.path)
        self.graph, found = recognise(load_model(self.path), backend.kind)
        assert not self.graph.defects
        self.independence = analyse(self.graph, found, options)
        self.partitions = (self.independence.packing or found).partitions
        self.near_misses = found.near_misses
        choices = {}
        self.applied = []
        for part in self.partitions:
            if part.calls and backend.kind not in part.inherited_on:
                with suppress(SupportError):
                    offers = (backend.candidates(c.problem, options.precision) for c in part.calls)
                    choices |= {c: each[0] for c, each in zip(part.calls, [*offers], strict=True)}
                    self.applied.append(part)
        backend.prepare((call.problem, candidate) for call, candidate in choices.items())
        self.lowered = lower(self.graph, backend, choices, packing=self.independence.packing)
        save_model(self.lowered, folder / "lowered.onnx")
        alone = SessionSettings(threads=1)
        self.source = like.source if like else Session(self.path, alone.literal())
        settings = settings_for(backend, options, 1) if target == "cuda" else alone.literal()
        self.planned = Session(folder / "lowered.onnx", settings, our_kernels=True)

    @property
    def engines(self):
        """How many partitions of each engine are applied."""
        return dict(Counter(part.engine for part in self.applied))

    @property
    def left(self):
        """The operators that ORT still runs."""
        return {node.op_type for node in self.lowered.graph if node.domain != operator.DOMAIN}

    def only(self, engine):
        (found,) = (part for part in self.partitions if part.engine == engine)
        return found

    def problem(self, engine):
        return self.only(engine).calls[-1].problem

    def misses(self, engine):
        return " ".join(miss.message for miss in self.near_misses if miss.engine == engine)

    def feeds(self, **sizes):
        """Masks have left padding in one row and right padding in another."""
        sizes = dict.fromkeys(self.graph.symbols, 7) | SIZES | sizes
        rng, feeds = np.random.default_rng(1), {}
        for value in self.graph.model.graph.inputs:
            tensor = self.graph.tensor(value)
            shape = [evaluate(extent, sizes) for extent in tensor.shape]
            if "mask" in value.name and tensor.dtype.kind != "f" and len(shape) > 1:
                array = np.ones(shape)
                array[:1, ..., :3] = array[1:, ..., -2:] = 0
            elif tensor.dtype.kind in "iu":
                array = rng.integers(0, 256 if tensor.dtype == np.uint8 else 60, shape)
            else:
                array = rng.normal(size=shape) if tensor.dtype != bool else rng.random(shape) < 0.7
            feeds[value.name] = np.asarray(array, tensor.dtype)
        return feeds

    def agrees(self, feeds=None, tolerance=TOLERANCE, **sizes):
        feeds = self.feeds(**sizes) | (feeds or {})
        expected, actual = self.source.run(feeds), self.planned.run(feeds)
        expected = zeroed(expected, feeds, self.independence.padding)
        assert list(actual) == list(expected)
        for name, wanted in expected.items():
            got = actual[name]
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
            got, wanted = got.astype(float), wanted.astype(float)
            finite = np.isfinite(wanted)
            np.testing.assert_array_equal(got[~finite], wanted[~finite], name)
            error = np.linalg.norm(got[finite] - wanted[finite])
            assert error <= tolerance * np.linalg.norm(wanted[finite]), name
        return self


def checked(net, *outputs, **sizes):
    """The net's plan, once it has given the source's results."""
    return Unverified(net.model(*outputs)).agrees(**sizes)
