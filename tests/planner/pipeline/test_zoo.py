"""The tiny exports of the zoo, through the whole pipeline, with exactly what must fuse."""

from collections import Counter

import pytest

from tests.planner.building import FIXTURES, Workshop
from tests.planner.unverified import Unverified
from tests.suites import sampled


def transformer(blocks, norms, linear, **others):
    return {
        "attention": blocks,
        "qkv_projection": blocks,
        "residual_norm": norms,
        "linear_epilogue": linear,
        **others,
    }


APPLIED = {
    "minilm": transformer(2, 5, 6),
    "vit": transformer(2, 5, 7),
    "smollm": transformer(2, 5, 5, gated_ffn=2),
    "smollm_cache": transformer(2, 5, 5, gated_ffn=2),
    "resnet50": {"linear_epilogue": 1},
    "mixtral": transformer(2, 5, 3, grouped_moe=2),
    "preprocessed_resnet18": {"vision_preprocess": 1, "linear_epilogue": 1},
    "gpt2": transformer(2, 5, 7),
    "gpt_neox": transformer(2, 5, 6),
    "swin": transformer(3, 9, 10),
    "t5": transformer(3, 7, 6, gated_ffn=2),
    "torch_encoder": transformer(2, 4, 6),
    "whisper_encoder": transformer(2, 5, 6),
}
# Its convolutions are one-dimensional, so the GELUs after them stand alone.
SPELLED_OUT = {"whisper_encoder.script": {"elementwise": 2}}
CONVOLUTIONS = {
    "vit": 1,
    "resnet50": 12,
    "preprocessed_resnet18": 6,
    "swin": 1,
    "whisper_encoder": 2,
}
EXPORTS = [f"{name}.{exporter}" for name in APPLIED for exporter in ("dynamo", "script")]


@pytest.mark.parametrize(
    "export", sampled(EXPORTS, fast=[f"{name}.dynamo" for name in APPLIED] + ["minilm.script"])
)
def test_every_block_is_applied_and_verified(tmp_path, export):
    name = export.partition(".")[0]
    plan = Workshop(tmp_path, FIXTURES / f"{export}.onnx").build().plan
    states = Counter((part.engine, part.state) for part in plan.partitions)
    applied = {engine: count for (engine, state), count in states.items() if state == "applied"}
    assert applied == APPLIED[name] | SPELLED_OUT.get(export, {})
    assert states["convolution", "inherited"] == CONVOLUTIONS.get(name, 0)
    assert (plan.counts.fallback, plan.near_misses) == (0, ())
    assert plan.verification.scope == "model"
    assert plan.verification.relative_error < 1e-4


@pytest.mark.parametrize("export", [name for name in EXPORTS if name.startswith(("smollm", "gpt"))])
def test_a_decoders_mask_is_key_padding_and_a_diagonal(export):
    plan = Unverified(FIXTURES / f"{export}.onnx").agrees()
    for part in plan.applied:
        if part.engine == "attention":
            (mask,) = part.calls[-1].problem.masks
            assert mask.causal_offset is not None
            assert mask.keep.strides[-2] == 0
    assert not plan.left & {"MatMul", "Softmax", "Where", "Expand", "GatherND"}


def test_experts_picked_by_nonzero_are_a_near_miss_with_advice():
    plan = Unverified(FIXTURES / "mixtral_eager.script.onnx").agrees(seq=64)
    assert plan.misses("grouped_moe").count('experts_implementation="batched_mm"') == 2
