"""What happens to a small model on a card: tuning, a neighbour's fault, a full card."""

import pytest

from tests.planner.building import normal
from tests.planner.nets import Net
from tests.service.cuda.deployment import Deployment
from tests.service.harness import ended, refused
from tests.service.served import Served

pytestmark = pytest.mark.slow

FEEDS = {"x": normal(3, 32)}


def block(seed=0):
    net = Net(seed=seed)
    x = net.rms_norm(net.input("x", "n", 32), 32)
    return net.model(net.Relu(net.linear(x, 32, 32))).SerializeToString()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment")) as deployment:
        yield deployment


@pytest.fixture
def service(deployment):
    return deployment.service


def test_the_service_says_that_it_is_on_the_card_and_never_touches_it(deployment, service):
    assert service.metric("fuseline_device_info", requested="cuda", actual="cuda:0") == 1
    assert service.process.pid not in deployment.card.activity().pids


def test_tuning_times_each_partition_and_keeps_our_kernels(deployment, service):
    assert service.serve("tuned", block(), options={})["device"] == "cuda:0"
    partitions = service.get("/models/tuned/plan")["partitions"]
    assert [part["state"] for part in partitions] == ["applied", "applied"]
    assert any(part["timing"] for part in partitions)
    assert deployment.ask("tuned", block(), FEEDS).kernels[-2:] == ["norm", "linear"]


def test_a_sticky_error_in_a_replay_reaches_no_other_model(deployment, service):
    faulty, bystander = Served(service, "faulty", block(3)), Served(service, "bystander", block(4))
    *_, last = (deployment.ask("faulty", block(3), FEEDS) for _ in range(4))
    assert not last.launches
    deployment.card.fault(faulty.worker.pid)
    refused(service.infer("faulty", FEEDS), 503, "worker_lost")
    deployment.ask("faulty", block(3), FEEDS)
    deployment.ask("bystander", block(4), FEEDS)
    assert ended(faulty.worker) and not ended(bystander.worker)


def test_a_full_card_costs_one_request_and_no_worker(deployment, service):
    served, card = Served(service, "squeezed", block(5)), deployment.card
    whole, card.memory = card.memory, 1
    try:
        refused(service.infer("squeezed", {"x": normal(16_000, 32)}), 413, "out_of_memory")
    finally:
        card.memory = whole
    deployment.ask("squeezed", block(5), FEEDS)
    assert served.metric("worker_restarts_total") == 0
