"""What a plan says about running several requests as one."""

from fuseline_planner.contract.record import Record


class Batching(Record):
    enabled: bool
    reason: str


class Padding(Record):
    """It is shown that tokens which the mask hides do not reach the others."""

    mask: str  # the input, of shape [batch, tokens], that is 0 at padding
    inputs: tuple[str, ...]  # those whose axis 1 counts tokens
    outputs: dict[str, int]  # those that have an axis of tokens, and which it is
    skipped: bool  # masked tokens cost no work, and the outputs are 0 there
    # Zeros may be appended to a request's tokens, if its mask holds 0 and 1 and starts each row
    # with 1. Its answer is then the first tokens of the longer one.
    extensible: bool
    note: str
