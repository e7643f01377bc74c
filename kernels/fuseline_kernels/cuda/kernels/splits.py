"""Lets the blocks that share one result join their parts without a second launch."""

import triton
import triton.language as tl


@triton.jit
def arrives_last(counter: tl.tensor, nonce: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """True in just one of two or more blocks, which then sees what all of them stored before.

    No block waits for another, so they need not run at the same time. The counter is workspace,
    and zeroing it would take a launch. So it counts up from `nonce`, and any other value that it
    holds stands for none: a block puts in its own 1, and then adds back what that displaced.
    """
    tl.debug_barrier()  # one thread updates the counter, after all of the block have stored
    displaced = tl.atomic_xchg(counter, nonce + 1, sem="acq_rel") - nonce
    last = (displaced > 0) & (displaced < blocks)
    if last:
        last = tl.atomic_add(counter, displaced, sem="acq_rel") + displaced == nonce + blocks
    if last:
        tl.store(counter, 0)  # the next launch may get the same memory
    return last
