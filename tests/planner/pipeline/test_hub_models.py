from collections import Counter

import numpy as np
import onnx
import pytest

from tests.planner.building import Workshop
from tests.published import published

pytestmark = pytest.mark.slow


def padded_batch(lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def test_minilm_runs_on_our_kernels_throughout(tmp_path):
    shop = Workshop(tmp_path, published("minilm"))
    plan = shop.build().plan
    applied = [part for part in plan.partitions if part.state == "applied"]
    engines = Counter(part.engine for part in applied)
    assert (engines["attention"], engines["qkv_projection"]) == (6, 6)
    assert engines["residual_norm"] >= 12
    assert (plan.counts.fallback, plan.verification.scope) == (0, "model")
    products = {node.name for node in onnx.load(shop.source).graph.node if node.op_type == "MatMul"}
    assert products <= {name for part in applied for name in part.nodes}
    for lengths in ([1], [13, 5, 8], [129, 77], [511]):
        assert shop.error(padded_batch(lengths)) < 1e-4


def test_minilm_in_fp16_has_no_unexpected_fallback(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = convert_float_to_float16(onnx.load(published("minilm")), keep_io_types=True)
    shop = Workshop(tmp_path, model)
    plan = shop.build().plan
    assert (plan.counts.unexpected_fallback, plan.verification.scope) == (0, "model")
    assert shop.error(padded_batch([13, 5, 8])) < plan.verification.tolerance == 1e-2


@pytest.mark.parametrize("name", ["minilm_quantized", "piper", "kokoro"])
def test_a_model_that_amplifies_rounding_has_no_unexpected_fallback(tmp_path, name):
    plan = Workshop(tmp_path, published(name)).build().plan
    assert [p.fallback for p in plan.partitions if p.fallback and p.fallback.unexpected] == []
    assert plan.counts.applied > 0
    assert plan.verification.shapes, plan.verification.note
