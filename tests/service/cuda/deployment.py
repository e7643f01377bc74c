"""`fuseline serve --device cuda` on a stand-in card of its own, with ORT's CUDA provider."""

from contextlib import ExitStack

import numpy as np

from benchmarks.conformance.exports import exact_outputs
from fuseline_planner.verification.tolerance import bound, says_nothing
from tests.kernels.cuda.standin.card import Card
from tests.service.harness import expect, running

# An H100 changes its tiles up to 16,384 rows, and verifying there takes the interpreter minutes.
FEW, H100 = 2, 132
RUNS_BEFORE_A_REPLAY = 3  # a shape is noted, then captured, then verified


class Deployment(ExitStack):
    def __init__(self, folder, multiprocessors=FEW):
        super().__init__()
        (folder / "card").mkdir()
        self.card, self._folder = Card(folder / "card"), folder
        self.card.multiprocessors = multiprocessors
        self.bystanders = set()  # processes that `ask` leaves out: an idle worker may use the card
        self.restart()

    def restart(self):
        self.close()
        service = running(self._folder, "--device", "cuda", environment=self.card.environment)
        self.service = self.enter_context(service)

    def remove(self, name):
        expect(self.service.http.delete(f"/models/{name}"), 204)

    def ignore_present_workers(self):
        self.bystanders = {child.pid for child in self.service.children()}

    def ask(self, name, model, feeds, **fields):
        """Sends a request and checks its answer. Returns what it made the card do."""
        self.card.activity()
        response = self.service.infer(name, feeds, **fields)
        activity = self.card.activity(ignoring=self.bystanders)
        self.check(name, model, feeds, response)
        return activity

    def allowed_error(self, name):
        """The tolerance, unless the model's own rounding makes two right runs differ by more."""
        verification = self.service.get(f"/models/{name}/plan")["verification"]
        tolerance, floor = verification["tolerance"], verification["noise_floor"]
        assert not says_nothing(tolerance, floor)
        return bound(tolerance, floor)

    def check(self, name, model, feeds, response):
        """Our kernels gave the answer that `model` gives on the CPU."""
        outputs = expect(response, 200)["outputs"]
        allowed = self.allowed_error(name)
        expected = exact_outputs(model, feeds)
        assert outputs.keys() == expected.keys()
        for output, array in expected.items():
            assert outputs[output]["shape"] == list(array.shape)
            wanted = array.astype(float).ravel()
            error = np.linalg.norm(outputs[output]["data"] - wanted) / np.linalg.norm(wanted)
            assert error <= allowed, (output, error, allowed)
        assert self.service.metric("fuseline_runtime_fallbacks_total", model=name) == 0


def assert_only_inputs_and_outputs_cross(activity, feeds, outputs=1):
    """Inputs may go in one block, each of them aligned."""
    assert not activity.refusals and not activity.on_device
    assert 1 <= len(activity.to_device) <= len(feeds) and 1 <= len(activity.to_host) <= outputs
    padding = sum(copy.size for copy in activity.to_device) - sum(a.nbytes for a in feeds.values())
    assert 0 <= padding <= 256 * len(feeds)
    assert all(copy.pinned for copy in activity.to_device + activity.to_host)
