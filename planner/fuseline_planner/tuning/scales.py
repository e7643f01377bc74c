"""The sizes of the requests that timings are taken at."""

from fuseline_planner.contract.limits import CUDA_BATCH_TOKENS
from fuseline_planner.probes.sizes import Scale

SMALL = Scale(1, 16)
LARGE = {"cpu": Scale(2, 128), "cuda": Scale(8, 256)}  # enough to fill the device

_LENGTH = LARGE["cuda"].length
FULL_BATCH = Scale(CUDA_BATCH_TOKENS // _LENGTH, _LENGTH)  # the most that a card is given at once

# For the buckets that those three miss, largest first: a batch of sequences, then one long
# sequence, then many rows of one token. A model may let only one of its axes vary.
_TOKENS = [CUDA_BATCH_TOKENS >> halvings for halvings in range(CUDA_BATCH_TOKENS.bit_length())]
OTHERS = (
    *(Scale(max(1, tokens // _LENGTH), min(tokens, _LENGTH)) for tokens in _TOKENS),
    *(Scale(1, tokens) for tokens in _TOKENS),
    *(Scale(tokens, 1) for tokens in _TOKENS),
)
