from hypothesis import given
from hypothesis import strategies as st

from fuseline_planner.contract.batching import Padding
from fuseline_service.serving.batching import BatchRules
from fuseline_service.text.batches import split_by_length

LENGTHS = st.lists(st.integers(1, 600), min_size=1, max_size=200)


def rules(*, extensible=True, skipped=False):
    padding = Padding(
        mask="m", inputs=(), outputs={}, skipped=skipped, extensible=extensible, note=""
    )
    return BatchRules(512, 6, frozenset({"m"}), frozenset({"m"}), padding)


@given(LENGTHS)
def test_each_text_runs_once_with_little_padding_within_the_budget(lengths):
    batches = split_by_length(lengths, rules())
    assert sorted(place for batch in batches for place in batch) == list(range(len(lengths)))
    for own in ([lengths[place] for place in batch] for batch in batches):
        assert len(own) == 1 or len(own) * max(own) <= min(512, sum(own) + 32)


@given(LENGTHS)
def test_nothing_is_padded_where_the_plan_does_not_allow_it(lengths):
    for batch in split_by_length(lengths, rules(extensible=False)):
        assert len({lengths[place] for place in batch}) == 1
    assert all(len(batch) == 1 for batch in split_by_length(lengths, BatchRules(512)))


def test_skipped_padding_lets_unlike_lengths_share_a_batch():
    assert split_by_length([10, 200, 90], rules(skipped=True)) == [[1, 2, 0]]
    assert split_by_length([10, 200, 90], rules()) == [[1], [2], [0]]


def test_a_batch_keeps_to_the_configs_max_batch_size():
    rules = BatchRules(budget=512, inputs=frozenset({"input_ids"}), max_rows=2)
    assert split_by_length([4] * 5, rules) == [[0, 1], [2, 3], [4]]
