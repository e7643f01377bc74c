import pytest

from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.planner.pipeline.test_on_a_card import AROUND_ATAN, model
from tests.service.harness import running


@pytest.mark.slow
def test_a_card_serves_a_model_with_a_host_node_and_counts_it(tmp_path, card):  # noqa: F811
    with running(tmp_path, "--device", "cuda", environment=card.environment) as service:
        service.serve("angles", model(AROUND_ATAN).SerializeToString())
        assert service.answer("angles", {"x": [list(range(32))]}).shape == (1, 32)
        assert service.get("/models/angles/plan")["placement"]["host_nodes"] == ["angle"]
        assert service.metric("fuseline_plan_host_nodes", model="angles", version="1") == 1
        assert service.metric("fuseline_plan_host_copies", model="angles", version="1") == 2
