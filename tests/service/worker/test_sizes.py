"""A size that a model can't take, as a client of the real service sees it."""

import numpy as np

from tests.planner.bounds.test_explain import unet
from tests.planner.nets import Net
from tests.service.harness import UNTUNED, expect, refused


def test_a_size_that_a_unet_cannot_take_is_explained_in_the_inputs_terms(service):
    net = Net()
    features = unet(net, net.input("image", "batch", 1, "height", "width"), 5, "floor")
    model = net.model(net.Tanh(net.Sigmoid(features) * features + 1.0))
    service.serve("unet", model.SerializeToString(), options=UNTUNED)
    assert service.get("/models/unet/plan")["counts"]["applied"]

    def infer(height, width):
        return service.infer("unet", {"image": np.ones((1, 1, height, width)).tolist()})

    expect(infer(32, 64), 200)
    answer = infer(50, 64)
    said = "in 'image', height and width must be multiples of 32, but height is 50 (32 or 64 would"
    refused(answer, 400, "invalid_input", said)
    assert "div(" not in answer.text
    expect(service.http.delete("/models/unet"), 204)
