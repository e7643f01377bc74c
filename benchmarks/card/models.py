"""The whole models that are checked and timed, and their right answers."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.card import onnx_layers
from benchmarks.card.machine import Machine
from benchmarks.card.networks import NETWORKS, Network
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session, SessionSettings
from fuseline_planner.verification.compare import output_errors


@dataclass(frozen=True)
class Model:
    """A network in one type. Whatever runs it in fp32 uses TF32."""

    name: str
    kind: str

    def __str__(self) -> str:
        return f"{self.name}/{self.kind}"

    @property
    def dtype(self) -> type:
        return {"fp16": np.float16, "fp32": np.float32}[self.kind]

    def network(self, machine: Machine) -> Network:
        return NETWORKS[self.name] if machine.from_gpu else NETWORKS[self.name].tiny()

    def save(self, machine: Machine, folder: Path) -> Path:
        return onnx_layers.save(self.network(machine), self.dtype, folder / "source.onnx")

    def requests(self, machine: Machine, seed: int = 0) -> Iterator[tuple[int, Feeds]]:
        """For each batch size."""
        network = self.network(machine)
        return ((batch, network.inputs(batch, self.dtype, seed)) for batch in network.batches)


# The most telling first.
MODELS = (
    Model("minilm", "fp16"),
    Model("bert", "fp16"),
    Model("smollm2", "fp16"),
    Model("minilm", "fp32"),
    Model("vit", "fp16"),
    Model("resnet50", "fp16"),
)


class Oracle:
    """The same network in fp32, on ORT's CPU provider."""

    def __init__(self, model: Model, machine: Machine, folder: Path) -> None:
        path = onnx_layers.save(model.network(machine), np.float32, folder / "oracle.onnx")
        settings = SessionSettings(threads=len(os.sched_getaffinity(0)))
        self._session = Session(path, settings.literal())

    def error(self, feeds: Feeds, actual: Outputs) -> float:
        """Of the first row and the last. Rows are independent, and a CPU is slow on all of them."""
        ends = {name: array[[0, -1]] for name, array in feeds.items()}
        wide = {n: a.astype(np.float32) if a.dtype.kind == "f" else a for n, a in ends.items()}
        return distance({name: a[[0, -1]] for name, a in actual.items()}, self._session.run(wide))


def distance(actual: Outputs, expected: Outputs) -> float:
    actual, expected = (
        {name: array.astype(np.float32) for name, array in outputs.items()}
        for outputs in (actual, expected)
    )
    return max(output_errors(actual, expected).values())


def require_within(error: float, tolerance: float, what: str) -> float:
    assert error <= tolerance, f"{what} is off by {error:.1e}, and {tolerance:.1e} is allowed"
    return error
