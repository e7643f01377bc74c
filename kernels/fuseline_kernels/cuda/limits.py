"""What each architecture allows."""

from dataclasses import dataclass

from fuseline_kernels.support import Unavailable

GRID = (2**31 - 1, 65535, 65535)
# Counts are 32-bit in the kernels, which round them up to whole tiles.
COUNT = 2**31 - 2**16
DEPTH_STEP = 64  # packed rows of weights are padded to a multiple of this


@dataclass(frozen=True)
class DeviceLimits:
    capability: int
    shared_bytes: int  # for one block, after opting in
    multiprocessors: int

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def specializes_warps(self) -> bool:
        """Whether Triton 3.6 can give loads, products and an epilogue warps of their own.

        On sm_90 its pass halves a tile but not the box of a tensor map that the host made, fails
        on a TMA store through one, and waits for each product.
        """
        return self.capability == 100


# The multiprocessors of an A100, A10, L4, H100, B200 and RTX 5090. A real card reports its own.
ARCHITECTURES = {
    limits.capability: limits
    for limits in (
        DeviceLimits(80, 163 * 1024, 108),
        DeviceLimits(86, 99 * 1024, 72),
        DeviceLimits(89, 99 * 1024, 58),
        DeviceLimits(90, 227 * 1024, 132),
        DeviceLimits(100, 227 * 1024, 148),
        DeviceLimits(120, 99 * 1024, 170),
    )
}


def architecture(capability: int) -> DeviceLimits:
    if capability not in ARCHITECTURES:
        known = ", ".join(f"sm_{known}" for known in ARCHITECTURES)
        raise Unavailable(f"there are no kernels for sm_{capability}, only for {known}")
    return ARCHITECTURES[capability]
