"""The scheduler beside a cache that holds, for each position, all the tokens up to it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fuseline_kernels.problems.paged_attention import PAGE_TOKENS
from fuseline_service.worker.generation.pages import PagePool
from fuseline_service.worker.generation.scheduler import Scheduler, Sequence

ARRIVALS = st.lists(
    st.tuples(
        st.integers(0, 1), st.integers(1, 100), st.integers(1, 28), st.integers(0, 9), st.booleans()
    ),
    min_size=1,
    max_size=12,
)


def run_step(scheduler, cache, budget):
    """Returns the sequences that are due a new token."""
    step = scheduler.next_step(budget)
    assert step and all(0 < count <= each.pending for each, count in step.items())

    def slot(sequence, position):
        return sequence.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    for each, count in step.items():
        for position in range(each.computed, each.computed + count):
            cache[slot(each, position)] = each.tokens[: position + 1]
    for each, count in step.items():
        assert all(
            cache[slot(each, n)] == each.tokens[: n + 1] for n in range(each.computed + count)
        )
        scheduler.ran(each, count)
    return [each for each in step if not each.pending]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(ARRIVALS, st.integers(4, 12), st.integers(1, 80), st.booleans())
def test_every_sequence_ends_reads_its_own_history_and_frees_its_pages(
    arrivals, pages, budget, shares
):
    scheduler, cache, ends = Scheduler(PagePool(pages), 5, shares_steps=shares), {}, {}

    def step():
        for each in run_step(scheduler, cache, budget):
            each.tokens.append(each.stream % 2)
            if len(each.tokens) == ends[each]:
                scheduler.remove(each)
                del ends[each]

    for stream, (token, length, new, steps, cancels) in enumerate(arrivals):
        scheduler.add(sequence := Sequence(stream, [token] * length))
        ends[sequence] = length + new
        for _ in range(steps):
            if ends:
                step()
        if cancels and ends:
            scheduler.remove(oldest := next(iter(ends)))
            del ends[oldest]
    for _ in range(20_000):
        if ends:
            step()
    assert not ends and scheduler.pool.available == pages


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    scheduler = Scheduler(PagePool(100), 9, shares_steps=True)
    answering, long, short = Sequence(0, [1]), Sequence(1, [2] * 2000), Sequence(2, [3] * 20)
    for sequence in (answering, long, short):
        scheduler.add(sequence)
    assert scheduler.next_step(512) == {answering: 1, short: 20, long: 44}
    scheduler.remove(answering)
    assert scheduler.next_step(512) == {short: 20, long: 492}


def test_choices_of_one_prompt_compute_it_about_once():
    scheduler, cache = Scheduler(PagePool(100), 9, shares_steps=True), {}
    choices = [Sequence(stream, [1] * 300) for stream in range(4)]
    for sequence in choices:
        scheduler.add(sequence)
    while any(each.pending for each in choices):
        run_step(scheduler, cache, 64)
    assert all(each.reused >= 256 for each in choices[1:])
