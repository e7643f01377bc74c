"""`fuseline serve --device cuda` on a stand-in card of its own, with ORT's CUDA provider."""

from contextlib import ExitStack

import numpy as np

from fuseline_planner.runtime.sessions import Session, SessionSettings
from tests.kernels.cuda.standin.card import Card
from tests.service.harness import expect, running

# An H100 changes its tiles up to 16,384 rows, and verifying there takes the interpreter minutes.
FEW, H100 = 2, 132


class Deployment(ExitStack):
    def __init__(self, folder, multiprocessors=FEW):
        super().__init__()
        (folder / "card").mkdir()
        self.card, self._folder = Card(folder / "card"), folder
        self.card.multiprocessors = multiprocessors
        self.restart()

    def restart(self):
        self.close()
        service = running(self._folder, "--device", "cuda", environment=self.card.environment)
        self.service = self.enter_context(service)

    def ask(self, name, model, feeds, **fields):
        """Sends a request and checks its answer. Returns what it made the card do."""
        self.card.activity()
        response = self.service.infer(name, feeds, **fields)
        activity = self.card.activity()
        self.check(name, model, feeds, response)
        return activity

    def check(self, name, model, feeds, response):
        """Our kernels gave the answer that `model` gives on the CPU."""
        outputs = expect(response, 200)["outputs"]
        tolerance = self.service.get(f"/models/{name}/plan")["verification"]["tolerance"]
        expected = Session(model, SessionSettings(threads=1).literal()).run(feeds)
        assert outputs.keys() == expected.keys()
        for output, array in expected.items():
            assert outputs[output]["shape"] == list(array.shape)
            wanted = array.astype(float).ravel()
            error = np.linalg.norm(outputs[output]["data"] - wanted) / np.linalg.norm(wanted)
            assert error <= tolerance, output
        assert self.service.metric("fuseline_runtime_fallbacks_total", model=name) == 0
