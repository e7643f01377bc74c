"""A model repository on a GPU host, where `instance_group` chooses each model's device."""

import numpy as np
import pytest

from tests.kernels.cuda.standin.card import Card
from tests.planner.building import normal, parse
from tests.service.cuda.deployment import FEW
from tests.service.harness import ended, error_against_source, eventually, expect, running

pytestmark = pytest.mark.slow

TEXT = "(float[n, 32] x) => (float[n, 32] y) { y = LayerNormalization(x, scale) }"
MODEL = parse(TEXT, scale=normal(32)).SerializeToString()


def test_a_model_runs_on_the_kind_of_device_that_its_config_names(tmp_path):
    def configure(kind):
        untuned = 'parameters { key: "tuning" value { string_value: "off" } }'
        (folder / "config.pbtxt").write_text(f"instance_group {{ kind: {kind} }} {untuned}")

    def device_and_use_of_the_card():
        card.activity()
        assert error_against_source(service.answer("m", inputs), MODEL, inputs) < 1e-4
        return service.get("/models/m")["device"], bool(card.activity().to_device)

    folder, inputs = tmp_path / "models/m", {"x": np.float32(normal(2, 32))}
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.onnx").write_bytes(MODEL)
    configure("KIND_CPU")
    (tmp_path / "card").mkdir()
    card = Card(tmp_path / "card")
    card.multiprocessors = FEW
    flags = ("--device", "cuda", "--model-repository", folder.parent)
    with running(tmp_path, *flags, environment=card.environment) as service:
        assert device_and_use_of_the_card() == ("cpu", False)
        (worker,) = service.children()
        configure("KIND_GPU")
        expect(service.http.post("/v2/repository/models/m/load"), 200)
        assert device_and_use_of_the_card() == ("cuda:0", True)
        eventually(lambda: ended(worker))
        assert "instance_group names" not in service.log.read_text()
