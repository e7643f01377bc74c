"""A lookup on a card gives zeros for an index out of range, so the worker must refuse it first."""

import numpy as np
import pytest

from tests.planner.building import normal, parse
from tests.service.cuda.deployment import Deployment
from tests.service.harness import refused
from tests.service.served import Served

pytestmark = pytest.mark.slow

TEXT = """(int64[n] ids) => (float[n, 32] y) {
    rows = Gather(table, ids)
    y = LayerNormalization(rows, scale)
}"""
MODEL = parse(TEXT, table=normal(10, 32), scale=normal(32)).SerializeToString()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment")) as deployment:
        deployment.served = Served(deployment.service, "lookup", MODEL)
        yield deployment


def ids(count, last=-10):
    return {"ids": np.array([*range(count - 1), last])}


@pytest.mark.parametrize("count", [4, 5], ids=["as it is", "padded"])
def test_an_index_past_the_table_reaches_neither_a_plain_run_nor_a_replay(deployment, count):
    deployment.card.activity()
    for _ in range(4):
        for wrong in (10, -11):
            response = deployment.service.infer("lookup", ids(count, wrong))
            refused(response, 400, "invalid_input", f"holds {wrong} at [{count - 1}]", "10 rows")
        assert deployment.card.activity().kernels == []
        done = deployment.ask("lookup", MODEL, ids(count))
    assert (len(done.graphs), done.launches) == (1, [])


def test_in_a_batch_only_the_request_at_fault_is_refused(deployment):
    served = deployment.served
    with served.busy(ids(1)) as pool:
        first, wrong, last = served.queue(pool, ids(2), ids(2, 10), ids(3))
    refused(wrong.result(), 400, "invalid_input", "holds 10 at [1]")
    deployment.check("lookup", MODEL, ids(2), first.result())
    deployment.check("lookup", MODEL, ids(3), last.result())


@pytest.mark.parametrize(
    ("op_type", "axes", "shape"), [("Gather", "k", (1,)), ("GatherElements", "k, 32", (1, 32))]
)
def test_a_table_that_comes_with_the_request_is_checked_too(deployment, op_type, axes, shape):
    text = f"(float[n, 32] x, int64[{axes}] i) => (float[k, 32] y) {{ y = {op_type}(x, i) }}"
    model, name = parse(text).SerializeToString(), op_type.lower()
    deployment.service.serve(name, model)
    deployment.ask(name, model, {"x": normal(8, 32), "i": np.full(shape, 7)})
    response = deployment.service.infer(name, {"x": normal(7, 32), "i": np.full(shape, 7)})
    refused(response, 400, "invalid_input", "'i' holds 7", "7 rows")
