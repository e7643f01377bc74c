import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_planner.pipeline import settle
from fuseline_planner.tuning import model, partitions
from fuseline_planner.tuning.timing import PairedTimes, Times
from tests.planner.building import LAYERS, MemoryCache, Workshop, layers, normal, outcomes
from tests.planner.faulty import Slow, Wrong

X = {"x": normal(2, 5, 32)}


@pytest.fixture
def cache(tmp_path):
    cache = MemoryCache()
    assert not Workshop(tmp_path / "first", layers()).build(cache=cache).plan_cached
    return cache


def test_other_weights_hit_and_give_their_own_answers(tmp_path, cache):
    shop = Workshop(tmp_path, layers(seed=1))
    built = shop.build(cache=cache)
    assert built.plan_cached
    assert built.plan.verification.scope == "model"
    assert shop.error(X) < 1e-5


def test_another_epsilon_policy_or_target_misses(tmp_path, cache):
    other = CpuBackend()
    other.hardware = "another"
    assert (
        not Workshop(tmp_path, layers(LAYERS.replace("1e-5", "1e-6")))
        .build(cache=cache)
        .plan_cached
    )
    assert not Workshop(tmp_path, layers()).build(cache=cache, tolerance=1e-3).plan_cached
    assert not Workshop(tmp_path, layers()).build(cache=cache, backend=other).plan_cached


def test_a_hit_keeps_what_tuning_found_and_times_nothing(tmp_path, monkeypatch):
    settings = {"cache": MemoryCache(), "backend": Slow(), "tuning": "measure"}
    first = Workshop(tmp_path, layers()).build(**settings)
    monkeypatch.delattr(settle, "tune_partitions")
    monkeypatch.delattr(settle, "tune_model")
    second = Workshop(tmp_path, layers(seed=1)).build(**settings)
    assert second.plan_cached
    assert "slower" in outcomes(second.plan)
    assert second.plan.partitions == first.plan.partitions
    assert second.plan.speedup == first.plan.speedup


def test_a_hit_with_other_samples_is_timed_at_those_and_the_faster_model_serves(
    tmp_path, monkeypatch
):
    def fixed_times(planned, stock, feeds, seconds):
        timed.append(rows := len(feeds["x"]))
        return PairedTimes(Times((rows,) * 8), Times((2,) * 8))

    def upload(rows):
        shop, samples = Workshop(tmp_path, layers(seed=rows)), [{"x": normal(rows, 5, 32)}]
        plan = shop.build(cache=cache, samples=samples, tuning="measure").plan
        assert shop.error(X) < 1e-5
        [speedup] = plan.speedup
        return speedup.shapes["x"][0], speedup.verdict, set(outcomes(plan))

    timed, cache = [], MemoryCache()
    monkeypatch.setattr(model, "time_pair", fixed_times)
    monkeypatch.setitem(partitions.BUDGET_SECONDS, "cpu", 0)
    assert upload(3) == (3, "slower", {"slower"})
    monkeypatch.delattr(settle, "tune_partitions")
    assert upload(1) == (1, "faster", {"applied"})
    assert upload(4) == (4, "slower", {"slower"})
    assert upload(3) == (3, "slower", {"slower"})
    assert upload(1) == (1, "faster", {"applied"})
    assert timed == [3, 1, 4]


def test_a_hit_is_verified_again(tmp_path, cache):
    built = Workshop(tmp_path, layers(seed=1)).build(cache=cache, backend=Wrong())
    assert built.plan_cached
    assert built.plan.counts.unexpected_fallback == 2


def test_a_verdict_on_one_models_weights_is_not_handed_on(tmp_path):
    cache = MemoryCache()
    assert "mismatch" in outcomes(
        Workshop(tmp_path, layers()).build(cache=cache, backend=Wrong()).plan
    )
    built = Workshop(tmp_path, layers(seed=1)).build(cache=cache)
    assert built.plan_cached
    assert set(outcomes(built.plan)) == {"applied"}


@pytest.mark.slow
def test_what_a_verdict_kept_from_being_tuned_is_tuned_on_the_next_hit(tmp_path):
    settings = {"cache": MemoryCache(), "tuning": "measure"}
    Workshop(tmp_path, layers()).build(backend=Wrong(), **settings)
    built = Workshop(tmp_path, layers(seed=1)).build(backend=Slow(), **settings)
    assert built.plan_cached
    assert outcomes(built.plan)[1:3] == ["slower", "slower"]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + b"?" + b[40:]]
)
def test_a_damaged_entry_is_a_miss_and_is_written_again(tmp_path, cache, damage):
    [key] = cache
    cache[key] = damage(cache[key])
    shop = Workshop(tmp_path, layers())
    assert not shop.build(cache=cache).plan_cached
    assert shop.build(cache=cache).plan_cached


def test_an_entry_for_another_graph_is_a_miss(tmp_path, cache):
    [key], other = cache, MemoryCache()
    Workshop(tmp_path, layers(LAYERS.replace("MatMul(j,", "MatMul(i,"))).build(cache=other)
    [cache[key]] = other.values()
    assert not Workshop(tmp_path, layers()).build(cache=cache).plan_cached
