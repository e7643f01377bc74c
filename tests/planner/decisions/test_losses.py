import math

import pytest

from fuseline_planner.decisions.losses import layers_to_move


class Model:
    """Its layers' errors add up in squares, times `together` where more than half are in int8."""

    def __init__(self, errors, least=0, together=1):
        self.errors, self.least, self.together, self.runs = errors, least, together, 0

    def error_with(self, layers):
        self.runs += 1
        factor = self.together if 2 * len(layers) > len(self.errors) else 1
        return factor * math.hypot(self.least, *(self.errors[layer] for layer in layers))

    def moved(self, work=None):
        layers = range(len(self.errors))
        moved = layers_to_move(work or dict.fromkeys(layers, 1), self.error_with)
        if moved:
            assert self.error_with(set(layers) - set(moved)) <= 1
            self.runs -= 1
        return moved


def test_a_model_inside_its_tolerance_is_run_once():
    model = Model([0.09] * 120)
    assert (model.moved(), model.runs) == ([], 1)


@pytest.mark.parametrize("bad", [{0}, {77}, {119}, {3, 4}])
def test_a_few_bad_layers_among_many_are_found_in_few_runs(bad):
    model = Model([3 if layer in bad else 0.05 for layer in range(120)])
    assert set(model.moved()) == bad
    assert model.runs <= 18


def test_no_search_starts_for_an_error_that_is_accepted():
    model = Model([0.1] * 110)
    assert layers_to_move(dict.fromkeys(range(110), 1), model.error_with, accepted=1.1) == []
    assert model.runs == 1


def test_where_all_lose_alike_no_more_move_than_must():
    model = Model([0.11] * 100)
    assert len(model.moved()) == 100 - int(1 / 0.11**2)
    assert model.runs <= 18


def test_of_layers_that_lose_alike_the_one_with_less_work_moves():
    assert Model([0.8, 0.8]).moved({0: 10, 1: 1}) == [1]
    assert Model([0.8, 0.8]).moved({0: 1, 1: 10}) == [0]


def test_errors_that_grow_faster_than_the_estimate_still_end_inside():
    model = Model([0.1] * 96, together=2)
    assert 48 <= len(model.moved()) < 96
    assert model.runs <= 23


def test_an_error_that_no_layer_causes_is_told_apart():
    assert Model([0.1] * 4, least=1.1).moved() is None
    assert Model([], least=1.1).moved() is None
    assert len(Model([0.5] * 4, least=0.99).moved()) == 4
