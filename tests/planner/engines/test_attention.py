import math

import numpy as np
import pytest

from fuseline_kernels.extents import symbol
from fuseline_kernels.problems.attention import Bias, Hide
from tests.planner.nets import LOWEST, Net
from tests.planner.unverified import Unverified, checked

HEADS, SIZE = 4, 8
FUSED = {"attention": 1}


def heads(net, name, length="seq", count=HEADS, size=SIZE):
    x = net.input(name, "batch", length, count * size)
    return x.reshape(0, 0, count, size).transpose(0, 2, 1, 3)


def qkv(net):
    return [heads(net, name) for name in "qkv"]


def scores(q, k):
    return q @ k.transpose(0, 1, 3, 2)


def attend(net, logits, v, guard=False):
    shares = net.Softmax(logits, axis=-1)
    shares = net.Where(net.IsNaN(shares), 0.0, shares) if guard else shares
    return (shares @ v).transpose(0, 2, 1, 3).reshape(0, 0, -1)


def padding(net, length="seq"):
    return net.input("mask", "batch", length, dtype=np.int64).unsqueeze(1, 2)


def causal(net, q, k):
    queries = net.positions(q.extent(2), k.extent(2) - q.extent(2)).unsqueeze(1)
    return net.LessOrEqual(net.positions(k.extent(2)), queries)


SCALES = {
    "none": lambda q, k: scores(q, k),
    "scores divided": lambda q, k: scores(q, k) / 3.0,
    "on q": lambda q, k: scores(0.3 * q, k),
    "on k, after its transpose": lambda q, k: q @ (k.transpose(0, 1, 3, 2) / 2.0),
    "everywhere": lambda q, k: scores(q * 0.5, k * 0.7) * 1.5 / 2.0,
}


@pytest.mark.parametrize("spell", SCALES.values(), ids=SCALES)
def test_the_scale_may_be_anywhere_and_no_view_is_left(spell):
    net = Net()
    q, k, v = qkv(net)
    plan = checked(net, attend(net, spell(q, k), v))
    assert plan.engines == FUSED
    assert plan.left == set()


def added(net, logits, seen, fill):
    return logits + net.Where(seen, 0.0, fill)


MASKS = {
    "added": added,
    "added, inverted": lambda net, s, seen, fill: net.Where(net.Not(seen), fill, 0.0) + s,
    "replaced": lambda net, s, seen, fill: net.Where(seen, s, fill),
    "replaced, inverted": lambda net, s, seen, fill: net.Where(net.Not(seen), fill, s),
    "added, then scaled": lambda net, s, seen, fill: added(net, s, seen, fill) * 0.5,
    "subtracted": lambda net, s, seen, fill: s - net.Where(seen, 0.0, -fill),
}


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("fill", [LOWEST, -math.inf])
@pytest.mark.parametrize("spell", MASKS.values(), ids=MASKS)
def test_left_padding_under_a_causal_mask_gives_what_the_source_gives(spell, fill, guard):
    net = Net()
    q, k, v = qkv(net)
    seen = net.And(causal(net, q, k), padding(net).cast(bool))
    plan = checked(net, attend(net, spell(net, scores(q, k), seen, fill), v, guard))
    (mask,) = plan.problem("attention").masks
    assert (mask.causal_offset, mask.keep.strides[-2:]) == (0, (0, 1))
    assert plan.engines == FUSED
    assert "Where" not in plan.left


def test_a_mask_that_hides_where_it_is_true_is_negated():
    net = Net()
    q, k, v = qkv(net)
    plan = checked(net, attend(net, net.Where(net.Equal(padding(net), 0), -1e4, scores(q, k)), v))
    assert plan.engines == FUSED


@pytest.mark.parametrize("kind", ["trilu", "upper trilu", "stored"])
def test_a_triangle_of_ones_is_a_causal_mask(kind):
    net = Net()
    q, k, v = qkv(net)
    length = q.extent(2)
    ones = net.Expand(True, net.Concat(length, length, axis=0))
    seen = {
        "trilu": lambda: net.Trilu(ones, upper=0),
        "upper trilu": lambda: net.Not(net.Trilu(ones, 1)),
        "stored": lambda: net.constant(np.tri(32, dtype=bool)).cut(0, 0, length).cut(1, 0, length),
    }[kind]()
    plan = checked(net, attend(net, net.Where(seen, scores(q, k), LOWEST), v))
    assert plan.problem("attention").masks == (Hide(None, 0, LOWEST, replaces=True),)


def test_a_sliding_window_is_causal_with_a_dense_remainder():
    net = Net()
    q, k, v = qkv(net)
    at = net.positions(q.extent(2))
    seen = net.And(causal(net, q, k), net.Greater(at, at.unsqueeze(1) - 4))
    (mask,) = (
        checked(net, attend(net, added(net, scores(q, k), seen, LOWEST), v))
        .problem("attention")
        .masks
    )
    assert mask.causal_offset == 0
    assert mask.keep is not None


@pytest.mark.parametrize(
    "shape",
    [("seq", "seq"), (HEADS, 1, "seq"), ("batch", 1, "seq", 1), ("batch", HEADS, "seq", "seq")],
)
def test_a_bias_may_have_any_broadcast(shape):
    net = Net()
    q, k, v = qkv(net)
    logits = (net.input("bias", *shape) + scores(q, k)) * 0.5
    plan = checked(net, attend(net, logits + (1.0 - padding(net).cast(np.float32)) * LOWEST, v))
    assert [type(mask) for mask in plan.problem("attention").masks] == [Bias, Bias]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("spelling", ["expand", "tile"])
def test_shared_key_heads_are_read_in_place(groups, spelling):
    net = Net()
    copies = HEADS // groups

    def repeated(x):
        grow = net.Expand if spelling == "expand" else net.Tile
        return grow(x.unsqueeze(2), [1, 1, copies, 1, 1]).reshape(0, HEADS, -1, SIZE)

    k, v = (repeated(heads(net, name, count=groups)) for name in "kv")
    plan = checked(net, attend(net, scores(heads(net, "q"), k), v))
    assert (plan.engines, plan.left) == (FUSED, set())


@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (5, 3), (80, 80), (256, 16)])
def test_cross_attention_has_its_own_lengths_and_head_sizes(size, value_size):
    net = Net()
    q, k = heads(net, "q", size=size), heads(net, "k", "total", size=size)
    v = heads(net, "v", "total", size=value_size)
    assert checked(net, attend(net, scores(q, k) / size**0.5, v)).engines == FUSED


def test_batch_and_heads_may_be_folded_into_one_axis():
    net = Net()
    q, k, v = qkv(net)
    batch, length = q.extent(0), q.extent(2)
    q, k, v = (x.reshape(-1, length, SIZE) for x in (q, k, v))
    logits = (q @ k.transpose(0, 2, 1)).reshape(batch, HEADS, length, length)
    logits = added(net, logits, padding(net).cast(bool), LOWEST).reshape(-1, length, length)
    assert checked(net, net.Softmax(logits) @ v).engines == FUSED


def test_windows_are_more_batch_axes():
    net = Net()
    q, k, v = (net.input(name, "batch", 3, HEADS, 9, SIZE) for name in "qkv")
    logits = q @ k.transpose(0, 1, 2, 4, 3) + net.weight(HEADS, 9, 9) + net.weight(3, 1, 9, 9)
    assert checked(net, net.Softmax(logits) @ v).engines == FUSED


def test_einsum_is_a_product_like_any_other():
    net = Net()
    q, k, v = (net.input(name, "batch", "seq", HEADS, SIZE) for name in "qkv")
    shares = net.Softmax(net.Einsum(k, q, equation="bkhd,bqhd->bhqk"))
    plan = checked(net, net.Einsum(shares, v, equation="bhqk,bkhd->bqhd"))
    assert (plan.engines, plan.left) == (FUSED, set())


def test_keys_that_are_stored_transposed_are_turned_first():
    net = Net()
    q, k, v = (net.input(name, "batch", SIZE, "seq") for name in "qkv")
    out = net.Softmax(q.transpose(0, 2, 1) @ k * 0.3) @ v.transpose(0, 2, 1)
    assert checked(net, out).engines == FUSED


def rotated(net, x, style, cos, sin):
    def halves(part, pairs):
        return part.cut(3, 0, pairs), part.cut(3, pairs)

    def stacked(a, b):
        return net.Concat(a.unsqueeze(4), b.unsqueeze(4), axis=4).reshape(0, 0, 0, -1)

    even, odd, pairs = x.cut(3, 0, step=2), x.cut(3, 1, step=2), SIZE // 2
    c, s = cos.cut(1, 0, pairs), sin.cut(1, 0, pairs)
    if style == "partial":
        turned, (a, b) = x.cut(3, 0, pairs), halves(x.cut(3, 0, pairs), pairs // 2)
        return net.Concat(turned * c + net.Concat(-b, a, axis=3) * s, x.cut(3, pairs), axis=3)
    a, b = halves(x, pairs)
    return {
        "half-split": lambda: x * cos + sin * net.Concat(-b, a, axis=-1),
        "times minus one": lambda: x * cos + sin * net.Concat(b * -1.0, a, axis=-1),
        "interleaved": lambda: stacked(-odd, even) * sin + x * cos,
        "by halves": lambda: net.Concat(a * c - b * s, a * s + b * c, axis=3),
        "by pairs": lambda: stacked(even * c - odd * s, odd * c + even * s),
    }[style]()


@pytest.mark.parametrize(
    "style", ["half-split", "times minus one", "interleaved", "by halves", "by pairs", "partial"]
)
def test_rotary_embedding_is_one_kernel_before_attention(style):
    net = Net()
    q, k, v = qkv(net)
    tables = [net.input(name, "seq", SIZE) for name in ("cos", "sin")]
    q, k = (rotated(net, x, style, *tables) for x in (q, k))
    plan = checked(net, attend(net, scores(q, k), v))
    assert (plan.engines, plan.left) == (FUSED, set())
    assert len(plan.only("attention").calls) == 3


@pytest.mark.parametrize("past", [0, 5])
def test_the_new_cache_is_saved(past):
    net = Net()
    q, k, v = qkv(net)
    tables = [net.input(name, "seq", SIZE) for name in ("cos", "sin")]
    q, k = (rotated(net, x, "half-split", *tables) for x in (q, k))
    k, v = (
        net.Concat(net.input(name, "batch", HEADS, "past", SIZE), x, axis=2)
        for name, x in (("past_k", k), ("past_v", v))
    )
    logits = added(net, scores(q, k), causal(net, q, k), LOWEST)
    plan = checked(net, attend(net, logits, v), k, v, past=past)
    assert [value.name for value in plan.only("attention").saved] == [k.name]
    assert plan.problem("attention").masks[0].causal_offset == symbol("past")


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask_type", [None, bool, np.float32])
@pytest.mark.parametrize("flat", [False, True])
def test_the_standard_operators_are_read(flat, mask_type, is_causal):
    net = Net(opset=23)
    counts = {"q": HEADS, "k": 2, "v": 2}
    q, k, v = (
        net.input(name, "batch", "seq", count * SIZE) if flat else heads(net, name, count=count)
        for name, count in counts.items()
    )
    at = net.input("positions", "batch", "seq", dtype=np.int64)
    sizes = {"num_heads": HEADS} if flat else {}
    q = net.RotaryEmbedding(
        q, net.weight(64, 2), net.weight(64, 2), at, rotary_embedding_dim=4, **sizes
    )
    past = [net.input(name, "batch", 2, "past", SIZE) for name in ("past_k", "past_v")]
    mask = mask_type and net.input("bias", "batch", 1, "seq", "total", dtype=mask_type)
    sizes = {"q_num_heads": HEADS, "kv_num_heads": 2} if flat else {}
    plan = checked(
        net, *net.Attention(q, k, v, mask, *past, outputs=3, is_causal=is_causal, **sizes)
    )
    assert plan.engines == FUSED
    assert not plan.left & {"Attention", "RotaryEmbedding"}


@pytest.mark.parametrize("hidden", [False, np.float32(-np.inf), np.float32(LOWEST)])
def test_a_fully_masked_row_of_the_standard_operator_is_as_ort_has_it(hidden):
    net = Net(opset=23)
    dtype = np.asarray(hidden).dtype
    out = net.Attention(*qkv(net), net.input("bias", "seq", "seq", dtype=dtype))
    mask = np.ones((11, 11), dtype)
    mask[3] = hidden
    assert Unverified(net.model(out)).agrees({"bias": mask}).engines == FUSED


def test_soft_capping_is_a_near_miss():
    net = Net()
    q, k, v = qkv(net)
    plan = checked(net, attend(net, net.Tanh(scores(q, k) / 30.0) * 30.0, v))
    assert "attention" not in plan.engines
    assert "only a scale and masks" in plan.misses("attention")


@pytest.mark.parametrize(("opset", "axis", "named"), [(20, 2, "axis 2"), (11, 2, "axes [2, 3]")])
def test_softmax_over_anything_but_the_keys_is_a_near_miss(opset, axis, named):
    net = Net(opset)
    q, k, v = qkv(net)
    plan = checked(net, net.Softmax(scores(q, k), axis=axis) @ v)
    assert plan.engines == {}
    assert plan.misses("attention") == f"Softmax is over {named}, not the keys"


def test_probabilities_that_are_an_output_are_computed_again():
    net = Net()
    q, k, v = qkv(net)
    shares = net.Softmax(scores(q, k))
    plan = checked(net, shares @ v, shares)
    assert [value.name for value in plan.only("attention").recomputed] == [shares.name]


def test_fusing_never_makes_a_cycle():
    net = Net()
    q, k, _ = qkv(net)
    logits = scores(q, k)
    plan = checked(net, net.Softmax(logits) @ net.Tanh(logits).cut(3, 0, 4).reshape(0, 0, 0, 4))
    assert plan.engines == {}
    assert "computed from one of its intermediates" in plan.misses("attention")


@pytest.mark.parametrize(("training", "engines"), [(False, FUSED), (True, {})])
def test_dropout_is_fused_across_only_outside_training(training, engines):
    net = Net()
    q, k, v = qkv(net)
    shares = net.Dropout(net.Softmax(scores(q, k)), 0.5, training, seed=1)
    assert checked(net, shares @ v).engines == engines


@pytest.mark.parametrize(("batch", "seq"), [(1, 1), (0, 3)])
def test_extents_of_0_and_1_work(batch, seq):
    net = Net()
    q, k, v = qkv(net)
    plan = checked(net, net.Softmax(scores(q, k)) @ v, batch=batch, seq=seq)
    assert plan.engines == FUSED


def shifted(net, logits, axis=-1):
    return logits - net.ReduceMax(logits, [axis])


def normalised(weights, axis=-1):
    return weights / weights.sum(axis)


SOFTMAXES = {
    "less its maximum": (True, lambda net, s: net.Softmax(shifted(net, s))),
    "by exp and sum": (True, lambda net, s: normalised(net.Exp(shifted(net, s)))),
    "with no maximum": (False, lambda net, s: normalised(net.Exp(s))),
    "less the maximum of a column": (False, lambda net, s: net.Softmax(shifted(net, s, 2))),
    "summed by columns": (False, lambda net, s: normalised(net.Exp(shifted(net, s)), 2)),
    "rounded": (False, lambda net, s: net.Softmax(s).cast(np.float16).cast(np.float32)),
}


@pytest.mark.parametrize(("fuses", "spell"), SOFTMAXES.values(), ids=SOFTMAXES)
def test_a_spelled_softmax_is_read_only_where_it_is_one(fuses, spell):
    net = Net()
    q, k, v = qkv(net)
    assert ("attention" in checked(net, spell(net, scores(q, k)) @ v).engines) == fuses


@pytest.mark.parametrize("mask", ["one", "the sum of two", "two, apart"])
def test_scores_may_be_clamped_at_the_lowest_float(mask):
    net = Net()
    q, k, v = qkv(net)
    future, padded = (
        net.Where(seen, 0.0, -math.inf) for seen in (causal(net, q, k), padding(net).cast(bool))
    )
    logits = scores(q, k) + (future + padded if mask == "the sum of two" else padded)
    logits = logits + future if mask == "two, apart" else logits
    plan = checked(net, attend(net, net.Max(logits, LOWEST), v))
    assert ("attention" in plan.engines) == (mask != "two, apart")


def test_a_triangle_whose_rows_are_laid_end_to_end_is_not_causal():
    net = Net()
    q, k = net.input("q", 1, 1, SIZE), net.input("k", 1, 600, SIZE)
    seen = net.constant(np.tri(20, 30, dtype=bool)).reshape(1, 600)
    shares = net.Softmax(net.Where(seen, q @ k.transpose(0, 2, 1), LOWEST))
    assert checked(net, shares @ k).engines == FUSED


def test_a_mask_after_softmax_is_a_near_miss():
    net = Net()
    q, k, v = qkv(net)
    plan = checked(net, net.Where(padding(net).cast(bool), net.Softmax(scores(q, k)), 0.0) @ v)
    assert "changes the probabilities" in plan.misses("attention")


def test_a_mask_that_reuses_its_conditions_is_not_read_along_every_path():
    net = Net()
    q, k, v = qkv(net)
    seen = padding(net).cast(bool)
    for _ in range(40):
        seen = net.And(seen, seen)
    assert checked(net, attend(net, net.Where(seen, scores(q, k), LOWEST), v)).engines == FUSED
