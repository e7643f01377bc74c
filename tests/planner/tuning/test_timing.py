import random

from fuseline_kernels.backend import Candidate
from fuseline_planner.tuning.model import stock_wins
from fuseline_planner.tuning.partitions import merged
from fuseline_planner.tuning.timing import PairedTimes, Times, time_interleaved, winner


class FakeClock:
    """A clock that moves only by what the runs are said to cost."""

    def __init__(self, seed=0):
        self.now, self.rng = 0.0, random.Random(seed)

    def run(self, seconds, jitter):
        def advance():
            self.now += seconds * (1 + self.rng.uniform(0, jitter))

        return advance

    def measure(self, costs, seconds, jitter=0.0, patience=0):
        return time_interleaved(
            [self.run(cost, jitter) for cost in costs], seconds, lambda: self.now, patience
        )


def steady(seconds):
    return Times((seconds,) * 8)


def test_equals_on_a_noisy_machine_hardly_ever_get_a_winner():
    timings = [FakeClock(seed).measure([0.01, 0.01], 0.3, jitter=1.5) for seed in range(500)]
    assert sum(b.beats(a, 0.03) for a, b in timings) <= 5


def test_a_real_difference_shows_through_the_same_noise():
    timings = [FakeClock(seed).measure([0.03, 0.01], 0.3, jitter=1.5) for seed in range(100)]
    assert sum(b.beats(a, 0.03) for a, b in timings) >= 90


def test_timing_overruns_its_time_only_while_the_default_is_behind():
    ahead, _ = FakeClock().measure([1, 2], seconds=1)
    behind, rival = FakeClock().measure([2, 1], seconds=1)
    assert len(ahead.rounds) < len(behind.rounds)
    assert rival.beats(behind, 0.03)


def test_with_patience_a_slow_model_gets_rounds_enough_for_a_verdict_either_way():
    verdicts = [
        PairedTimes(*FakeClock().measure(costs, seconds=1, patience=20)).verdict
        for costs in ([0.5, 1], [1, 0.5], [1, 1])
    ]
    assert verdicts == ["faster", "slower", "same"]


def test_with_patience_equals_are_still_the_same_and_their_noise_is_told():
    timings = [
        PairedTimes(*FakeClock(seed).measure([0.2, 0.2], 1, jitter=1.5, patience=20))
        for seed in range(500)
    ]
    assert sum(one.verdict != "same" for one in timings) <= 25
    assert all(one.speedup({}, "uploaded").noise > 0 for one in timings)


def test_the_run_that_first_touches_planned_memory_is_not_a_round():
    clock, costs = FakeClock(), iter([0.9, 0.5, *[0.1] * 30])
    runs = [clock.run(0.1, 0), lambda: clock.run(next(costs), 0)()]
    _, warmed = time_interleaved(runs, 1, lambda: clock.now, patience=20)
    assert max(warmed.rounds) < 0.11


def test_a_rival_must_win_somewhere_and_lose_nowhere():
    assert winner([[steady(1), steady(0.99)]]) == 0
    assert winner([[steady(1), steady(0.8), steady(0.5)], [steady(1), steady(1), steady(2)]]) == 1


def test_each_bucket_takes_its_own_winners_configuration():
    default, other = (Candidate("k", configs=((("tile", n),),) * 2) for n in (1, 2))
    assert merged(default, {0: default, 1: other}).configs == ((("tile", 1),), (("tile", 2),))
    foreign = Candidate("another", configs=other.configs)
    assert merged(default, {0: default, 1: foreign}) == default
    assert merged(default, {0: foreign, 1: foreign}) == foreign


def test_stock_serves_only_if_it_wins_over_all_shapes():
    def timed(*planned):
        return [PairedTimes(steady(seconds), steady(1)) for seconds in planned]

    assert stock_wins(timed(1.5, 1.0))
    assert not stock_wins(timed(1.2, 0.5))
    assert not stock_wins(timed(1.01, 1.01))
    assert not stock_wins([])
