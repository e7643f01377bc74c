"""How many pages a worker's key-value cache gets. It takes them all when it loads."""

from fuseline_kernels.problems.paged_attention import PAGE_TOKENS
from fuseline_planner.contract.generation import StepFormat
from fuseline_planner.runtime.card import Card
from fuseline_service.worker.messages import Load

# By default: this share of the memory, but no more than holds so many tokens or two whole contexts.
_ON_A_CPU, _ON_A_CARD = (1 / 6, 1 << 14), (1 / 2, 1 << 18)


def cache_bytes(form: StepFormat, asked: int | None, load: Load, room_on_card: int | None) -> int:
    share, tokens = _ON_A_CPU if room_on_card is None else _ON_A_CARD
    memory = load.max_bytes if room_on_card is None else room_on_card
    ample = max(tokens, 2 * form.context) // PAGE_TOKENS * form.page_bytes
    return max((asked or min(int(memory * share), ample)) // form.page_bytes, 1) * form.page_bytes


def room_on_card(load: Load, weights: int) -> int:
    """What is left once the weights are loaded."""
    free, _ = Card(load.device).room()
    return min(free, load.max_device_bytes or free) - weights
