import pytest

from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.planner.pipeline.test_on_a_card import AROUND_HARDMAX, model
from tests.service.harness import running


@pytest.mark.slow
def test_a_card_serves_a_model_with_a_host_node_and_counts_it(tmp_path, card):  # noqa: F811
    with running(tmp_path, "--device", "cuda", environment=card.environment) as service:
        service.serve("mixed", model(AROUND_HARDMAX).SerializeToString())
        assert service.answer("mixed", {"x": [list(range(32))]}).shape == (1, 32)
        assert service.get("/models/mixed/plan")["placement"]["host_nodes"] == ["largest"]
        assert service.metric("fuseline_plan_host_nodes", model="mixed", version="1") == 1
        assert service.metric("fuseline_plan_host_copies", model="mixed", version="1") == 2
