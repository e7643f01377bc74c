"""A product of uint8 by int8 is exact over HTTP, though ONNX Runtime's own may saturate."""

import numpy as np

from tests.service.harness import expect, parse

A, SUM = np.full((4, 64), 255), 255 * 127 * 64
B = f"<int8[64, 16] b = {{{', '.join(['127'] * 64 * 16)}}}>"


def test_with_weights_that_come_in_the_request(service):
    ports = "(uint8[4, 64] a, int8[64, 16] b) => (int32[4, 16] y)"
    service.serve("fed", parse(f"g {ports} {{ y = MatMulInteger(a, b) }}"))
    answer = service.answer("fed", {"a": A, "b": np.full((64, 16), 127)})
    assert answer.tolist() == [[SUM] * 16] * 4


def test_beside_our_kernels_and_in_a_run_time_fallback(service):
    ports = "(uint8[4, 64] a, float[n, 4] x, float[n, 4] z) => (int32[4, 16] y, float[n, 4] t)"
    nodes = "y = MatMulInteger(a, b)  s = Add(x, z)  t = Tanh(s)"
    service.serve("mixed", parse(f"g {ports} {B} {{ {nodes} }}"))
    assert service.get("/models/mixed/plan")["counts"]["applied"] == 1
    for rows, fallbacks in ((2, 0), (1, 1)):  # the plan takes x and z to have as many rows
        inputs = {"a": A, "x": np.ones((2, 4)), "z": np.ones((rows, 4))}
        sums = expect(service.infer("mixed", inputs), 200)["outputs"]["y"]["data"]
        assert np.ravel(sums).tolist() == [SUM] * 64
        assert service.metric("fuseline_runtime_fallbacks_total", model="mixed") == fallbacks
