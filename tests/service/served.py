"""A model with one worker, which a test can pause so that requests meet in a batch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from tests.service.harness import UNTUNED, eventually, expect, paused


class Served:
    def __init__(self, service, name, model, **options):
        self.service, self.name, self.model = service, name, model
        others = service.children()
        service.serve(name, model, options={**UNTUNED, **options})
        (self.worker,) = service.children() - others
        batching = service.get(f"/models/{name}/plan")["batching"]
        assert batching["enabled"], batching["reason"]

    def metric(self, name):
        return self.service.metric(f"fuseline_{name}", model=self.name)

    def runs(self):
        """Their number, and their rows."""
        return np.array([self.metric("batch_rows_count"), self.metric("batch_rows_sum")])

    def set(self, **settings):
        return expect(self.service.http.patch(f"/models/{self.name}", json=settings), 200)

    def waiting(self, count):
        eventually(lambda: self.metric("queue_depth") == count)

    @contextmanager
    def busy(self, inputs):
        """The worker is held on one request, and a second waits; both are `inputs`."""
        with ThreadPoolExecutor(12) as pool, paused(self.worker):
            for _ in range(2):
                pool.submit(self.service.infer, self.name, inputs)
            self.waiting(1)
            yield pool

    def queue(self, pool, *requests):
        """Send (inputs, fields) or inputs to a busy worker, in this order."""
        sent, before = [], self.metric("queue_depth")
        for request in requests:
            inputs, fields = request if isinstance(request, tuple) else (request, {})
            sent.append(pool.submit(self.service.infer, self.name, inputs, **fields))
            self.waiting(before + len(sent))
        return sent
