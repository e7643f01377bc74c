"""Each of ONNX Runtime's fused operators, spelled out and on our kernels, against ORT's own."""

import numpy as np
import pytest

from fuseline_kernels import targets
from fuseline_planner.lowering.lower import lower
from tests.planner.building import Workshop
from tests.planner.nets import LOWEST, Net
from tests.planner.unverified import Unverified

MS = {"domain": "com.microsoft"}
WIDTH, HEADS, SIZE = 32, 4, 8


def tokens(net, name="x", length="seq", width=WIDTH):
    return net.input(name, "batch", length, width)


def fused(net, *outputs, feeds=None, **sizes):
    """The plan, once it has given ORT's results without any fused node."""
    plan = Unverified(net.model(*outputs)).agrees(feeds, **sizes)
    assert not plan.near_misses
    assert not any(node.domain == "com.microsoft" for node in plan.lowered.graph)
    return plan


def integers(*rows):
    return np.array(rows, np.int32)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("operator", "biased", "attributes", "activation"),
    [
        ("BiasGelu", True, {}, "gelu"),
        ("Gelu", False, {}, "gelu"),
        ("FastGelu", True, {}, "gelu_tanh"),
        ("FastGelu", False, {}, "gelu_tanh"),
        ("QuickGelu", False, {"alpha": 1.0}, "silu"),
    ],
)
def test_an_activation_joins_the_product_before_it(operator, biased, attributes, activation, opset):
    net = Net(opset)
    operands = [tokens(net) @ net.weight(WIDTH, 48), *[net.weight(48)] * biased]
    plan = fused(net, getattr(net, operator)(*operands, **attributes, **MS))
    assert plan.engines == {"linear_epilogue": 1}
    assert plan.problem("linear_epilogue").activation == activation


def test_quick_gelu_is_one_elementwise_kernel():
    net = Net()
    plan = Unverified(net.model(net.QuickGelu(tokens(net), **MS))).agrees()
    assert plan.engines == {"elementwise": 1}
    assert {miss.node for miss in plan.near_misses} == {"QuickGelu0"}  # it is nearly a SiLU


@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_fused_matmul_transposes_as_it_says(a, b, batch):
    net = Net()
    x, y = net.input("x", 3, 3, 3, 3), net.input("y", 3, 3, 3, 3)
    flags = {"transA": a, "transB": b, "transBatchA": batch, "transBatchB": batch}
    product = net.FusedMatMul(x, y, alpha=0.5, **flags, **MS)
    fused(net, net.Relu(product))


def test_fused_matmul_with_weights_is_a_projection():
    net = Net()
    product = net.FusedMatMul(tokens(net), net.weight(16, WIDTH), transB=1, **MS)
    assert fused(net, product).engines == {"linear_epilogue": 1}


@pytest.mark.parametrize("simplified", [False, True])
@pytest.mark.parametrize("product_first", [False, True])
def test_a_skip_norm_gives_its_bias_to_the_product_and_hands_out_its_sum(simplified, product_first):
    net = Net(14)
    x = tokens(net)
    terms = [x @ net.weight(WIDTH, WIDTH), x][:: 1 if product_first else -1]
    vectors = [net.weight(WIDTH) for _ in range(2 if simplified else 3)]
    operator = net.SkipSimplifiedLayerNormalization if simplified else net.SkipLayerNormalization
    out, _, _, total = operator(*terms, *vectors, epsilon=1e-3, outputs=4, **MS)
    plan = fused(net, out, total)
    assert plan.engines == {"linear_epilogue": 1, "residual_norm": 1}
    assert plan.problem("linear_epilogue").has_bias
    assert plan.left == set()


@pytest.mark.parametrize("given", ["", "segments", "segments positions"])
def test_embeddings_are_summed_and_normalised(given):
    net = Net(12)
    ids, segments, mask, positions = (
        net.input(name, "batch", "seq", dtype=np.int32) if name in f"ids mask {given}" else None
        for name in ("ids", "segments", "mask", "positions")
    )
    tables = [net.weight(60, WIDTH), net.weight(64, WIDTH), segments and net.weight(60, WIDTH)]
    vectors = [net.weight(WIDTH), net.weight(WIDTH)]
    operands = [ids, segments, *tables, *vectors, mask, positions]
    out, lengths, total = net.EmbedLayerNormalization(*operands, outputs=3, **MS)
    odd = integers([1, 2, 1, 0, 1], [1, 1, 0, 0, 0])
    plan = fused(net, out, lengths.cast(np.float32), total, feeds={"mask": odd}, seq=5)
    assert plan.engines["residual_norm"] == 1


def tables(net, pairs):
    angles = np.arange(64)[:, None] * 0.7 ** np.arange(pairs)
    return [net.constant(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("pairs", [4, 2])
@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("offset", [False, True])
def test_rotary_embedding(interleaved, pairs, by_head, offset):
    net = Net()
    x = net.input("x", "batch", HEADS, "seq", SIZE) if by_head else tokens(net)
    positions = net.input("positions", *([1] if offset else ["batch", "seq"]), dtype=np.int64)
    partial = {"num_heads": HEADS, "rotary_embedding_dim": 4} if pairs == 2 else {}
    out = net.RotaryEmbedding(
        x, positions, *tables(net, pairs), interleaved=interleaved, **partial, **MS
    )
    plan = fused(net, out, feeds={"positions": np.array([9])} if offset else None)
    assert type(plan.problem("elementwise")).__name__ == "Rotary"


MASKS = {
    "none": None,
    "lengths": (["batch"], integers(4, 7)),
    "no key": (["batch"], integers(0, 7)),
    "ends and starts": ([4], integers(6, 7, 2, 0)),
    "keys": (["batch", "total"], integers([0, 0, 1, 1, 2, 1, 1], [1, 1, 1, 0, 1, 0, 0])),
    "dense": (["batch", "seq", "total"], None),
}


def masked(net, kind, queries):
    if kind == "none":
        return None, {}
    shape, mask = MASKS[kind]
    if mask is None:
        mask = (np.random.default_rng(0).random((2, queries, 7)) < 0.7).astype(np.int32)
    return net.input("mask", *shape, dtype=np.int32), {"mask": mask}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("cached", [False, True])
def test_attention_with_each_kind_of_mask(kind, causal, cached):
    net, queries = Net(), 3 if cached else 7
    x = net.input("x", 2 if kind == "ends and starts" else "batch", "seq", WIDTH)
    mask, feeds = masked(net, kind, queries)
    past = net.input("past", 2, "batch", HEADS, "past", SIZE) if cached else None
    weights = [net.weight(WIDTH, 3 * WIDTH), net.weight(3 * WIDTH)]
    attributes = {"num_heads": HEADS, "unidirectional": causal, "mask_filter_value": LOWEST}
    outputs = net.Attention(x, *weights, mask, past, outputs=1 + cached, **attributes, **MS)
    plan = fused(
        net, *(outputs if cached else [outputs]), feeds=feeds, seq=queries, past=4, total=7
    )
    assert (plan.engines["qkv_projection"], plan.engines["attention"]) == (1, 1)


def test_attention_with_a_bias_a_scale_and_a_narrower_value():
    net = Net(11)
    x, bias = tokens(net), net.input("bias", 1, HEADS, "seq", "seq")
    mask = net.input("mask", "batch", "seq", dtype=np.int32)
    attributes = {"num_heads": HEADS, "scale": 0.2, "qkv_hidden_sizes": [32, 32, 16]}
    out = net.Attention(
        x, net.weight(WIDTH, 80), net.weight(80), mask, None, bias, **attributes, **MS
    )
    assert fused(net, out).engines == {"qkv_projection": 1, "attention": 1}


@pytest.mark.parametrize("kind", ["none", "lengths", "keys", "dense"])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("queries", [1, 3, 7])
def test_multi_head_attention_with_and_without_a_cache(kind, causal, queries):
    net = Net()
    x = tokens(net)
    q, k, v = (x @ net.weight(WIDTH, WIDTH) for _ in range(3))
    mask, feeds = masked(net, kind, queries)
    past = [
        net.input(name, "batch", HEADS, "past", SIZE) for name in ("key", "value") if queries < 7
    ]
    operands = [q, k, v, net.weight(3 * WIDTH), mask, None, *past]
    outputs = net.MultiHeadAttention(
        *operands, num_heads=HEADS, unidirectional=causal, outputs=3, **MS
    )
    plan = fused(net, *outputs, feeds=feeds, seq=queries, past=7 - queries, total=7)
    assert plan.engines == {"qkv_projection": 1, "attention": 1}
    assert plan.problem("qkv_projection").has_bias


@pytest.mark.parametrize("by_head", [False, True])
def test_multi_head_attention_across_two_sequences(by_head):
    net = Net()
    shape = ("batch", HEADS, "total", SIZE) if by_head else ("batch", "total", WIDTH)
    operands = [tokens(net), net.input("k", *shape), net.input("v", *shape), net.weight(3 * WIDTH)]
    bias = net.input("bias", "batch", 1, "seq", "total")
    out = net.MultiHeadAttention(*operands, None, bias, num_heads=HEADS, **MS)
    assert fused(net, out).engines["attention"] == 1


def test_causal_attention_across_two_sequences_is_a_near_miss():
    net = Net()
    operands = [tokens(net), tokens(net, "k", "total"), tokens(net, "v", "total")]
    out = net.MultiHeadAttention(*operands, num_heads=HEADS, unidirectional=1, **MS)
    plan = Unverified(net.model(out)).agrees(seq=3, total=5).agrees(seq=1, total=5)
    assert "more or fewer new keys than queries" in plan.misses("attention")


def test_causal_attention_knows_its_lengths_through_a_rotary_embedding():
    net = Net()
    x, positions = tokens(net), net.input("positions", "batch", "seq", dtype=np.int64)
    q, k, v = (x @ net.weight(WIDTH, WIDTH) for _ in range(3))
    q, k = (net.RotaryEmbedding(part, positions, *tables(net, 4), **MS) for part in (q, k))
    out = net.MultiHeadAttention(q, k, v, num_heads=HEADS, unidirectional=1, **MS)
    assert fused(net, out).engines["attention"] == 1


@pytest.mark.parametrize("packed", [3, 2])
def test_packed_heads_mean_what_separate_ones_do(packed):
    """ORT runs them on CUDA alone, so its result for separate Q, K and V is the reference."""

    def model(separate):
        net = Net()
        x = net.input("x", "batch", "seq", HEADS, packed, SIZE)
        query = [tokens(net, "q")] if packed == 2 else []
        parts = [net.Gather(x, i, axis=3).reshape(0, 0, WIDTH) for i in range(packed)]
        operands = [*query, *(parts if separate else [x])]
        return net.model(net.Relu(net.MultiHeadAttention(*operands, num_heads=HEADS, **MS)))

    assert "attention" in Unverified(model(False), like=Unverified(model(True))).agrees().engines


def group_query(net, packed=False, pairs=4, cache=True, extra=(), **attributes):
    x = tokens(net, width=64)
    if packed:
        operands = [x @ net.weight(64, 128), None, None]
    else:
        operands = [x @ net.weight(64, width) for width in (64, 32, 32)]
    operands += [net.input(n, "batch", 2, "past", 16) if cache else None for n in ("key", "value")]
    operands += [net.input("lengths", "batch", dtype=np.int32), net.input("total", dtype=np.int32)]
    operands += [*tables(net, 2 * pairs), *extra]
    return net.GroupQueryAttention(
        *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes, **MS
    )


# New tokens, the length of the buffer, each row's length with the new tokens, and the longest.
STEPS = {
    "a prompt": (6, 0, [6, 6], 6),
    "a prompt with padding": (6, 0, [6, 3], 6),
    "a prompt into a buffer": (6, 10, [4, 6], 6),
    "one token": (1, 5, [6, 6], 6),
    "one token after unequal prompts": (1, 7, [3, 8], 8),
    "one token into a buffer": (1, 10, [7, 2], 7),
    "a later chunk": (3, 5, [8], 8),
}


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"do_rotary": 1, "packed": True},
        {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1},
        {"do_rotary": 1, "local_window_size": 2, "softcap": 0.0},
    ],
    ids=str,
)
def test_group_query_attention_at_each_step_of_generation(features):
    net = Net()
    plan = Unverified(net.model(*group_query(net, **features)))
    assert (plan.engines["qkv_projection"], plan.engines["attention"]) == (1, 1)
    assert len(plan.only("attention").calls) == 1 + 2 * features.get("do_rotary", 0)
    for new, buffer, lengths, longest in STEPS.values():
        feeds = {"lengths": integers(*lengths) - 1, "total": np.array(longest, np.int32)}
        plan.agrees(feeds, batch=len(lengths), seq=new, past=buffer)


def test_group_query_attention_normalises_its_heads_before_it_turns_them():
    """ONNX Runtime has that on a card alone, so the reference has norms of its own."""

    def model(inside):
        net = Net()
        x = tokens(net, width=64)
        q, k, v = (x @ net.weight(64, width) for width in (64, 32, 32))
        scales = [net.weight(16), net.weight(16)]

        def normalised(heads, scale, epsilon):
            split = net.Reshape(heads, [0, 0, -1, 16])
            return net.Reshape(
                net.SimplifiedLayerNormalization(split, scale, epsilon=epsilon), [0, 0, -1]
            )

        if not inside:
            q, k = normalised(q, scales[0], 0.5), normalised(k, scales[1], 0.1)
        lengths = net.input("lengths", "batch", dtype=np.int32), net.input("total", dtype=np.int32)
        operands = [q, k, v, None, None, *lengths, *tables(net, 8)]
        attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
        if inside:
            operands += [None] * 5 + scales
            attributes |= {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.1}
        made = net.model(net.GroupQueryAttention(*operands, outputs=3, **attributes, **MS)[0])
        made.graph.output[0].name = made.graph.node[-1].output[0] = "out"
        return made

    feeds = {"lengths": integers(5, 5), "total": np.array(6, np.int32)}
    plan = Unverified(model(True), like=Unverified(model(False))).agrees(feeds, seq=6)
    assert plan.engines["attention"] == 1


def test_group_query_attention_without_a_cache():
    net = Net()
    feeds = {"lengths": integers(5, 2), "total": np.array(6, np.int32)}
    plan = fused(net, *group_query(net, cache=False, do_rotary=1), feeds=feeds, seq=6)
    assert plan.problem("attention").masks[0].causal_offset == 0


@pytest.mark.parametrize("feature", ["softcap", "smooth_softmax", "head_sink"])
def test_a_feature_that_no_kernel_has_is_a_near_miss_and_its_node_stays(feature):
    net = Net()
    given = {"softcap": 30.0, "smooth_softmax": 1}
    extra = (None, None, net.weight(4)) if feature == "head_sink" else ()
    outputs = group_query(net, extra=extra, **{n: v for n, v in given.items() if n == feature})
    feeds = {"lengths": integers(5, 5), "total": np.array(6, np.int32)}
    plan = Unverified(net.model(*outputs)).agrees(feeds, seq=6, past=0)
    assert f"no kernel supports its {feature}" in plan.misses("attention")
    assert plan.left == {"GroupQueryAttention"}


@pytest.mark.parametrize(
    ("sin_shape", "heads", "reason"),
    [((), 4, "not both matrices"), ((64, 4), 2, "not half as wide as a head")],
)
def test_rotary_tables_that_onnx_runtime_refuses_are_left_to_it(tmp_path, sin_shape, heads, reason):
    net = Net()
    operands = [tokens(net), net.input("positions", "batch", "seq", dtype=np.int64)]
    operands += [net.weight(64, 4), net.weight(*sin_shape)]
    out = net.RotaryEmbedding(*operands, num_heads=heads, **MS)
    (miss,) = Workshop(tmp_path, net.model(out)).build().plan.near_misses
    assert reason in miss.message


def test_an_output_for_training_is_a_near_miss():
    net = Net()
    x = tokens(net)
    out, mean = net.SkipLayerNormalization(x, x, net.weight(WIDTH), outputs=2, **MS)
    plan = Unverified(net.model(out, mean))
    assert f"no kernel gives its output '{mean.name}'" in plan.misses("residual_norm")


def test_a_fused_node_comes_back_where_no_kernel_takes_its_place():
    net = Net()
    weights = [net.weight(WIDTH, 3 * WIDTH), net.weight(3 * WIDTH)]
    mixed = net.Attention(tokens(net), *weights, num_heads=HEADS, **MS)
    plan = Unverified(net.model(mixed @ net.weight(WIDTH, 8)))
    backend, (call,) = targets.select("cpu"), plan.only("linear_epilogue").calls
    lowered = lower(plan.graph, backend, {call: backend.candidates(call.problem, "auto")[0]})
    assert [node.domain for node in lowered.graph] == ["com.microsoft", "ai.fuseline"]
